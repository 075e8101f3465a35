"""One pass over the training split that counts every feature's ids and computes each numeric column's statistics.

A task counts each batch's ids, and cuts the counts into buckets by their hashes. Spark shuffles these blocks, which are
far fewer than the ids. Another task then adds up each bucket, and leaves it in a scratch folder. A last one
gives each class of a feature, the ids that share a bucket and a count, its first rank. It sees only their sizes.
"""

import json
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from pyspark.sql import SparkSession

from rec_spark import storage
from rec_spark.config.features import Numeric
from rec_spark.features import frequencies
from rec_spark.features.encoder import shared_encoder
from rec_spark.features.fitted import IdFeature, numbers
from rec_spark.features.hashing import HASH_BITS, salt_of
from rec_spark.features.moments import ColumnStatistics, measure
from rec_spark.features.vocabulary import UNKNOWN_INDEX
from rec_spark.lake.arrow import large_batches
from rec_spark.lake.arrow_ipc import from_block, to_block
from rec_spark.lake.blocks import blocks_batch, blocks_by_bucket, blocks_of, tables_by_bucket
from rec_spark.lake.encoded_table import USUAL_BAG_SIZE
from rec_spark.lake.tasks import ArrowRows, named_columns

# A task holds one bucket's distinct ids. A bucket has about this many occurrences of ids, and so no more ids than that.
IDS_PER_BUCKET = 4_000_000
_BUCKETS_PER_TASK = 8
# Blocks are merged whenever they have this many entries more than the ids so far, which bounds the memory used.
_ENTRIES_PER_MERGE = 1_000_000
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

    spark: SparkSession
    folder: str
    bucket_bits: int
    sizes: dict[int, int]
    """The number of ids of each feature, by its index."""
    nulls: list[int]
    statistics: list[ColumnStatistics]


def read_bucket(folder: str, bucket: int) -> pa.Table:
    """Return a bucket's ids with their counts, sorted by hash."""
    return from_block(storage.read_bytes(_bucket_file(folder, bucket)))


def read_classes(folder: str, feature: int) -> pa.Table:
    """Return each class of a feature: its `bucket`, `count` and `size`, and the rank of its first id, `start`."""
    return from_block(storage.read_bytes(storage.join(folder, f"classes{feature}")))


def count_ids(
    rows: Callable[[list[str]], ArrowRows],
    ids: Sequence[IdFeature],
    numeric: Sequence[Numeric],
    *,
    min_counts: Sequence[int],
    max_rows: int,
    scratch: str,
    parent_folder: str | None = None,
    min_bucket_bits: int = 0,
) -> IdFrequencies:
    """Count the ids that the features in `parent_folder` do not have, and compute the numeric columns' statistics.

    `rows` gives the columns that it is asked for.
    """
    ids_per_row = sum(USUAL_BAG_SIZE if feature.kind == "multi_hot" else 1 for feature in ids if not feature.hashed)
    bucket_bits = max(math.ceil(math.log2(max(max_rows * ids_per_row / IDS_PER_BUCKET, 1))), min_bucket_bits)
    id_columns = [name for feature in ids for name in feature.columns]
    names = list(dict.fromkeys(id_columns + [entry.name for entry in numeric]))
    counter = _Counter(ids, numeric, min_counts, bucket_bits, scratch, parent_folder)
    counted = rows(names).then(counter.count).shuffled(math.ceil(2**bucket_bits / _BUCKETS_PER_TASK))
    by_task = (
        counted.then(counter.add_up).shuffled(min(max(len(ids), 1), 1 + bucket_bits // 2)).results(counter.rank_classes)
    )
    sizes = dict(pair for pairs in by_task for pair in pairs)
    summary = counter.empty_summary()
    if storage.exists(_bucket_file(scratch, _SUMMARIES)):
        summary = _Summary.from_json(storage.read_bytes(_bucket_file(scratch, _SUMMARIES)))
    sizes = {index: sizes.get(index, 0) for index in range(len(ids))}
    return IdFrequencies(counted.spark, scratch, bucket_bits, sizes, summary.nulls, summary.statistics)


@dataclass(frozen=True)
class _Counter:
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
            columns = named_columns(batch)
            tables, nulls = [], []
            for index, feature in enumerate(self.ids):
                keys, _ = feature.keys(columns)
                nulls.append(keys.null_count)
                if not feature.hashed:
                    tables.append(frequencies.count_keys(keys, feature=index, name=feature.name))
            if tables:
                table = pa.concat_tables(tables).combine_chunks()
                yield blocks_of(table, table["hash"].to_numpy() >> (HASH_BITS - self.bucket_bits))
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
                self._write(f"bucket{bucket}", json.dumps(summary).encode())
                continue
            totals = self._new_and_frequent(_added_up(blocks))
            self._write(f"bucket{bucket}", to_block(totals))
            classes, _ = frequencies.frequency_classes(totals)
            classes = classes.append_column("bucket", [np.full(len(classes), bucket, np.int32)])
            yield blocks_of(classes, classes["feature"].to_numpy())

    def rank_classes(self, batches: Iterable[pa.RecordBatch]) -> list[tuple[int, int]]:
        """Store each feature's classes with their first ranks, and return its number of ids."""
        totals = []
        for feature, classes in tables_by_bucket(batches):
            classes = classes.sort_by([("count", "descending"), ("bucket", "ascending")])
            sizes = classes["size"].to_numpy()
            self._write(f"classes{feature}", to_block(classes.append_column("start", [np.cumsum(sizes) - sizes])))
            totals.append((feature, int(sizes.sum())))
        return totals

    def _new_and_frequent(self, totals: pa.Table) -> pa.Table:
        totals = totals.filter(totals["count"].to_numpy() >= np.array(self.min_counts)[totals["feature"].to_numpy()])
        if self.parent_folder is None or not totals.num_rows:
            return totals
        vocabulary = shared_encoder(self.parent_folder).vocabulary
        salts = np.array([salt_of(feature.name) for feature in self.ids], np.uint64)[totals["feature"].to_numpy()]
        keys = totals["key"].combine_chunks().cast(pa.string())
        return totals.filter(vocabulary.look_up_any_spelling(keys, salts) == UNKNOWN_INDEX)

    def _write(self, name: str, content: bytes | pa.Buffer) -> None:
        with storage.atomic_write(storage.join(self.scratch, name)) as file:
            file.write(memoryview(content))


def _added_up(blocks: Iterable[pa.Buffer]) -> pa.Table:
    tables = [frequencies.SCHEMA.empty_table()]
    pending_entries = 0
    for block in blocks:
        tables.append(from_block(block))
        pending_entries += tables[-1].num_rows
        if pending_entries > _ENTRIES_PER_MERGE + tables[0].num_rows:
            tables = [frequencies.merged(tables)]
            pending_entries = 0
    return frequencies.merged(tables)


def _bucket_file(folder: str, bucket: int) -> str:
    return storage.join(folder, f"bucket{bucket}")
