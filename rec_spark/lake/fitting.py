"""From the training split to a folder of fitted features."""

import math
from collections.abc import Sequence

import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.features import Features, Numeric
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import FILE_NAME, FittedFeatures, IdFeature
from rec_spark.features.hashing import HASH_BITS
from rec_spark.features.moments import Moments, bounds, fit_numeric
from rec_spark.features.vocabulary import FIRST_INDEX, write_part
from rec_spark.lake.columns import column
from rec_spark.lake.counting import take_census

# One task holds one part of the vocabulary while it writes it.
KEYS_PER_PART = 1_000_000
_MOST_IDS = 2**31 - 1 - FIRST_INDEX


def fit_features(
    rows: DataFrame, features: Features, *, label: str, min_count: int, folder: str, scratch: str
) -> tuple[FittedFeatures, Moments]:
    """Fit the features on `rows` and store them in `folder`. The same pass measures the label."""
    entries = features.categorical + features.crosses + features.multi_hot
    declared = [IdFeature.declared_by(entry) for entry in entries]
    numeric = [*features.numeric, Numeric(column=label, log=False)]
    least = [entry.min_count or min_count for entry in entries]
    census = take_census(rows, declared, numeric, min_counts=least, scratch=scratch)
    *measures, label_measures = census.measures
    count = int(label_measures.plain.rows)
    if not count:
        raise RecSparkError("No rows are left to train on. Check `split`, data.where and data.sample.")

    sizes = [min(census.sizes[place], entry.max_size or math.inf) for place, entry in enumerate(entries)]
    ids = []
    for place, (feature, size) in enumerate(zip(declared, sizes, strict=True)):
        if size > _MOST_IDS:
            raise RecSparkError(f"{feature.name} has {size:,} ids, and the limit is {_MOST_IDS:,}. Set its max_size.")
        table_rows = feature.rows if feature.hashed else FIRST_INDEX + size
        ids.append(feature.model_copy(update={"rows": table_rows, "null_share": census.nulls[place] / count}))
    fitted_numeric = [
        fit_numeric(entry, own, rows=count) for entry, own in zip(features.numeric, measures, strict=True)
    ]
    null_shares = {feature.name: feature.null_share for feature in fitted_numeric}
    ids += _bucket_features(rows, [entry for entry in features.numeric if entry.buckets], null_shares)

    part_bits = math.ceil(math.log2(max(sum(sizes) / KEYS_PER_PART, 1)))
    parts = _write_vocabulary(census.entries, [int(size) for size in sizes], part_bits, folder) if any(sizes) else []
    fitted = FittedFeatures(ids=tuple(ids), numeric=tuple(fitted_numeric), part_bits=part_bits, parts=tuple(parts))
    fitted.write(storage.join(folder, FILE_NAME))
    return fitted, label_measures.plain


def with_rank_by_count(entries: DataFrame) -> DataFrame:
    """Add `rank`, from 0 within each feature, by falling count and then by hash.

    One window over a feature would send all its ids to one task. So ids are ranked within blocks that share a count
    and the first bits of their hash, and only the blocks' sizes are added up in one place.
    """
    block = ["feature", "count", "block"]
    blocked = entries.withColumn("block", F.shiftright("hash", HASH_BITS - 8))
    earlier = Window.partitionBy("feature").orderBy(F.desc("count"), "block").rowsBetween(Window.unboundedPreceding, 0)
    sizes = blocked.groupBy(*block).agg(F.count("*").alias("size"))
    starts = sizes.select(*block, (F.sum("size").over(earlier) - F.col("size")).alias("start"))
    within = F.row_number().over(Window.partitionBy(*block).orderBy("hash", "key")) - 1
    return blocked.join(starts, block, "inner").select(*entries.columns, (F.col("start") + within).alias("rank"))


def _write_vocabulary(entries: DataFrame, sizes: list[int], part_bits: int, folder: str) -> list[int]:
    kept = with_rank_by_count(entries).where(F.col("rank") < F.get(F.array(*map(F.lit, sizes)), "feature"))
    part = F.shiftright("hash", HASH_BITS - part_bits).alias("part")
    indexed = kept.select(part, "hash", "feature", "key", (F.col("rank") + FIRST_INDEX).alias("index"))

    def write(entries: pa.Table) -> pa.Table:
        write_part(folder, entries["part"][0].as_py(), entries)
        return entries.select(["part"]).slice(0, 1)

    return sorted(row["part"] for row in indexed.groupBy("part").applyInArrow(write, "part long").collect())


def _bucket_features(rows: DataFrame, entries: Sequence[Numeric], null_shares: dict[str, float]) -> list[IdFeature]:
    quantiles = []
    for entry in entries:
        if isinstance(entry.buckets, int):
            low, high = bounds(entry)
            value = F.when(
                ~F.isnan(column(entry.name)) & column(entry.name).isNotNull(),
                F.least(F.greatest(column(entry.name), F.lit(low)), F.lit(high)),
            )
            shares = [step / entry.buckets for step in range(1, entry.buckets)]
            quantiles.append(F.percentile_approx(F.when(F.abs(value) < math.inf, value), shares))
    found = iter(rows.agg(*quantiles).collect()[0] if quantiles else ())
    features = []
    for entry in entries:
        boundaries = sorted(set((next(found) if isinstance(entry.buckets, int) else entry.buckets) or ()))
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
