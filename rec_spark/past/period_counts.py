"""Each row's counts over the events before its period, computed by tasks in NumPy.

A task adds up a file's events by key and period, so a key with a billion events sends no more than one with an event in
each period. Another task takes a bucket of keys through time, and sends the counts back to the files that they are of.
Keys are told apart by 64-bit hashes.
"""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import SparkSession
from pyspark.sql.types import DoubleType, StructField, StructType

from rec_spark.features.event_kinds import kind_names
from rec_spark.features.fitted import Columns, numbers
from rec_spark.features.fitted_counts import FittedCount
from rec_spark.features.keys import id_text
from rec_spark.features.time_parsing import as_mask
from rec_spark.lake.arrow_ipc import from_block
from rec_spark.lake.blocks import blocks_batch, blocks_by_bucket, blocks_of
from rec_spark.lake.data_files import DataFile, read_file, write_file, write_files
from rec_spark.lake.spark_versions import nullable
from rec_spark.lake.splits import SPLIT
from rec_spark.lake.tasks import ArrowRows, Read, named_columns
from rec_spark.lake.xxhash import xxhash64
from rec_spark.past.counts import PRIOR_EVENTS

_ROWS_PER_FILE = 250_000
# A task takes about 400 bytes for each, and must stay within a serverless worker's gigabyte.
_ROWS_PER_BUCKET = 1_000_000
# The period of a row that is later than every event.
_LATE = 2**40
_NO_TIME = 2**62


def write_counted(
    rows: ArrowRows,
    counts: Sequence[FittedCount],
    folder: str,
    *,
    time: str,
    newest: int,
    event_splits: Collection[str],
    only: str | None = None,
) -> list[DataFile]:
    """Write the rows, or those of one split, with their counts. A row after the `newest` event gets `counts_at` that.

    The periods start at 1970, so that a later event cannot move the periods of the earlier rows.
    """
    # A task that is retried must find each row in the same place, so the rows are stored first.
    files = write_files(rows, f"{folder}/rows", most_rows=_ROWS_PER_FILE)
    counter = _Counter(counts, time, newest, tuple(event_splits), only, _bucket_count(files))
    return _counted(rows.spark, counter, files, [], folder)


def write_counted_at(
    rows: ArrowRows, counts: Sequence[FittedCount], folder: str, *, events: Sequence[DataFile], time: str, newest: int
) -> list[DataFile]:
    """Write rows that are no events, with `counts_at` a microsecond over the training events of other files."""
    files = write_files(rows, f"{folder}/rows", most_rows=_ROWS_PER_FILE)
    if not (counts and files):
        return files
    counter = _Counter(counts, time, newest, (), None, _bucket_count([*files, *events]), fixed_time=newest + 1)
    # No row asks for the counts of an earlier time, so the events are added up as one period.
    of_events = replace(counter, event_splits=("train",), fixed_time=newest)
    pieces = [(partial(of_events.totals_of, file.path, None), file.size) for file in events]
    return _counted(rows.spark, counter, files, pieces, folder)


def with_count_fields(schema: StructType, counts: Sequence[FittedCount]) -> StructType:
    added = [StructField(name, DoubleType()) for count in counts for name in count.columns]
    return nullable(StructType([*schema, *added]))


def _bucket_count(files: Sequence[DataFile]) -> int:
    return math.ceil(sum(file.rows for file in files) / _ROWS_PER_BUCKET) or 1


def _counted(
    spark: SparkSession, counter: "_Counter", files: Sequence[DataFile], events: Sequence[tuple[Read, int]], folder: str
) -> list[DataFile]:
    pieces = [(partial(counter.totals_of, file.path, number), file.size) for number, file in enumerate(files)]
    by_key = ArrowRows.of_pieces(spark, [*pieces, *events]).shuffled(counter.bucket_count * len(counter.counts))
    by_file = by_key.then(counter.count).shuffled(math.ceil(len(files) / 4) or 1)
    written = by_file.results(partial(counter.write, [file.path for file in files], f"{folder}/counted"))
    return [DataFile(*fields) for _, fields in sorted(each for result in written for each in result)]


@dataclass(frozen=True)
class _Counter:
    counts: Sequence[FittedCount]
    time: str
    newest: int
    event_splits: tuple[str, ...]
    only: str | None
    bucket_count: int
    fixed_time: int | None = None
    """If set, every row is in the period of this microsecond."""

    def totals_of(self, path: str, number: int | None) -> Iterator[pa.RecordBatch]:
        """Yield, for each key and period of a file, the totals of its events, and whether a row asks for its counts.

        No row of a file without a number does.
        """
        labels = [label.column for count in self.counts for label in count.labels]
        kinds = [count.kind[0] for count in self.counts if count.kind and self.event_splits]
        rows = _read(path, [self.time, SPLIT, *labels, *kinds, *(name for count in self.counts for name in count.by)])
        micros = rows[self.time].cast(pa.int64()).fill_null(_NO_TIME).to_numpy()
        is_known_event = as_mask(pc.is_in(rows[SPLIT], pa.array(self.event_splits, pa.string())))
        for index, count in enumerate(self.counts):
            is_event = is_known_event & (micros <= self.newest)
            if count.kind and kinds:
                is_event &= as_mask(pc.equal(kind_names(id_text(rows[count.kind[0]], "A kind")), count.kind[1]))
            entries, keys, periods = self._entries(rows, count)
            has_key = entries >= 0

            def total(
                values: np.ndarray, entries: np.ndarray = entries[has_key], kept: np.ndarray = has_key
            ) -> np.ndarray:
                return np.bincount(entries, values[kept])

            totals = {"events": total(is_event)}
            totals |= {
                f"recent{window}": total(is_event & (micros > self.newest - window * 10**6)) for window in count.windows
            }
            for place, label in enumerate(count.labels):
                values = numbers(rows[label.column], label.column)
                is_known = is_event & ~np.isnan(values)
                values = values if label.threshold is None else values >= label.threshold
                totals |= {f"sum{place}": total(np.where(is_known, values, 0.0)), f"known{place}": total(is_known)}
            first, last = np.full(len(keys), _NO_TIME), np.full(len(keys), -_NO_TIME)
            np.minimum.at(first, entries[has_key & is_event], micros[has_key & is_event])
            np.maximum.at(last, entries[has_key & is_event], micros[has_key & is_event])
            origin = {"file": np.full(len(keys), number or 0, np.int32), "entry": np.arange(len(keys), dtype=np.int32)}
            is_asked = total(self._is_wanted(rows) & (number is not None)) > 0
            table = pa.table(
                {"key": keys, "period": periods, **origin, "is_asked": is_asked, "first": first, "last": last}
            )
            for name, values in totals.items():
                table = table.append_column(name, [values if name.startswith("sum") else values.astype(np.int32)])
            is_needed = is_asked | (totals["events"] > 0)
            yield blocks_of(table.filter(is_needed), index * self.bucket_count + keys[is_needed] % self.bucket_count)
        if number is not None:
            # A file whose rows have no key is written too.
            yield blocks_batch({-1 - number: b" "})

    def count(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for bucket, blocks in blocks_by_bucket(batches):
            if bucket < 0:
                yield blocks_batch({-1 - bucket: b" "})
                continue
            index = bucket // self.bucket_count
            entries = pa.concat_tables(map(from_block, blocks))
            asked = entries.select(["key", "period", "file", "entry"]).filter(entries["is_asked"])
            events = entries.filter(pc.greater(entries["events"], 0))
            features = self._features(asked, events, self.counts[index])
            table = pa.table({"entry": asked["entry"], **features}).replace_schema_metadata({"count": str(index)})
            yield blocks_of(table, asked["file"].to_numpy())

    def write(self, paths: Sequence[str], folder: str, batches: Iterable[pa.RecordBatch]) -> list[tuple[int, DataFile]]:
        written = []
        for number, blocks in blocks_by_bucket(batches):
            tables = [from_block(block) for block in blocks if len(block) > 1]
            rows = _read(paths[number], None)
            counted = dict(rows)
            for index, count in enumerate(self.counts):
                entries, keys, _ = self._entries(rows, count)
                # The last place is that of the rows with no key.
                values = np.full((len(count.columns), len(keys) + 1), np.nan)
                for table in (each for each in tables if int(each.schema.metadata[b"count"]) == index):
                    values[:, table["entry"].to_numpy()] = [table[name].to_numpy() for name in count.columns]
                counted |= {
                    name: pa.array(each[entries], from_pandas=True)
                    for name, each in zip(count.columns, values, strict=True)
                }
            if (table := pa.table(counted).filter(self._is_wanted(rows))).num_rows:
                written.append((number, write_file(folder, table, has_repeats=False)))
        return written

    def _is_wanted(self, rows: Columns) -> np.ndarray:
        return as_mask(pc.equal(rows[SPLIT], self.only)) if self.only else np.ones(len(rows[SPLIT]), bool)

    def _entries(self, rows: Columns, count: FittedCount) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Return each row's number among the distinct keys and periods, or -1 with no key, and those two."""
        hashes, are_known = zip(*(_hashes_of(rows[name], name) for name in count.by), strict=True)
        has_key = np.all(are_known, axis=0)
        keys = xxhash64(*hashes)[has_key]
        micros = rows[self.time].cast(pa.int64()).fill_null(_NO_TIME).to_numpy()[has_key]
        micros = micros if self.fixed_time is None else np.full(len(micros), self.fixed_time)
        periods = np.where(micros <= self.newest, micros // (count.period * 10**6), _LATE)
        coded = pa.array(xxhash64(keys, periods)).dictionary_encode()
        entries, some_rows = np.full(len(has_key), -1), np.zeros(len(coded.dictionary), np.int64)
        entries[has_key] = coded.indices.to_numpy()
        some_rows[entries[has_key]] = np.arange(len(keys))
        return entries, keys[some_rows], periods[some_rows]

    def _features(self, asked: pa.Table, events: pa.Table, count: FittedCount) -> dict[str, np.ndarray]:
        """Return each of the count's columns. It is NaN where the key has no event to tell it from."""
        if not events.num_rows:
            return dict.fromkeys(count.columns, np.full(asked.num_rows, np.nan))
        periods, late = asked["period"].to_numpy(), self.newest // (count.period * 10**6) + 1
        is_late, earliest = periods == _LATE, pc.min(events["period"]).as_py()
        # A key's rank and a period make one number, in whose order each key's events are in the order of time.
        ranks = pa.concat_arrays([each["key"].combine_chunks() for each in (events, asked)]).dictionary_encode().indices
        starts = ranks.to_numpy().astype(np.int64) * (late - earliest + 1)
        places = starts[: events.num_rows] + (events["period"].to_numpy() - earliest)
        order = np.argsort(places)
        places, starts = places[order], starts[events.num_rows :]
        # Searching is far quicker for values that are in order too.
        asked_order = np.argsort(starts + (np.minimum(periods, late) - earliest).clip(0))

        def before(period: np.ndarray) -> np.ndarray:
            positions = np.empty(len(period), np.int64)
            positions[asked_order] = np.searchsorted(places, (starts + (period - earliest).clip(0))[asked_order])
            return positions

        start, stop = before(np.full(len(periods), earliest)), before(np.minimum(periods, late))
        has_events = stop > start

        def total(name: str, since: np.ndarray = start) -> np.ndarray:
            running = np.concatenate([[0.0], np.cumsum(events[name].to_numpy()[order], dtype=np.float64)])
            return running[stop] - running[since]

        event_counts = [total("events")]
        for window in count.windows:
            in_periods = total("events", before(np.minimum(periods, late) - window // count.period))
            event_counts.append(np.where(is_late, total(f"recent{window}"), in_periods))
        now = np.where(is_late, self.newest + 1, np.minimum(periods, late) * (count.period * 10**6))
        # Several files may have events of one key and period.
        is_new = np.diff(places, prepend=-1) > 0
        group_starts, groups = np.flatnonzero(is_new), np.cumsum(is_new) - 1
        first = np.minimum.reduceat(events["first"].to_numpy()[order], group_starts)[groups.take(start, mode="clip")]
        last = np.maximum.reduceat(events["last"].to_numpy()[order], group_starts)[groups[stop - 1]]
        values = [np.where(is_late & ~has_events, np.nan, each) for each in event_counts]
        values += [np.where(has_events, (now - each) / 1e6, np.nan) for each in (first, last)]
        for place, label in enumerate(count.labels):
            known = total(f"known{place}")
            rate = (total(f"sum{place}") + PRIOR_EVENTS * label.mean) / (known + PRIOR_EVENTS)
            values.append(np.where(known > 0, rate, np.nan))
        return dict(zip(count.columns, values, strict=True))


def _hashes_of(ids: pa.Array, name: str) -> tuple[np.ndarray, np.ndarray]:
    """Return the hash of each id's text, and whether it is an id at all. Each distinct one is spelled only once."""
    coded = (ids if pa.types.is_integer(ids.type) else id_text(ids, name)).dictionary_encode(null_encoding="encode")
    texts, codes = id_text(coded.dictionary, name), coded.indices.to_numpy()
    return xxhash64(texts.fill_null(""))[codes], as_mask(texts.is_valid())[codes]


def _read(path: str, names: Sequence[str] | None) -> Columns:
    batches = list(read_file(path, names and list(dict.fromkeys(names))))
    return named_columns(pa.Table.from_batches(batches).combine_chunks().to_batches()[0])
