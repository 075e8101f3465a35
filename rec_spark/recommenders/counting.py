"""One pass over the training split that counts every feature's ids and computes each numeric column's statistics."""

import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.config.features import Numeric
from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted import IdFeature, numbers
from rec_spark.features.hashing import hash_keys, salt_of
from rec_spark.features.moments import ColumnStatistics, measure
from rec_spark.lake.arrow import large_batches, with_positional_names
from rec_spark.lake.parquet import stored

# The pass emits rows of this schema, in which `feature` is an id feature's index. There are three kinds of row:
# - an id, with its key, its hash and its count;
# - a feature's count of nulls, with no key and no hash;
# - a task's numeric statistics, as JSON in `key`, with no hash and with `_STATISTICS` as the feature.
_COUNTS_SCHEMA = "feature int, key string, hash long, count long"
_STATISTICS = -1


@dataclass(frozen=True)
class IdCounts:
    entries: DataFrame
    """The `feature`, `key`, `hash` and `count` of each id that is frequent enough."""
    sizes: dict[int, int]
    """The number of entries of each feature, by its index."""
    nulls: dict[int, int]
    """The number of nulls of each feature, by its index."""
    statistics: list[ColumnStatistics]
    """The statistics of each numeric column."""


def count_ids(
    rows: DataFrame,
    ids: Sequence[IdFeature],
    numeric: Sequence[Numeric],
    *,
    min_counts: Sequence[int],
    scratch: str,
    known: DataFrame | None = None,
) -> IdCounts:
    """Count the ids that are not already `known`, and compute the statistics of the numeric columns.

    The counts are written to the folder `scratch`, because serverless Spark cannot cache a frame.
    """
    id_columns = [name for feature in ids for name in feature.columns]
    names = list(dict.fromkeys(id_columns + [entry.name for entry in numeric]))
    task_counts = with_positional_names(rows, names).mapInArrow(partial(_count, names, ids, numeric), _COUNTS_SCHEMA)
    counts = task_counts.groupBy("feature", "key", "hash").agg(F.sum("count").alias("count"))
    # The extra element gives the array a type when there are no id features.
    min_count = F.get(F.array(*map(F.lit, [*min_counts, 1])), "feature")
    is_entry = F.col("hash").isNotNull()
    counts = counts.where(~is_entry | (F.col("count") >= min_count))
    if known is not None:
        counts = counts.join(known, ["feature", "key", "hash"], "left_anti")
    counts = stored(counts, scratch)

    by_feature = counts.where(F.col("feature") != _STATISTICS).groupBy("feature")
    null_count = F.sum(F.when(~is_entry, F.col("count")).otherwise(0))
    totals = by_feature.agg(F.count_if(is_entry).alias("size"), null_count.alias("nulls")).collect()
    return IdCounts(
        entries=counts.where(is_entry),
        sizes={row["feature"]: row["size"] for row in totals},
        nulls={row["feature"]: row["nulls"] for row in totals},
        statistics=_merge_task_statistics(counts, len(numeric)),
    )


def _merge_task_statistics(counts: DataFrame, column_count: int) -> list[ColumnStatistics]:
    statistics = [ColumnStatistics()] * column_count
    for row in counts.where(F.col("feature") == _STATISTICS).select("key", "count").toLocalIterator():
        task_statistics = [ColumnStatistics.of(fields) for fields in json.loads(row["key"])]
        # Tasks with identical statistics have been grouped into one row.
        for _ in range(row["count"]):
            statistics = _merge(statistics, task_statistics)
    return statistics


def _merge(first: list[ColumnStatistics], second: list[ColumnStatistics]) -> list[ColumnStatistics]:
    return [left.merged(right) for left, right in zip(first, second, strict=True)]


def _count(
    names: list[str], ids: Sequence[IdFeature], numeric: Sequence[Numeric], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    no_key, no_hash = pa.nulls(1, pa.string()), pa.nulls(1, pa.int64())
    statistics = [ColumnStatistics()] * len(numeric)
    for batch in large_batches(batches):
        columns = columns_of(batch, names)
        for index, feature in enumerate(ids):
            keys, _ = feature.keys(columns)
            yield _counts_batch(index, no_key, no_hash, pa.array([keys.null_count]))
            if not feature.hashed:
                distinct, counts = keys.drop_null().value_counts().flatten()
                yield _counts_batch(index, distinct, pa.array(hash_keys(distinct, salt_of(feature.name))), counts)
        batch_statistics = [measure(numbers(columns[entry.name], entry.name), entry) for entry in numeric]
        statistics = _merge(statistics, batch_statistics)
    yield _counts_batch(_STATISTICS, pa.array([json.dumps(statistics)]), no_hash, pa.array([1]))


def _counts_batch(feature: int, keys: pa.Array, hashes: pa.Array, counts: pa.Array) -> pa.RecordBatch:
    features = pa.array(np.full(len(keys), feature, np.int32))
    return pa.record_batch([features, keys, hashes, counts], ["feature", "key", "hash", "count"])
