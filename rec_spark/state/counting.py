"""What a state counts of its events. A batch job's tasks and the stream both count with these functions.

Every count is a sum, so the counts of two sets of events add up to those of all the events.
"""

import numpy as np
import pyarrow as pa
from scipy import sparse

from rec_spark.features.event_kinds import ONE_KIND, EventKinds
from rec_spark.features.hashing import hash_keys, mix
from rec_spark.records import Record

EVENTS = pa.schema(
    [
        ("user", pa.string()),
        ("item", pa.string()),
        ("time", pa.int64()),
        ("kind", pa.string()),
        ("weight", pa.float32()),
        ("step", pa.int32()),
    ]
)
"""A time is in microseconds since 1970. The step is 0, except for the held-out events of a replay."""
HALF_LIVES = tuple(240 * 4**power for power in range(10))
"""In seconds, from four minutes to two years."""
PAIRED_EVENTS = 20
"""An event is paired with this many of its user's events before it, so a bot adds no more pairs than its events."""


class StateSettings(Record):
    user: str
    item: str
    verbatim: tuple[str, ...] = ()
    """Those of the two columns in which "1.0" and "1" are different ids."""
    is_timed: bool
    repeats: bool = False
    """Whether a list may have the items that its user has had."""
    mean_weight: float = 1.0
    """The events' own weights have been divided by this."""
    half_lives: tuple[int, ...] = ()
    """Items are counted with no decay, and then with each of these."""
    kinds: EventKinds = ONE_KIND
    has_pairs: bool = False
    pair_half_life: int | None = None


def hashes_of(ids: pa.Array | pa.ChunkedArray) -> np.ndarray:
    """Return the hashes by which a keyed table finds these ids."""
    return hash_keys(_whole(ids), np.uint64(0))


def decay(micros: np.ndarray | int, half_life: float | np.ndarray | None) -> np.ndarray:
    """Return what an event that is this many microseconds old counts. With no half-life, it counts 1."""
    return np.exp2(np.minimum(-np.asarray(micros) / (1e6 * (np.inf if half_life is None else half_life)), 1000))


def sort_keys(events: pa.Table) -> list[np.ndarray]:
    """Return the keys of the one order that events have, the user first."""
    users = hashes_of(events["user"])
    # Salted with the user, the order of simultaneous events does not pair the same items for everyone.
    items = mix((hashes_of(events["item"]) ^ users).view(np.uint64))
    steps, times, weights = (events[name].to_numpy() for name in ("step", "time", "weight"))
    return [users, steps, times, items, hashes_of(events["kind"]), weights]


def distinct(events: pa.Table, settings: StateSettings) -> tuple[pa.Table, np.ndarray]:
    """Sort events by user and time, and keep the first of those that are equal. Also return their former positions.

    With no times, nothing tells a repeated message from a repeated event, so all are kept.
    """
    keys = sort_keys(events)
    order = np.lexsort(keys[::-1])
    if settings.is_timed and len(order):
        order = order[np.append(True, np.any([key[order[1:]] != key[order[:-1]] for key in keys], axis=0))]
    return events.take(order).combine_chunks(), order


def item_counts(events: pa.Table, settings: StateSettings) -> pa.Table:
    """Return a row for each item, kind and step. Its `sums` are as of its `last` event."""
    times, weights = events["time"], events["weight"].to_numpy().astype(np.float64)
    rows = events.select(["item", "kind", "step"]).append_column("first", times).append_column("last", times)
    rows = rows.append_column("events", [np.ones(len(weights), np.int64)])
    return _added_up(rows, np.broadcast_to(weights[:, None], (len(weights), 1 + len(settings.half_lives))), settings)


def merged_counts(counts: pa.Table, settings: StateSettings) -> pa.Table:
    return _added_up(counts, sums_of(counts, settings), settings)


def sums_of(counts: pa.Table, settings: StateSettings) -> np.ndarray:
    return _whole(counts["sums"]).flatten().to_numpy().reshape(-1, 1 + len(settings.half_lives))


def pair_counts(events: pa.Table, settings: StateSettings, *, clock: int, is_new: np.ndarray | None = None) -> pa.Table:
    """Count the items that are near each other among a user's `distinct` events, decayed to the time `clock`.

    With `is_new`, return what those events change. A late one also parts some events that were paired.
    """
    users, hashes = hashes_of(events["user"]), hashes_of(events["item"])
    items, codes = np.unique(hashes, return_inverse=True)
    roots = np.sqrt(events["weight"].to_numpy() * settings.kinds.worths[settings.kinds.indices(_whole(events["kind"]))])
    as_later = roots * decay(clock - events["time"].to_numpy(), settings.pair_half_life)
    steps, everything = events["step"].to_numpy().astype(np.int64), np.arange(len(users))
    news = everything + 1 if is_new is None else np.cumsum(is_new)
    news_before = np.append(0, news[:-1])
    passes = [(everything, 1.0)] if is_new is None else [(everything, 1.0), (np.flatnonzero(~is_new), -1.0)]
    firsts, seconds, signs = [], [], []
    for rows, sign in passes:
        for distance in range(1, PAIRED_EVENTS + 1):
            first, second = rows[:-distance], rows[distance:]
            is_changed = (users[first] == users[second]) & (news[second] > news_before[first])
            kept = np.flatnonzero(is_changed & (codes[first] != codes[second]))
            firsts.append(first[kept])
            seconds.append(second[kept])
            signs.append(np.full(len(kept), sign, np.float32))
    first, second = np.concatenate(firsts), np.concatenate(seconds)
    weights = np.concatenate(signs) * roots[first] * as_later[second]
    both_ways = np.concatenate([codes[first], codes[second]]), np.concatenate([codes[second], codes[first]])
    return _summed_pairs(items, *both_ways, np.tile(steps[second], 2), np.tile(weights, 2))


def merged_pairs(pairs: pa.Table) -> pa.Table:
    coded = _whole(pa.chunked_array([*pairs["item"].chunks, *pairs["other"].chunks], pa.int64())).dictionary_encode()
    own, others = np.split(coded.indices.to_numpy(), 2)
    steps = pairs["step"].to_numpy().astype(np.int64)
    return _summed_pairs(coded.dictionary.to_numpy(), own, others, steps, pairs["weight"].to_numpy())


def _summed_pairs(
    hashes: np.ndarray, own: np.ndarray, others: np.ndarray, steps: np.ndarray, weights: np.ndarray
) -> pa.Table:
    """Return a row for each item, other item and step. An item is its hash here, and its rows follow each other."""
    size = max(len(hashes), 1)
    matrix = sparse.csr_matrix((weights, (own, steps * size + others)), (size, size * (steps.max(initial=0) + 1)))
    matrix.eliminate_zeros()
    entries = matrix.tocoo()
    steps, others = np.divmod(entries.col, size)
    return pa.table(
        {"item": hashes[entries.row], "other": hashes[others], "step": steps.astype(np.int16), "weight": entries.data}
    )


def _added_up(rows: pa.Table, sums: np.ndarray, settings: StateSettings) -> pa.Table:
    keys = np.stack([hashes_of(rows["item"]), hashes_of(rows["kind"]), rows["step"].to_numpy()])
    order = np.lexsort(keys)
    starts = np.flatnonzero(np.append(True, np.diff(keys[:, order]).any(axis=0))[: len(order)])
    lasts = rows["last"].to_numpy()[order]
    newest = np.maximum.reduceat(lasts, starts)
    ages = np.repeat(newest, np.diff(starts, append=len(order))) - lasts
    totals = np.add.reduceat(sums[order] * decay(ages[:, None], np.array([np.inf, *settings.half_lives])), starts)
    columns = {name: rows[name].take(order[starts]) for name in ("item", "kind", "step")}
    columns["first"], columns["last"] = np.minimum.reduceat(rows["first"].to_numpy()[order], starts), newest
    columns["events"] = np.add.reduceat(rows["events"].to_numpy()[order], starts)
    return pa.table(columns | {"sums": pa.FixedSizeListArray.from_arrays(pa.array(totals.ravel()), totals.shape[1])})


def _whole(values: pa.Array | pa.ChunkedArray) -> pa.Array:
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values
