"""Checking that a config can warm start from an earlier model."""

from typing import Any

from rec_spark.config.features import Features
from rec_spark.config.model import PORTFOLIO_TYPES, ModelOptions, network_options
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.features.fitted import FittedFeatures, IdFeature
from rec_spark.features.moments import bounds
from rec_spark.features.vocabulary import FIRST_INDEX

# These options change how a model is trained, but not what its weights mean.
_TRAINING_ONLY_OPTIONS = {"dropout", "l2", "list_weight", "negatives", "recency"}


def architecture_differences(
    earlier_model: dict[str, Any],
    earlier: FittedFeatures,
    model: ModelOptions,
    config: RecommenderConfig,
    features: Features,
) -> list[str]:
    """Return a message for each way in which the config's architecture differs from the earlier model's."""
    messages = _option_differences(earlier_model, model)
    before = _describe_fitted(earlier)
    declared = _describe_declared(features) | {
        "features.counts": list(dict.fromkeys(count.by for count in features.counts)),
        "labels": [(label.column, label.kind) for label in config.declared_labels],
        "candidates.from": [source.label for source in config.candidates.sources] if config.candidates else [],
    }
    for aspect, value in declared.items():
        if aspect in before and before[aspect] != value:
            messages.append(f"{aspect} was {before[aspect]}, and is {value}")
    return messages


def _option_differences(earlier: dict[str, Any], model: ModelOptions) -> list[str]:
    """Compare the earlier options as they were stored, because their class may have been edited or removed."""
    if earlier["type"] in PORTFOLIO_TYPES:
        # The earlier model has no network.
        return []
    current = network_options(model)
    if earlier["type"] != current["type"]:
        return [f"model.type was {earlier['type']}, and is {current['type']}"]
    # An option that the earlier class lacked is assumed to change nothing while it has its default value.
    not_default = model.model_dump(exclude_defaults=True)
    messages = []
    for key in earlier | current:
        if key in _TRAINING_ONLY_OPTIONS:
            continue
        if key not in current:
            messages.append(f"model.{key} was {earlier[key]}, and is no longer an option")
        elif key in earlier and earlier[key] != current[key]:
            messages.append(f"model.{key} was {earlier[key]}, and is {current[key]}")
        elif key not in earlier and key in not_default:
            messages.append(f"model.{key} was not an option, and is {current[key]}")
    return messages


def _describe_declared(features: Features) -> dict[str, Any]:
    """Return the aspects of the config's features that the weights depend on, by the names that messages use."""
    return _describe_ids([IdFeature.declared_by(entry) for entry in features.id_entries]) | {
        "features.numeric": [entry.name for entry in features.numeric],
        "the features with buckets": [(entry.name, entry.dim) for entry in features.numeric if entry.buckets],
        "features.history": features.history.column if features.history else None,
        "the frozen vectors": [(entry.name, getattr(entry, "pretrained", None)) for entry in features.frozen_entries],
        **{f"the clip of {entry.name}": bounds(entry) for entry in features.numeric},
    }


def _describe_fitted(features: FittedFeatures) -> dict[str, Any]:
    """Return the same aspects as `_describe_declared`, for features that are already fitted."""
    declared_ids = [feature for feature in features.ids if feature.kind != "buckets" and feature.has_own_table]
    bucketized = [feature for feature in features.ids if feature.kind == "buckets"]
    return _describe_ids(declared_ids) | {
        "features.numeric": [
            feature.name for feature in features.numeric if feature.name not in features.computed_numbers
        ],
        "features.counts": list(dict.fromkeys(count.by for count in features.counts)),
        "labels": [(label.column, label.kind) for label in features.labels],
        "candidates.from": [source.name for source in features.candidates.sources] if features.candidates else [],
        "the features with buckets": [(feature.name, feature.dim) for feature in bucketized],
        "features.history": features.history.shares if features.history else None,
        "the frozen vectors": [(feature.name, feature.pretrained) for feature in features.ids if feature.length],
        **{f"the clip of {feature.name}": (feature.low, feature.high) for feature in features.numeric},
    }


def _describe_ids(ids: list[IdFeature]) -> dict[str, Any]:
    aspects: dict[str, Any] = {"the list of id features": [feature.name for feature in ids]}
    for feature in ids:
        aspects[f"the kind of {feature.name}"] = feature.kind
        aspects[f"the dim of {feature.name}"] = feature.dim
        aspects[f"the hash_buckets of {feature.name}"] = feature.rows - FIRST_INDEX if feature.hashed else None
    return aspects
