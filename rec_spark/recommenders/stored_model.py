"""What the driver reads from a trained recommender's files, without loading the model."""

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST, Bundle, Weights
from rec_spark.config.columns import Kind, RequiredColumn, VectorColumn
from rec_spark.config.features import History
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.past.history import HistoryView
from rec_spark.recommenders.top_k import read_catalogue
from rec_spark.serving.items import Trend


def features_of(bundle: Bundle) -> FittedFeatures:
    return FittedFeatures.read(storage.join(bundle.features, FILE_NAME))


def required_for(features: FittedFeatures, columns: list[str]) -> list[RequiredColumn]:
    """Return the model's input `columns`, each with the kind of value that it must hold."""
    kinds: dict[str, Kind] = dict.fromkeys(features.list_columns, "ids")
    for feature in features.numeric:
        kinds[feature.name] = "number"
    lengths = {feature.name: feature.length for feature in features.ids if feature.length and not feature.pretrained}
    return [
        VectorColumn(name, "vector", "The model", lengths[name])
        if name in lengths
        else RequiredColumn(name, kinds.get(name, "id"), "The model")
        for name in columns
    ]


def side_columns(bundle: Bundle, side: str) -> list[str]:
    """Return the source columns of a retriever's `query` or `candidate` side, with its id first."""
    options = Weights.read(storage.join(bundle.weights, MANIFEST)).model
    return features_of(bundle).columns_of_side(options[side])


def trend_of(bundle: Bundle) -> Trend | None:
    return read_catalogue(bundle.items).trend if bundle.items else None


def history_of(bundle: Bundle, history: History | None, *, label: str | None) -> HistoryView | None:
    """Return how the model's history is formed, if it has one. `history` is the section of its config."""
    features = features_of(bundle)
    if features.history is None or history is None:
        return None
    return HistoryView.of(history, features, label=label)
