"""One pass over the training split that counts every feature's ids and computes each numeric column's statistics.

A task counts each batch's ids, and cuts the counts into buckets by their hashes. Spark shuffles these blocks, which are
far fewer than the ids. Another task then adds up each bucket, and leaves it in a scratch folder.
"""

import json
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.features import Numeric
from rec_spark.features import frequencies
from rec_spark.features.encoder import columns_of, shared_encoder
from rec_spark.features.fitted import IdFeature, numbers
from rec_spark.features.hashing import salt_of
from rec_spark.features.moments import ColumnStatistics, measure
from rec_spark.features.vocabulary import UNKNOWN_INDEX
from rec_spark.lake.arrow import (
    BLOCKS,
    blocks_batch,
    blocks_by_bucket,
    large_batches,
    map_batches,
    shuffled_blocks,
    with_positional_names,
)
from rec_spark.lake.encoded_table import USUAL_BAG_SIZE
from rec_spark.lake.parquet import stored

# A task holds one bucket's distinct ids. A bucket has about this many occurrences of ids, and so no more ids than that.
IDS_PER_BUCKET = 4_000_000
# Blocks are merged whenever they have this many entries more than the ids so far, which bounds the memory used.
_ENTRIES_PER_MERGE = 1_000_000
_CLASSES_SCHEMA = "feature int, count long, size long, bucket int"
# The blocks of this bucket hold each task's `_Summary`, as JSON.
_SUMMARIES = -1


class _Summary(NamedTuple):
    nulls: list[int]
    statistics: list[ColumnStatistics]

    @classmethod
    def from_json(cls, text: bytes) -> "_Summary":
        nulls, statistics = json.loads(text)
        return cls(nulls, list(map(ColumnStatistics.of, statistics)))

    def merged(self, other: "_Summary") -> "_Summary":
        nulls = [left + right for left, right in zip(self.nulls, other.nulls, strict=True)]
        statistics = [left.merged(right) for left, right in zip(self.statistics, other.statistics, strict=True)]
        return _Summary(nulls, statistics)


@dataclass(frozen=True)
class IdFrequencies:
    """The ids that are frequent enough and new, in buckets by the leading bits of their hashes."""

    folder: str
    bucket_bits: int
    classes: DataFrame
    """For each `bucket`, how many ids (`size`) have each `feature` and `count`."""
    sizes: dict[int, int]
    """The number of ids of each feature, by its index."""
    nulls: list[int]
    statistics: list[ColumnStatistics]


def read_bucket(folder: str, bucket: int) -> pa.Table:
    """Return a bucket's ids with their counts, sorted by hash."""
    return frequencies.from_bytes(storage.read_bytes(_bucket_file(folder, bucket)))


def count_ids(
    rows: DataFrame,
    ids: Sequence[IdFeature],
    numeric: Sequence[Numeric],
    *,
    min_counts: Sequence[int],
    max_rows: int,
    scratch: str,
    parent_folder: str | None = None,
    min_bucket_bits: int = 0,
) -> IdFrequencies:
    """Count the ids that the features in `parent_folder` do not have, and compute the numeric columns' statistics."""
    ids_per_row = sum(USUAL_BAG_SIZE if feature.kind == "multi_hot" else 1 for feature in ids if not feature.hashed)
    bucket_bits = max(math.ceil(math.log2(max(max_rows * ids_per_row / IDS_PER_BUCKET, 1))), min_bucket_bits)
    id_columns = [name for feature in ids for name in feature.columns]
    names = list(dict.fromkeys(id_columns + [entry.name for entry in numeric]))
    counter = _Counter(names, ids, numeric, min_counts, bucket_bits, scratch, parent_folder)

    blocks = map_batches(with_positional_names(rows, names), counter.count, BLOCKS)
    classes = map_batches(shuffled_blocks(blocks, 2**bucket_bits), counter.add_up, _CLASSES_SCHEMA)
    classes = stored(classes, storage.join(scratch, "classes"))
    sizes = dict(map(tuple, classes.groupBy("feature").agg(F.sum("size")).collect()))
    summary = counter.empty_summary()
    if storage.exists(_bucket_file(scratch, _SUMMARIES)):
        summary = _Summary.from_json(storage.read_bytes(_bucket_file(scratch, _SUMMARIES)))
    sizes = {index: sizes.get(index, 0) for index in range(len(ids))}
    return IdFrequencies(scratch, bucket_bits, classes, sizes, summary.nulls, summary.statistics)


@dataclass(frozen=True)
class _Counter:
    names: list[str]
    ids: Sequence[IdFeature]
    numeric: Sequence[Numeric]
    min_counts: Sequence[int]
    bucket_bits: int
    scratch: str
    parent_folder: str | None

    def empty_summary(self) -> _Summary:
        return _Summary([0] * len(self.ids), [ColumnStatistics()] * len(self.numeric))

    def count(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        summary = self.empty_summary()
        for batch in large_batches(batches):
            columns = columns_of(batch, self.names)
            tables, nulls = [], []
            for index, feature in enumerate(self.ids):
                keys, _ = feature.keys(columns)
                nulls.append(keys.null_count)
                if not feature.hashed:
                    tables.append(frequencies.count_keys(keys, feature=index, name=feature.name))
            if tables:
                buckets = frequencies.by_bucket(pa.concat_tables(tables), self.bucket_bits)
                yield blocks_batch({bucket: frequencies.to_bytes(table) for bucket, table in buckets})
            statistics = [measure(numbers(columns[entry.name], entry.name), entry) for entry in self.numeric]
            summary = summary.merged(_Summary(nulls, statistics))
        yield blocks_batch({_SUMMARIES: json.dumps(summary).encode()})

    def add_up(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for bucket, blocks in blocks_by_bucket(batches):
            if bucket == _SUMMARIES:
                summary = self.empty_summary()
                # In any other order, rounding could differ from run to run.
                for text in sorted(block.to_pybytes() for block in blocks):
                    summary = summary.merged(_Summary.from_json(text))
                self._write(bucket, json.dumps(summary).encode())
                continue
            totals = self._new_and_frequent(_added_up(blocks))
            self._write(bucket, frequencies.to_bytes(totals))
            classes, _ = frequencies.frequency_classes(totals)
            yield from classes.append_column("bucket", [np.full(len(classes), bucket, np.int32)]).to_batches()

    def _new_and_frequent(self, totals: pa.Table) -> pa.Table:
        totals = totals.filter(totals["count"].to_numpy() >= np.array(self.min_counts)[totals["feature"].to_numpy()])
        if self.parent_folder is None or not totals.num_rows:
            return totals
        vocabulary = shared_encoder(self.parent_folder).vocabulary
        salts = np.array([salt_of(feature.name) for feature in self.ids], np.uint64)[totals["feature"].to_numpy()]
        keys = totals["key"].combine_chunks().cast(pa.string())
        return totals.filter(vocabulary.look_up_any_spelling(keys, salts) == UNKNOWN_INDEX)

    def _write(self, bucket: int, content: bytes | pa.Buffer) -> None:
        with storage.atomic_write(_bucket_file(self.scratch, bucket)) as file:
            file.write(memoryview(content))


def _added_up(blocks: Iterable[pa.Buffer]) -> pa.Table:
    tables = [frequencies.SCHEMA.empty_table()]
    pending_entries = 0
    for block in blocks:
        tables.append(frequencies.from_bytes(block))
        pending_entries += tables[-1].num_rows
        if pending_entries > _ENTRIES_PER_MERGE + tables[0].num_rows:
            tables = [frequencies.merged(tables)]
            pending_entries = 0
    return frequencies.merged(tables)


def _bucket_file(folder: str, bucket: int) -> str:
    return storage.join(folder, f"bucket{bucket}")
