"""What the driver reads from a trained recommender's files, without loading the model."""

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST, Bundle, Weights
from rec_spark.config.columns import Kind, RequiredColumn, VectorColumn, history_condition
from rec_spark.config.features import History
from rec_spark.features.fitted import FILE_NAME, FittedFeatures
from rec_spark.features.fitted_candidates import FittedCandidates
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


def candidates_of(bundle: Bundle) -> FittedCandidates:
    candidates = features_of(bundle).candidates
    assert candidates is not None
    return candidates


def required_of_events(bundle: Bundle) -> list[RequiredColumn]:
    """Return the columns of the events from which the model's inputs, and its retrievers', are read or computed."""
    features = features_of(bundle)
    computed = {*features.history_columns, *features.computed_numbers}
    names = [name for name in features.columns if name not in computed] + features.count_keys
    if features.candidates:
        names += [features.candidates.query, features.candidates.item]
    required_columns = required_for(features, list(dict.fromkeys(names)))
    labels = dict.fromkeys(label.column for count in features.counts for label in count.labels)
    required_columns += [RequiredColumn(name, "optional_label", "The model") for name in labels]
    return required_columns + [each for retriever in bundle.retrievers for each in required_of_events(retriever)]


def conditions_of(bundle: Bundle) -> list[RequiredColumn]:
    """Return the condition of the model's history, or of its retrievers', which all share it."""
    histories = [features_of(each).history for each in (bundle, *bundle.retrievers)]
    return history_condition(
        next((each.rule.where for each in histories if each and each.rule and each.rule.where), None)
    )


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


def has_content(bundle: Bundle) -> bool:
    """Return whether a retriever can place an item by its text or its vector alone."""
    names = side_columns(bundle, "candidate")
    return any(feature.is_words or feature.length for feature in features_of(bundle).ids if feature.name in names)
