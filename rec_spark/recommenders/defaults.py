"""The defaults that follow from the data. A key that the user has set is never changed.

The rules were chosen on the validation rows of all the tasks in docs/figures.md together.
"""

import math
from collections.abc import Mapping
from typing import Any

from rec_spark.config.model import network_options
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.config.root import Variant
from rec_spark.config.train import Train
from rec_spark.features.fitted import ROWS_PER_FREQUENT_ID, FittedFeatures
from rec_spark.metrics.definitions import SOFTMAX_LOSS
from rec_spark.workspace.manifests import PrepareManifest

_NUMERIC_KNOTS = "numeric_knots"
_HARMLESS_RARE_FEATURES = 4
_MANY_ROWS = 1_000_000
# A sequence model's validation gains little once it has predicted this many events, and each event costs much.
_EVENTS_OF_SEQUENCE_RUN = 10_000_000
_FEWEST_SEQUENCE_EPOCHS = 5
# Counts and the sources' scores already say most of what an id would learn, so such a ranker soon overfits.
_STEPS_WITH_COUNTS = 1000
_FEWEST_EPOCHS_WITH_COUNTS = 2
_TABLE_RATE_WITH_COUNTS = 0.01
_DROPOUT_WITH_COUNTS = 0.15


def with_data_defaults(
    config: RecommenderConfig,
    prepared: PrepareManifest,
    features: FittedFeatures,
    parent_options: Mapping[str, Any] | None,
    *,
    ranks: int = 1,
) -> Variant:
    row_count = prepared.rows["train"]
    train = _train_defaults(config, row_count, features, ranks)
    model: dict[str, Any] = {}
    if _NUMERIC_KNOTS in type(config.model).model_fields:
        model = _two_tower_defaults(config, row_count, features)
    if features.counts or features.candidates:
        train |= _short_schedule(config.train.with_defaults(train), row_count, ranks)
        model["dropout"] = _DROPOUT_WITH_COUNTS
    if not config.task.has_label and not prepared.has_validation_queries:
        train["monitor"] = SOFTMAX_LOSS.name
    if parent_options is not None:
        model |= inherited_options(config, parent_options)
    return Variant(network_options(config.model.with_defaults(model)), config.train.with_defaults(train))


def inherited_options(config: RecommenderConfig, parent_options: Mapping[str, Any]) -> dict[str, Any]:
    """Return the defaults that a warm start takes from its parent, since they shape the weights."""
    if _NUMERIC_KNOTS not in type(config.model).model_fields:
        return {}
    return {_NUMERIC_KNOTS: parent_options.get(_NUMERIC_KNOTS, 0)}


def batch_size(row_count: int, *, compares_rows: bool, ranks: int) -> int:
    """Return a power of two that grows with the square root of the rows, so that small data still gets many steps.

    Lists and in-batch negatives need larger batches. The negatives cost the square of the size, which caps it lower.
    Two ranks each take the batch of one, since halving it would save them little time. More ranks share those two.
    """
    size = 2 ** round(math.log2(1.5 * math.sqrt(row_count) * min(2 / ranks, 1)))
    if compares_rows:
        return min(max(2 * size, 128), 2048)
    return min(max(size, 64), 8192)


def rare_feature_count(row_count: int, features: FittedFeatures) -> int:
    return sum(row_count < ROWS_PER_FREQUENT_ID * feature.rows for feature in features.ids if feature.has_own_table)


def _train_defaults(config: RecommenderConfig, row_count: int, features: FittedFeatures, ranks: int) -> dict[str, Any]:
    train, task = config.train, config.task
    compares_rows = task.has_lists or not task.has_label
    defaults: dict[str, Any] = {"batch_size": batch_size(row_count, compares_rows=compares_rows, ranks=ranks)}
    # Adagrad's first steps for an id are large whatever its gradient. Each feature with rare ids adds that noise to
    # the logit, and with many of them the network memorizes rows within one epoch.
    rare_features = rare_feature_count(row_count, features)
    if rare_features > _HARMLESS_RARE_FEATURES and train.embedding_optimizer != "sgd":
        rate = train.embedding_learning_rate * (_HARMLESS_RARE_FEATURES / rare_features) ** 1.5
        defaults["embedding_learning_rate"] = float(f"{rate:.2g}")
    if config.model.IS_SEQUENTIAL and not train.max_steps:
        epochs = round(_EVENTS_OF_SEQUENCE_RUN / row_count)
        defaults["epochs"] = min(max(epochs, _FEWEST_SEQUENCE_EPOCHS), train.DEFAULT_EPOCHS)
    if config.has_item_content:
        defaults["item_dropout"] = 0.5
    # On much data the best checkpoint often comes within the first epoch or two.
    if row_count >= _MANY_ROWS and "eval_every" not in train.model_fields_set:
        defaults |= {"eval_every": 0.25, "patience": 6}
    return defaults


def _short_schedule(train: Train, row_count: int, ranks: int) -> dict[str, Any]:
    defaults: dict[str, Any] = {"decay": "linear"}
    if train.embedding_optimizer != "sgd":
        defaults["embedding_learning_rate"] = min(train.embedding_learning_rate, _TABLE_RATE_WITH_COUNTS)
    if not train.max_steps:
        epochs = round(_STEPS_WITH_COUNTS * train.batch_size * ranks / row_count)
        defaults["epochs"] = min(max(epochs, _FEWEST_EPOCHS_WITH_COUNTS), train.DEFAULT_EPOCHS)
    return defaults


def _two_tower_defaults(config: RecommenderConfig, row_count: int, features: FittedFeatures) -> dict[str, Any]:
    defaults: dict[str, Any] = {}
    options, sides = dict(config.model), config.model.retrieval_sides()
    if features.numeric:
        defaults[_NUMERIC_KNOTS] = 8
    if sides and "l2" in options and not config.task.has_label:
        # The penalty is added in each of a user's rows, so a user with few rows needs more of it in each.
        user_count = next(feature.rows for feature in features.ids if feature.name == sides.query[0])
        factor = min(max(math.sqrt(50 * user_count / row_count), 1), 3.3)
        defaults["l2"] = round(options["l2"] * factor, 3)
    return defaults
