"""Fitting the features on the training split: vocabularies, numeric scaling and bucket boundaries."""

import math
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
from pyspark.sql import Column, DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.features import Categorical, Features, Numeric
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import FILE_NAME, FittedFeatures, IdFeature
from rec_spark.features.hashing import HASH_BITS
from rec_spark.features.moments import Moments, bounds, fit_numeric
from rec_spark.features.vocabulary import FIRST_INDEX, SCHEMA, shard_file_name, write_shard
from rec_spark.lake.columns import column
from rec_spark.recommenders.counting import IdCounts, count_ids

# The vocabulary is written in shards, and a task holds a whole shard in memory while it writes it.
KEYS_PER_SHARD = 1_000_000
# Indices are 32-bit integers.
_MAX_TABLE_ROWS = 2**31 - 1


def fit_features(
    rows: DataFrame,
    features: Features,
    *,
    label: str,
    min_count: int,
    folder: str,
    scratch: str,
    parent_folder: str | None = None,
) -> tuple[FittedFeatures, Moments]:
    """Fit the features on `rows` and store them in `folder`. Return them, and the moments of the label.

    For a warm start, the features in `parent_folder` keep their indices, scaling and buckets, and only gain new ids.
    """
    parent = None
    known_entries = None
    if parent_folder:
        parent = FittedFeatures.read(storage.join(parent_folder, FILE_NAME))
        if parent.parts:
            known_entries = _read_vocabulary(rows.sparkSession, parent_folder, parent.parts)

    entries = features.id_entries
    counts = count_ids(
        rows,
        [IdFeature.declared_by(entry) for entry in entries],
        # The label is measured in the same pass, as one more numeric column.
        [*features.numeric, Numeric(column=label, log=False)],
        min_counts=[entry.min_count or min_count for entry in entries],
        scratch=scratch,
        known=known_entries,
    )
    *numeric_statistics, label_statistics = counts.statistics
    row_count = int(label_statistics.plain.rows)
    if not row_count:
        raise RecSparkError("No rows are left to train on. Check `split`, data.where and data.sample.")

    first_free_indices = [parent.ids[index].rows if parent else FIRST_INDEX for index in range(len(entries))]
    ids = _sized_id_features(entries, counts, first_free_indices, row_count=row_count)
    numeric = [
        fit_numeric(entry, statistics, rows=row_count)
        for entry, statistics in zip(features.numeric, numeric_statistics, strict=True)
    ]

    vocabulary_size = sum(feature.rows - FIRST_INDEX for feature in ids if not feature.hashed)
    part_bits = math.ceil(math.log2(max(vocabulary_size / KEYS_PER_SHARD, 1)))
    vocabulary = _assign_indices(counts.entries, first_free_indices, [feature.rows for feature in ids])
    if known_entries is not None:
        vocabulary = vocabulary.unionByName(known_entries)
    shard_numbers = _write_vocabulary(vocabulary, part_bits, folder) if vocabulary_size else []

    null_shares = {feature.name: feature.null_share for feature in numeric}
    if parent:
        numeric = [feature.model_copy(update={"null_share": null_shares[feature.name]}) for feature in parent.numeric]
        for feature in parent.ids:
            if feature.kind == "buckets":
                ids.append(feature.model_copy(update={"null_share": null_shares[feature.name]}))
    else:
        ids += _bucket_features(rows, [entry for entry in features.numeric if entry.buckets], null_shares)
    if features.history:
        item_feature = next(feature for feature in ids if feature.name == features.history.column)
        ids.append(item_feature.as_history())
    fitted = FittedFeatures(ids=tuple(ids), numeric=tuple(numeric), part_bits=part_bits, parts=tuple(shard_numbers))
    fitted.write(storage.join(folder, FILE_NAME))
    return fitted, label_statistics.plain


def _sized_id_features(
    entries: Sequence[Categorical], counts: IdCounts, first_free_indices: Sequence[int], *, row_count: int
) -> list[IdFeature]:
    """Return each entry's feature, with the size of its embedding table and its share of nulls."""
    features = []
    for index, (entry, first_free) in enumerate(zip(entries, first_free_indices, strict=True)):
        declared = IdFeature.declared_by(entry)
        table_rows = first_free + counts.sizes[index]
        if declared.hashed:
            table_rows = declared.rows
        elif entry.max_size:
            # A warm start keeps all the parent's ids, even if `max_size` has since been lowered.
            table_rows = max(min(table_rows, declared.rows), first_free)
        if table_rows > _MAX_TABLE_ROWS:
            raise RecSparkError(
                f"{declared.name} has {table_rows:,} ids, and the limit is {_MAX_TABLE_ROWS:,}. Set its max_size."
            )
        null_share = counts.nulls[index] / row_count
        features.append(declared.model_copy(update={"rows": table_rows, "null_share": null_share}))
    return features


def with_rank_by_count(entries: DataFrame) -> DataFrame:
    """Add `rank`, which starts at 0 within each feature and orders the ids by descending count, then by hash.

    A single window over a feature would send all its ids to one task. Instead, the ids are ranked within blocks that
    share a count and the first bits of their hash, and only the sizes of the blocks are summed in one task.
    """
    block = ["feature", "count", "block"]
    blocked = entries.withColumn("block", F.shiftright("hash", HASH_BITS - 8))
    blocks_so_far = (
        Window.partitionBy("feature").orderBy(F.desc("count"), "block").rowsBetween(Window.unboundedPreceding, 0)
    )
    sizes = blocked.groupBy(*block).agg(F.count("*").alias("size"))
    starts = sizes.select(*block, (F.sum("size").over(blocks_so_far) - F.col("size")).alias("start"))
    rank_in_block = F.row_number().over(Window.partitionBy(*block).orderBy("hash", "key")) - 1
    rank = F.col("start") + rank_in_block
    return blocked.join(starts, block, "inner").select(*entries.columns, rank.alias("rank"))


def _assign_indices(entries: DataFrame, first_free_indices: list[int], table_sizes: list[int]) -> DataFrame:
    """Give each entry a row of its feature's embedding table, most frequent first, and drop those that do not fit."""

    def by_feature(values: list[int]) -> Column:
        # The extra element gives the array a type when there are no id features.
        return F.get(F.array(*map(F.lit, [*values, 0])), "feature")

    indexed = with_rank_by_count(entries).withColumn("index", F.col("rank") + by_feature(first_free_indices))
    return indexed.where(F.col("index") < by_feature(table_sizes)).select(*SCHEMA.names)


def _read_vocabulary(spark: SparkSession, folder: str, shard_numbers: tuple[int, ...]) -> DataFrame:
    def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        spark_schema = SCHEMA.set(SCHEMA.get_field_index("key"), pa.field("key", pa.string()))
        for batch in batches:
            for index in batch["id"].to_pylist():
                with storage.open_file(storage.join(folder, shard_file_name(shard_numbers[index]))) as file:
                    yield from pa.ipc.open_file(file).read_all().cast(spark_schema).to_batches(100_000)

    task_per_shard = spark.range(len(shard_numbers), numPartitions=len(shard_numbers))
    return task_per_shard.mapInArrow(read, "hash long, feature int, key string, index int")


def _write_vocabulary(entries: DataFrame, part_bits: int, folder: str) -> list[int]:
    """Shard the entries by the first `part_bits` bits of their hash. Return the numbers of the shards written."""
    sharded = entries.withColumn("part", F.shiftright("hash", HASH_BITS - part_bits))

    def store_shard(shard: pa.Table) -> pa.Table:
        write_shard(folder, shard["part"][0].as_py(), shard)
        return shard.select(["part"]).slice(0, 1)

    return sorted(row["part"] for row in sharded.groupBy("part").applyInArrow(store_shard, "part long").collect())


def _bucket_features(rows: DataFrame, entries: Sequence[Numeric], null_shares: dict[str, float]) -> list[IdFeature]:
    quantiles = _quantile_boundaries(rows, entries)
    features = []
    for entry in entries:
        values = quantiles[entry.name] if isinstance(entry.buckets, int) else entry.buckets
        # A column with no finite value has null for its quantiles.
        boundaries = sorted(set(values or ()))
        features.append(
            IdFeature(
                name=entry.name,
                kind="buckets",
                columns=(entry.name,),
                rows=FIRST_INDEX + len(boundaries) + 1,
                dim=entry.dim,
                boundaries=tuple(boundaries),
                null_share=null_shares[entry.name],
            )
        )
    return features


def _quantile_boundaries(rows: DataFrame, entries: Sequence[Numeric]) -> dict[str, list[float] | None]:
    """Compute, in one pass, the quantiles of the clipped values of each entry that asks for a number of buckets."""
    aggregates = {}
    for entry in entries:
        if isinstance(entry.buckets, int):
            low, high = bounds(entry)
            value = column(entry.name)
            clipped = F.when(~F.isnan(value) & value.isNotNull(), F.least(F.greatest(value, F.lit(low)), F.lit(high)))
            probabilities = [step / entry.buckets for step in range(1, entry.buckets)]
            aggregates[entry.name] = F.percentile_approx(F.when(F.abs(clipped) < math.inf, clipped), probabilities)
    if not aggregates:
        return {}
    return dict(zip(aggregates, rows.agg(*aggregates.values()).collect()[0], strict=True))
