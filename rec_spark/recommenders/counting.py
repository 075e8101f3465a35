"""One pass over the training split, which counts every feature's ids and measures every numeric column."""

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
from rec_spark.lake.tables import glob_escaped

# A task's measures of the numeric columns travel among the counts, as a key in JSON under this feature's number.
_MEASURES = -1


@dataclass(frozen=True)
class IdCounts:
    entries: DataFrame
    """`feature`, `key`, `hash` and `count` of each id that is frequent enough."""
    sizes: dict[int, int]
    """The entries of each feature, by its position."""
    nulls: dict[int, int]
    measures: list[ColumnStatistics]


def count_ids(
    rows: DataFrame,
    ids: Sequence[IdFeature],
    numeric: Sequence[Numeric],
    *,
    min_counts: Sequence[int],
    scratch: str,
    known: DataFrame | None = None,
) -> IdCounts:
    """Ids that are `known` are left out. The counts are kept in `scratch`, since serverless Spark has no cache."""
    names = list(
        dict.fromkeys([name for feature in ids for name in feature.columns] + [entry.name for entry in numeric])
    )
    counted = with_positional_names(rows, names).mapInArrow(
        partial(_count, names, ids, numeric), "feature int, key string, hash long, count long"
    )
    counts = counted.groupBy("feature", "key", "hash").agg(F.sum("count").alias("count"))
    least = F.get(F.array(*map(F.lit, [*min_counts, 1])), "feature")
    is_entry = F.col("hash").isNotNull()
    counts = counts.where(~is_entry | (F.col("count") >= least))
    counts = counts if known is None else counts.join(known, ["feature", "key", "hash"], "left_anti")
    counts.write.mode("overwrite").parquet(scratch)
    counts = rows.sparkSession.read.schema(counts.schema).parquet(glob_escaped(scratch))

    by_feature = counts.where(F.col("feature") != _MEASURES).groupBy("feature")
    found = by_feature.agg(F.count_if(is_entry), F.sum(F.when(~is_entry, F.col("count")).otherwise(0))).collect()
    measures = [ColumnStatistics()] * len(numeric)
    for task in counts.where(F.col("feature") == _MEASURES).select("key", "count").toLocalIterator():
        for _ in range(task["count"]):
            measures = [
                total.merged(ColumnStatistics.of(own))
                for total, own in zip(measures, json.loads(task["key"]), strict=True)
            ]
    return IdCounts(
        counts.where(is_entry), {row[0]: row[1] for row in found}, {row[0]: row[2] for row in found}, measures
    )


def _count(
    names: list[str], ids: Sequence[IdFeature], numeric: Sequence[Numeric], batches: Iterable[pa.RecordBatch]
) -> Iterator[pa.RecordBatch]:
    measures = [ColumnStatistics()] * len(numeric)
    for batch in large_batches(batches):
        columns = columns_of(batch, names)
        for position, feature in enumerate(ids):
            keys, _ = feature.keys(columns)
            yield _rows(position, pa.nulls(1, pa.string()), pa.nulls(1, pa.int64()), pa.array([keys.null_count]))
            if not feature.hashed:
                distinct, counts = keys.drop_null().value_counts().flatten()
                yield _rows(position, distinct, pa.array(hash_keys(distinct, salt_of(feature.name))), counts)
        own = [measure(numbers(columns[entry.name], entry.name), entry) for entry in numeric]
        measures = [total.merged(more) for total, more in zip(measures, own, strict=True)]
    yield _rows(_MEASURES, pa.array([json.dumps(measures)]), pa.nulls(1, pa.int64()), pa.array([1]))


def _rows(feature: int, keys: pa.Array, hashes: pa.Array, counts: pa.Array) -> pa.RecordBatch:
    features = pa.array(np.full(len(keys), feature, np.int32))
    return pa.record_batch([features, keys, hashes, counts], ["feature", "key", "hash", "count"])
