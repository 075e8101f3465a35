"""Whether a model can continue from another."""

from typing import Any

from rec_spark.config.features import Features
from rec_spark.config.model import ModelOptions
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
    now = _described(declared) | {
        "features.numeric": [entry.name for entry in features.numeric],
        "the features with buckets": [(entry.name, entry.dim) for entry in features.numeric if entry.buckets],
        "features.history": features.history and features.history.column,
        **{f"the clip of {entry.name}": bounds(entry) for entry in features.numeric},
    }
    counted = [feature for feature in earlier.ids if feature.kind != "buckets" and not feature.shares]
    before = _described(counted) | {
        "features.numeric": [feature.name for feature in earlier.numeric],
        "the features with buckets": [(own.name, own.dim) for own in earlier.ids if own.kind == "buckets"],
        "features.history": earlier.history and earlier.history.shares,
        **{f"the clip of {own.name}": (own.low, own.high) for own in earlier.numeric},
    }
    changed = [key for key in now if before.get(key, now[key]) != now[key]]
    return _option_differences(earlier_model, model) + [
        f"{key} was {before[key]}, and is {now[key]}" for key in changed
    ]


def _option_differences(earlier: dict[str, Any], model: ModelOptions) -> list[str]:
    """The earlier options are compared as stored, since their class may have been edited or removed since."""
    current = model.model_dump(mode="json")
    if earlier["type"] != current["type"]:
        return [f"model.type was {earlier['type']}, and is {current['type']}"]
    # An option that the earlier class lacked is taken to change nothing at its default.
    not_default = model.model_dump(exclude_defaults=True)
    messages = []
    for key in earlier | current:
        if key in _FREE:
            continue
        if key not in current:
            messages.append(f"model.{key} was {earlier[key]}, and is no longer an option")
        elif key in earlier and earlier[key] != current[key]:
            messages.append(f"model.{key} was {earlier[key]}, and is {current[key]}")
        elif key not in earlier and key in not_default:
            messages.append(f"model.{key} was not an option, and is {current[key]}")
    return messages


def _described(ids: list[IdFeature]) -> dict[str, Any]:
    described: dict[str, Any] = {"the list of id features": [feature.name for feature in ids]}
    for feature in ids:
        own = {
            "kind": feature.kind,
            "dim": feature.dim,
            "hash_buckets": feature.rows - FIRST_INDEX if feature.hashed else None,
        }
        described |= {f"the {key} of {feature.name}": value for key, value in own.items()}
    return described
