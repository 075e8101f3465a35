"""Which columns a recommender takes in a request. Its signature and its predictor both follow from this."""

from collections.abc import Sequence

from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.keyed_store import KeyedTable
from rec_spark.serving.runtime import EVENTS, SEEN


def request_names(features: FittedFeatures, tables: Sequence[KeyedTable], *, ranks_items: bool) -> list[str]:
    """Return the features, the carried tables' keys and columns, and the lists of items that a request may bring."""
    names = [*features.columns, *(name for table in tables for name in (*table.key, *table.columns))]
    if features.candidates:
        names += [features.candidates.query, features.candidates.item]
    if ranks_items:
        names.append(SEEN)
    if tables:
        names.append(EVENTS)
    return [name for name in dict.fromkeys(names) if not name.startswith("_rec_spark")]
