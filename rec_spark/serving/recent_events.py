"""Extending the carried past with the events that a request brings: the items that each row's user has had since."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns, FittedFeatures, numbers
from rec_spark.features.keyed_store import KeyedStore
from rec_spark.features.keys import canonical, id_text
from rec_spark.features.lists import flat_values, is_list


def as_id_lists(lists: pa.Array, name: str) -> pa.Array:
    """Return a column of lists with its ids as text, and with no null for an empty list."""
    if not is_list(lists.type):
        if lists.null_count < len(lists):
            raise RecSparkError(f"{name} must hold a list of item ids for each row.")
        return _lists(np.empty(0, int), pa.array([], pa.string()), len(lists))
    rows, values = flat_values(lists, lists.type.value_type)
    return _lists(rows, id_text(values, name), len(lists))


def extended(lists: pa.Array, events: pa.Array, values: pa.Array | None = None) -> pa.Array:
    """Append to each list the row's events, or else their `values`, which are flat."""
    event_rows, items = flat_values(events, pa.string())
    values = items if values is None else values
    rows, earlier = flat_values(lists, values.type)
    all_rows = np.concatenate([rows, event_rows])
    order = np.argsort(all_rows, kind="stable")
    return _lists(all_rows[order], pa.concat_arrays([earlier, values]).take(order), len(events))


def extended_history(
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
            rows, times = flat_values(earlier, pa.float64())
            latest = np.zeros(len(events))
            np.maximum.at(latest, rows, times.fill_null(0).to_numpy())
            lists[feature.name] = extended(earlier, events, pa.array(latest[event_rows]))
        else:
            name = str(feature.shares)
            known = store.joined_to({item: items}, [name]) if store else {item: items}
            values = id_text(known.get(name, pa.nulls(len(items))), name)
            lists[feature.name] = extended(as_id_lists(earlier, feature.name), events, values)
    return lists


def extended_counts(
    columns: Columns, features: FittedFeatures, events: pa.Array, *, user: str, item: str
) -> dict[str, pa.Array]:
    """Add the events to the counts of the user, and to those of the user and the row's item."""
    rows, items = flat_values(events, pa.string())
    changed: dict[str, pa.Array] = {}
    for count in features.counts:
        if user not in count.by or not set(count.by) <= {user, item} or count.columns[0] not in columns:
            continue
        is_counted = np.ones(len(rows))
        if item in count.by:
            own_items = canonical(id_text(columns[item], item)).take(rows)
            is_counted = pc.equal(canonical(items), own_items).fill_null(False).to_numpy(zero_copy_only=False)
        added = np.bincount(rows, is_counted, len(events))
        values = {name: numbers(columns[name], name) for name in count.columns}
        first, last = count.age_columns
        updates = {name: np.nan_to_num(values[name]) + added for name in count.event_columns}
        updates |= {first: np.nan_to_num(values[first]), last: np.zeros(len(events))}
        changed |= {name: pa.array(np.where(added > 0, update, values[name])) for name, update in updates.items()}
    return changed


def _lists(rows: np.ndarray, values: pa.Array, row_count: int) -> pa.Array:
    return pa.ListArray.from_arrays(np.searchsorted(rows, np.arange(row_count + 1)).astype(np.int32), values)
