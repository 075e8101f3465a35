"""Extending the past with the events that a query brings: the items that each row's user has had since.

A request and a row of `recommend --queries` both pass through these functions.
"""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.errors import RecSparkError, listing
from rec_spark.features.event_kinds import EventKinds, kind_names
from rec_spark.features.fitted import Columns, FittedFeatures, numbers
from rec_spark.features.fitted_counts import FittedCount
from rec_spark.features.keyed_store import KeyedStore
from rec_spark.features.keys import bags, canonical, id_text, offsets_of
from rec_spark.features.layout import EVENT_KINDS, NEW_EVENTS
from rec_spark.features.lists import flat_values, is_list, is_text, lists_of, parsed_lists
from rec_spark.serving.runtime import EVENTS, SEEN

_ID_LISTS = pa.list_(pa.string())


def as_id_lists(lists: pa.Array, name: str) -> pa.Array:
    """Return a column of lists with its ids as text, and no null for an empty list. A CSV file has lists as text."""
    if lists.type == _ID_LISTS and not lists.null_count and np.diff(offsets_of(lists.flatten())).all():
        return lists
    if is_text(lists):
        rows, values = flat_values(parsed_lists(id_text(lists, name), name, "|"), pa.string())
        values = pc.utf8_trim_whitespace(values)
    elif is_list(lists.type):
        rows, values = flat_values(lists, lists.type.value_type)
    elif lists.null_count == len(lists):
        rows, values = flat_values(lists, pa.string())
    else:
        raise RecSparkError(f"{name} must hold a list of item ids for each row.")
    return lists_of(rows, id_text(values, name), len(lists))


def events_of(columns: Columns) -> pa.Array | None:
    return as_id_lists(columns[NEW_EVENTS], EVENTS) if NEW_EVENTS in columns else None


def values_beside(columns: Columns, lists: pa.Array, name: str, items_name: str) -> pa.Array | None:
    """Return the flat values of a column that has one for each item of `lists`, as text."""
    if name not in columns or columns[name].null_count == len(lists):
        return None
    values = as_id_lists(as_seconds(columns[name], name), name)
    if not pc.list_value_length(values).equals(pc.list_value_length(lists)):
        raise RecSparkError(f"{name} must have one value for each item of {items_name}.")
    return values.flatten()


def kinds_of(
    columns: Columns, events: pa.Array, kinds: EventKinds | None, names: tuple[str, str] = (EVENT_KINDS, EVENTS)
) -> np.ndarray:
    """Return each event's place among the kinds. An event whose kind is not given is of the target, which has 0."""
    if (given := values_beside(columns, events, *names)) is None or not len(given):
        return np.zeros(len(events.flatten()), np.int64)
    if not (kinds and kinds.column):
        raise RecSparkError("The model knows no kinds of event. Train it with data.events.")
    if unknown := sorted(set(kind_names(given).to_pylist()) - set(kinds.names)):
        raise RecSparkError(f"The kinds of event are {listing(kinds.names)}, and not {unknown[0][:40]!r}.")
    return kinds.indices(kind_names(given)).astype(np.int64)


def seen_items(columns: Columns, kinds: EventKinds | None) -> pa.Array | None:
    """Return the items to leave out for each query: `SEEN` if it is there, and with it the events of the target."""
    if SEEN not in columns:
        return None
    seen, events = as_id_lists(columns[SEEN], SEEN), events_of(columns)
    if events is None:
        return seen
    rows, items = flat_values(events, pa.string())
    targets = np.flatnonzero(kinds_of(columns, events, kinds) == 0)
    return extended(seen, lists_of(rows[targets], items.take(targets), len(events)))


def with_history_as_seen(columns: Columns, history: str) -> Columns:
    ids, lengths = bags(columns[history], history, "|")
    items = lists_of(np.repeat(np.arange(len(lengths)), lengths), ids, len(lengths))
    return {**columns, SEEN: extended(as_id_lists(columns[SEEN], SEEN), items) if SEEN in columns else items}


def with_events(columns: Columns, features: FittedFeatures, store: KeyedStore | None) -> Columns:
    """Return the columns with any events added to their history and their counts."""
    if (events := events_of(columns)) is None:
        return columns
    history = _extended_history(columns, features, events, store) if features.history else {}
    return {**columns, **history, **_extended_counts(columns, features, events)}


def counts_of_user(features: FittedFeatures) -> list[FittedCount]:
    """Return the counts that events add to: those of the user, and of the user and the item."""
    user, item = _user_and_item(features)
    return [count for count in features.counts if user in count.by and set(count.by) <= {user, item}]


def _user_and_item(features: FittedFeatures) -> tuple[str, str]:
    if features.candidates:
        return features.candidates.query, features.candidates.item
    ids = [feature.name for feature in features.ids if feature.kind == "categorical"] + features.count_keys
    user, item, *_ = [*dict.fromkeys(ids), "", ""]
    return user, item


def extended(lists: pa.Array, events: pa.Array, values: pa.Array | None = None) -> pa.Array:
    """Append to each list the row's events, or else their `values`, which are flat."""
    event_rows, items = flat_values(events, pa.string())
    values = items if values is None else values
    rows, earlier = flat_values(lists, values.type)
    all_rows = np.concatenate([rows, event_rows])
    order = np.argsort(all_rows, kind="stable")
    return lists_of(all_rows[order], pa.concat_arrays([earlier, values]).take(order), len(events))


def _extended_history(
    history: Columns, features: FittedFeatures, events: pa.Array, store: KeyedStore | None
) -> dict[str, pa.Array]:
    """Append the events to a history's lists. They get their items' carried attributes, and the latest time in it."""
    assert features.history is not None
    item = str(features.history.shares)
    event_rows, items = flat_values(events, pa.string())
    lists = {}
    for feature in features.ids:
        if feature.name not in history or feature.name not in features.history_columns:
            continue
        earlier = history[feature.name]
        if feature.is_times:
            earlier = as_seconds(earlier, feature.name)
            rows, times = flat_values(earlier, pa.float64())
            latest = np.zeros(len(events))
            np.maximum.at(latest, rows, times.fill_null(0).to_numpy())
            lists[feature.name] = extended(earlier, events, pa.array(latest[event_rows]))
        elif (kinds := features.kinds) and feature.shares == kinds.column:
            values = pa.array([kinds.spellings[name] for name in kinds.names]).take(kinds_of(history, events, kinds))
            lists[feature.name] = extended(as_id_lists(earlier, feature.name), events, values)
        else:
            name = str(feature.shares)
            known = store.joined_to({item: items}, [name]) if store else {item: items}
            values = id_text(known.get(name, pa.nulls(len(items))), name)
            lists[feature.name] = extended(as_id_lists(earlier, feature.name), events, values)
    return lists


def _extended_counts(columns: Columns, features: FittedFeatures, events: pa.Array) -> dict[str, pa.Array]:
    """Add the events to the counts of the user, and to those of the user and the row's item."""
    rows, items = flat_values(events, pa.string())
    changed: dict[str, pa.Array] = {}
    _, item = _user_and_item(features)
    for count in counts_of_user(features):
        if count.columns[0] not in columns:
            continue
        is_counted = np.ones(len(rows))
        if item in count.by:
            if item not in columns:
                raise RecSparkError(f"The request has no {item}, which is needed to add its events to {count.name}.")
            own_items = canonical(id_text(columns[item], item)).take(rows)
            is_counted = pc.equal(canonical(items), own_items).fill_null(False).to_numpy(zero_copy_only=False)
        if count.kind and features.kinds:
            is_counted = is_counted * (
                kinds_of(columns, events, features.kinds) == features.kinds.names.index(count.kind[1])
            )
        added = np.bincount(rows, is_counted, len(events))
        values = {name: numbers(columns[name], name) for name in count.columns}
        first, last = count.age_columns
        updates = {name: np.nan_to_num(values[name]) + added for name in count.event_columns}
        updates |= {first: np.nan_to_num(values[first]), last: np.zeros(len(events))}
        changed |= {name: pa.array(np.where(added > 0, update, values[name])) for name, update in updates.items()}
    return changed


def as_seconds(times: pa.Array, name: str) -> pa.Array:
    if is_list(times.type) and pa.types.is_timestamp(times.type.value_type):
        return times.cast(pa.list_(pa.timestamp("s", times.type.value_type.tz)), safe=False).cast(pa.list_(pa.int64()))
    return as_id_lists(times, name) if is_text(times) else times
