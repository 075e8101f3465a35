"""A segment is a folder with some events and their counts. A state is a base segment and any increments.

Its files are keyed tables, so `forget` erases ids from them as from any other.
"""

import math
from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark import storage
from rec_spark.features.keyed_store import TABLES_FILE, KeyedStore, KeyedTable, KeyedTables, write_keyed_rows
from rec_spark.features.keys import id_text
from rec_spark.features.lists import flat_values
from rec_spark.records import Document
from rec_spark.state.counting import EVENTS, StateSettings, decay, distinct, hashes_of, merged_counts, merged_pairs

MANIFEST = "segment.json"
ITEM_FEATURES = "items"
"""A keyed store in a base's folder, with the items' features."""
_PAIR_COLUMNS = ("other", "step", "weight")
_COUNT_COLUMNS = ("kind", "step", "first", "last", "events", "sums")
_EVENT_COLUMNS = tuple(EVENTS.names[1:])
# The names in a keyed table must differ from those of a request's columns.
_PREFIX = "_rec_spark_"


class SegmentManifest(Document):
    settings: StateSettings
    clock: int
    """The time to which the pairs are decayed."""
    events: int


def write_events(folder: str, number: int, events: pa.Table) -> None:
    """Write one shard of `distinct` events."""
    starts = _starts(hashes_of(events["user"]))
    _write(folder, "events", number, events["user"].take(starts[:-1]), _as_lists(events, _EVENT_COLUMNS, starts))


def write_counts(folder: str, number: int, counts: pa.Table, pairs: pa.Table | None) -> None:
    """Write one shard of the items' counts and pairs. Every item of the pairs must have a row among the counts."""
    _write(folder, "counts", number, counts["item"], [counts[name] for name in _COUNT_COLUMNS])
    if pairs is not None:
        hashes = pairs["item"].to_numpy()
        starts = _starts(hashes)
        ids = counts["item"].take(pc.index_in(hashes[starts[:-1]], pa.array(hashes_of(counts["item"]))))
        _write(folder, "pairs", number, ids, _as_lists(pairs, _PAIR_COLUMNS, starts))


def write_manifest(
    folder: str, manifest: SegmentManifest, *, shard_count: int, user_parts: Sequence[int], item_parts: Sequence[int]
) -> None:
    settings = manifest.settings

    def table(name: str, key: str, columns: Sequence[str], parts: Sequence[int]) -> KeyedTable:
        return KeyedTable(
            name=name,
            key=(key,),
            columns=tuple(f"{_PREFIX}{name}_{each}" for each in columns),
            verbatim=(key,) if key in settings.verbatim else (),
            holds_ids_of={f"{_PREFIX}events_item": settings.item} if name == "events" else {},
            shard_count=shard_count,
            parts=tuple(parts),
        )

    tables = (
        table("events", settings.user, _EVENT_COLUMNS, user_parts),
        table("counts", settings.item, _COUNT_COLUMNS, item_parts),
        table("pairs", settings.item, _PAIR_COLUMNS, item_parts if settings.has_pairs else ()),
    )
    KeyedTables(tables=tables).write(storage.join(folder, TABLES_FILE))
    manifest.write(storage.join(folder, MANIFEST))


def write_segment(
    folder: str, settings: StateSettings, events: pa.Table, counts: pa.Table, pairs: pa.Table | None, *, clock: int
) -> "Segment":
    """Write a segment that one process holds."""
    write_events(folder, 0, events)
    write_counts(folder, 0, counts, pairs)
    manifest = SegmentManifest(settings=settings, clock=clock, events=events.num_rows)
    write_manifest(folder, manifest, shard_count=1, user_parts=[0], item_parts=[0])
    return Segment(folder)


def write_merged(folder: str, segments: Sequence["Segment"]) -> "Segment":
    """Compact some increments into one."""
    settings, clock = segments[0].settings, max(segment.clock for segment in segments)
    events, _ = distinct(pa.concat_tables(shard for each in segments for shard in each.all_events()), settings)
    counts = merged_counts(pa.concat_tables(shard for each in segments for shard in each.all_counts()), settings)
    pairs = merged_pairs(pa.concat_tables(each.all_pairs(clock) for each in segments)) if settings.has_pairs else None
    return write_segment(folder, settings, events, counts, pairs, clock=clock)


def write_without_users(segment: "Segment", folder: str) -> None:
    """Copy a segment's counts and pairs, and not whose events they are."""
    tables = []
    for table in segment.store.tables:
        tables.append(table.model_copy(update={"parts": ()}) if table.name == "events" else table)
        for name in map(table.file_name, tables[-1].parts):
            with storage.atomic_write(storage.join(folder, name)) as file:
                file.write(storage.read_bytes(storage.join(segment.folder, name)))
    KeyedTables(tables=tuple(tables)).write(storage.join(folder, TABLES_FILE))
    segment.manifest.write(storage.join(folder, MANIFEST))


class Segment:
    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.store = KeyedStore(folder)
        self.manifest = SegmentManifest.read(str(storage.local_copy(folder) / MANIFEST))
        self.settings, self.clock = self.manifest.settings, self.manifest.clock
        self._events, self._counts, self._pairs = self.store.tables

    @cached_property
    def item_features(self) -> KeyedStore | None:
        folder = storage.local_copy(self.folder) / ITEM_FEATURES
        return KeyedStore(str(folder)) if folder.exists() else None

    @property
    def user_parts(self) -> tuple[int, ...]:
        return self._events.parts

    def events_of(self, users: pa.Array) -> tuple[np.ndarray, pa.Table]:
        """Return the events of some users, and for each the index of its user."""
        found = self.store.joined_to({self.settings.user: users}, self._events.columns)
        return _as_events(users, [found[name] for name in self._events.columns])

    def all_events(self, parts: Sequence[int] | None = None) -> Iterator[pa.Table]:
        for part in self.user_parts if parts is None else parts:
            _, users, *lists = self.store.rows_of(self._events, part).columns
            yield _as_events(users, lists)[1]

    def all_counts(self, *, most_items: float = math.inf) -> Iterator[pa.Table]:
        """Yield each shard's counts. Of too many items, those with the most events stay."""
        most_in_shard = most_items / self._counts.shard_count
        for part in self._counts.parts:
            hashes, *columns = self.store.rows_of(self._counts, part).columns
            counts = pa.table(columns, ["item", *_COUNT_COLUMNS])
            if counts.num_rows > most_in_shard:
                _, codes = np.unique(hashes.to_numpy(), return_inverse=True)
                events = np.bincount(codes, counts["events"].to_numpy() * (counts["step"].to_numpy() == 0))
                counts = counts.filter(np.isin(codes, np.argsort(-events, kind="stable")[: int(most_in_shard)]))
            yield counts

    def pairs_of(self, items: pa.Array, *, clock: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        """Return each pair's index in `items`, the other item's hash, the step, and the weight as of `clock`."""
        found = self.store.joined_to({self.settings.item: items}, self._pairs.columns)
        return self._as_pairs([found[name] for name in self._pairs.columns], clock)

    def all_pairs(self, clock: int) -> pa.Table:
        """Return the pairs of a segment that has one shard."""
        hashes, _, *lists = self.store.rows_of(self._pairs, 0).columns
        rows, *columns = self._as_pairs(lists, clock)
        return pa.table([hashes.take(rows), *columns], ["item", *_PAIR_COLUMNS])

    def _as_pairs(self, lists: Sequence[pa.Array], clock: int) -> tuple[np.ndarray, np.ndarray, np.ndarray, np.ndarray]:
        rows, others = flat_values(lists[0], pa.int64())
        steps, weights = (each.flatten().to_numpy() if len(rows) else np.empty(0) for each in lists[1:])
        scale = decay(clock - self.clock, self.settings.pair_half_life)
        return rows, others.to_numpy(), steps.astype(np.int16, copy=False), weights * scale


def _as_events(users: pa.Array, lists: Sequence[pa.Array]) -> tuple[np.ndarray, pa.Table]:
    rows, _ = flat_values(lists[0], pa.string())
    if not len(rows):
        return rows, EVENTS.empty_table()
    events = pa.table([id_text(users, "The user").take(rows), *(each.flatten() for each in lists)], schema=EVENTS)
    if not events["item"].null_count:
        return rows, events
    # A forgotten item has left a null.
    is_kept = events["item"].is_valid().to_numpy()
    return rows[is_kept], events.filter(is_kept)


def _starts(keys: np.ndarray) -> np.ndarray:
    """Return where each run of equal keys starts, and last their number."""
    return np.append(np.flatnonzero(np.diff(keys, prepend=-1)), len(keys)).astype(np.int32)


def _as_lists(rows: pa.Table, names: Sequence[str], starts: np.ndarray) -> list[pa.Array]:
    return [pa.ListArray.from_arrays(starts, rows[name].combine_chunks()) for name in names]


def _write(folder: str, name: str, number: int, keys: pa.ChunkedArray, columns: Sequence[Any]) -> None:
    arrays = [each.combine_chunks() if isinstance(each, pa.ChunkedArray) else each for each in (keys, *columns)]
    names = ["hash", "key", *(f"c{index}" for index in range(len(columns)))]
    path = storage.join(folder, KeyedTable(name=name, key=(), columns=()).file_name(number))
    write_keyed_rows(path, pa.record_batch([pa.array(hashes_of(keys)), *arrays], names))
