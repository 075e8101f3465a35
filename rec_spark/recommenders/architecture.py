"""Whether a model can continue from another."""

from typing import Any

from rec_spark.config.features import Features
from rec_spark.config.model import ModelOptions, parse_options
from rec_spark.features.fitted import FittedFeatures, IdFeature
from rec_spark.features.moments import bounds
from rec_spark.features.vocabulary import FIRST_INDEX

# These change how a model is trained, and not what its weights mean.
_FREE = {"dropout", "l2", "list_weight", "negatives"}


def differences(
    earlier_model: dict[str, Any], earlier: FittedFeatures, model: ModelOptions, features: Features
) -> list[str]:
    """Each way in which the config describes another architecture than the earlier model's."""
    declared = [IdFeature.declared_by(entry) for entry in features.categorical + features.crosses + features.multi_hot]
    now = _described(model, declared) | {
        "features.numeric": [entry.name for entry in features.numeric],
        "the features with buckets": [(entry.name, entry.dim) for entry in features.numeric if entry.buckets],
        "features.history": features.history and features.history.column,
        **{f"the clip of {entry.name}": bounds(entry) for entry in features.numeric},
    }
    counted = [feature for feature in earlier.ids if feature.kind != "buckets" and not feature.shares]
    before = _described(parse_options(earlier_model), counted) | {
        "features.numeric": [feature.name for feature in earlier.numeric],
        "the features with buckets": [(own.name, own.dim) for own in earlier.ids if own.kind == "buckets"],
        "features.history": earlier.history and earlier.history.shares,
        **{f"the clip of {own.name}": (own.low, own.high) for own in earlier.numeric},
    }
    return [f"{key} was {before[key]}, and is {value}" for key, value in now.items() if before.get(key, value) != value]


def _described(model: ModelOptions, ids: list[IdFeature]) -> dict[str, Any]:
    described = {f"model.{key}": value for key, value in model.model_dump(mode="json", exclude=_FREE).items()}
    described["the list of id features"] = [feature.name for feature in ids]
    for feature in ids:
        own = {
            "kind": feature.kind,
            "dim": feature.dim,
            "hash_buckets": feature.rows - FIRST_INDEX if feature.hashed else None,
        }
        described |= {f"the {key} of {feature.name}": value for key, value in own.items()}
    return described
