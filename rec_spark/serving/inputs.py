"""Which columns a recommender takes. Its signature, its predictor and `recommend --queries` all follow from this."""

from collections.abc import Collection, Sequence

from rec_spark.errors import RecSparkError, listing
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.fitted_candidates import FittedCandidates
from rec_spark.features.keyed_store import KeyedTable
from rec_spark.features.layout import EVENT_KINDS
from rec_spark.serving.recent_events import counts_of_user
from rec_spark.serving.runtime import EVENTS, SEEN

EVENTS_ARE_UNREAD = (
    "`events` would change nothing, since the model reads no history and no counts of the user's. Train it with "
    "features.history, or name items that are only to be left out of a list in `seen`."
)


def request_names(features: FittedFeatures, tables: Sequence[KeyedTable], *, ranks_items: bool) -> list[str]:
    """Return the features, the carried tables' keys and columns, and the lists of items that a request may bring."""
    names = [*features.columns, *(name for table in tables for name in (*table.key, *table.columns))]
    if features.candidates:
        names += [features.candidates.query, features.candidates.item]
    if ranks_items:
        names.append(SEEN)
    if tables or (features.contract and (ranks_items or features.history or features.counts)):
        names += [*features.count_keys, EVENTS, *([EVENT_KINDS] if features.kinds else [])]
    return [name for name in dict.fromkeys(names) if not name.startswith("_rec_spark")]


def reads_events(features: FittedFeatures, read: Collection[str], retrievers: Sequence[FittedFeatures] = ()) -> bool:
    """Return whether events extend any of the columns that are `read`, or the sources of candidates behind them."""
    extended = [*features.history_columns, *(count.columns[0] for count in counts_of_user(features))]
    candidates = features.candidates
    if candidates and (candidates.from_own_items or any(each.history for each in retrievers)):
        extended += candidates.columns
    return not set(extended).isdisjoint(read)


def history_that_is_seen(features: FittedFeatures, given: Collection[str]) -> str | None:
    """Return the name of a sequence model's history, if it is among the `given` columns and stands in for `seen`."""
    history = features.history
    if history and history.rule and history.rule.counts_as_seen and history.name in given and SEEN not in given:
        return history.name
    return None


def require_whole_history(features: FittedFeatures, given: Collection[str], *, source: str) -> None:
    """A history's lists belong together event for event, so they cannot come from different places."""
    names = features.history_columns
    if 0 < len(missing := [name for name in names if name not in given]) < len(names):
        raise RecSparkError(
            f"{source} has a part of the history, but no {listing(missing)}. The model was measured with "
            f"{listing(names)}, so give all of them, or none with `serving.carry: [past]`. A null means unknown."
        )


def missing_columns_error(
    tables: Sequence[KeyedTable], missing: Sequence[str], obtainable: Collection[str]
) -> RecSparkError:
    """Say how to supply columns that the model was measured with."""
    start = f"The request has no {listing(missing)}, which the model was measured with."
    holders = [table for table in tables if not set(table.columns).isdisjoint(missing)]
    keys = dict.fromkeys(name for table in holders for name in table.key if name not in obtainable)
    if keys and set(missing) <= {*keys, *(name for table in holders for name in table.columns)}:
        return RecSparkError(f"{start} Give {listing(keys)}, by which it looks up what `serving.carry` stored.")
    return RecSparkError(
        f"{start} Give each, as null or an empty list for a new user, or have the model look them up by id: "
        "set `serving.carry: [joins, past]`, and register it again."
    )


def require_source_of_similarity(candidates: FittedCandidates) -> None:
    if not candidates.of_kind("retriever", "neighbours"):
        raise RecSparkError(
            "`similar` needs `neighbours`, or a retriever such as two_tower, in candidates.from. This model has "
            f"only {listing(source.name for source in candidates.sources)}."
        )
