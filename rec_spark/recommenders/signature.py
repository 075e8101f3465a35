"""What a registered recommender takes and returns."""

from collections.abc import Sequence

from rec_spark import storage
from rec_spark.config.features import History
from rec_spark.family import Interface
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.keyed_store import TABLES_FILE, KeyedTables
from rec_spark.features.layout import EVENT_KINDS
from rec_spark.members.replay import BASKET
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.inputs import request_names
from rec_spark.serving.list_requests import LIST_PARAMS
from rec_spark.serving.runtime import EVENTS
from rec_spark.serving.state_queries import PAST_COLUMNS


def score_names(features: FittedFeatures, name: str) -> list[str]:
    return [f"{name}_{label.column}" for label in features.labels if features.scores_each_label] + [name]


def interface_of(model: StoredRecommender, context: Sequence[str] = ()) -> Interface:
    bundle, features = model.bundle, model.features
    tables = KeyedTables.read(storage.join(bundle.carried, TABLES_FILE)).tables if bundle.carried else ()
    ranks_items = model.kind != "ranking"
    inputs = request_names(features, tables, ranks_items=ranks_items)
    if bundle.state:
        inputs += [
            model.user,
            EVENTS,
            EVENT_KINDS,
            *PAST_COLUMNS,
            *([BASKET] if model.portfolio and model.portfolio.baskets else []),
        ]
    inputs = list(dict.fromkeys([*inputs, *(context if ranks_items else ())]))
    read = [name for name in features.columns if name not in {*features.history_columns, *features.computed_numbers}]
    numeric_names = {feature.name for feature in features.numeric}
    # It has the past too, so that the model accepts it whatever is carried.
    example: dict[str, list[object]] = {
        name: [0.0, 1.0] if name in numeric_names else ["example-1", "example-2"] for name in features.columns
    }
    for feature in features.ids:
        if feature.name in features.history_columns:
            example[feature.name] = [[0], [0]] if feature.is_times else [["example-2"], ["example-1"]]
        elif feature.length and not feature.pretrained:
            example[feature.name] = [[1.0] * feature.length] * 2
    # A request for a list has only the query's features, or for `similar` only the item's. The predictor checks them,
    # and the past, since MLflow's message would not say that the model can carry it.
    optional = set(inputs) if ranks_items or tables else set(inputs) - set(read)
    has_encoder = any(feature.pretrained for each in (model, *model.retrievers) for feature in each.features.ids)
    outputs: dict[str | None, str | None] = {None: "double"}
    if features.scores_each_label:
        outputs = dict.fromkeys(score_names(features, "score"), "double")
    packages = [*(["transformers", "tokenizers"] if has_encoder else []), *(["sqlglot"] if ranks_items else [])]
    if model.row_blend and "lightgbm" in model.row_blend.weights:
        packages.append("lightgbm")
    if model.kind == "portfolio":
        example.setdefault(History.NAME, [["example-2"], ["example-1"]])
    return Interface(inputs, outputs, example, optional, LIST_PARAMS if ranks_items else {}, packages)
