"""From the training split to a folder of fitted features."""

import math
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.features import Features, Numeric
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import FILE_NAME, FittedFeatures, IdFeature
from rec_spark.features.hashing import HASH_BITS
from rec_spark.features.moments import Moments, bounds, fit_numeric
from rec_spark.features.vocabulary import FIRST_INDEX, SCHEMA, part_name, write_part
from rec_spark.lake.columns import column
from rec_spark.recommenders.counting import count_ids

# One task holds one part of the vocabulary while it writes it.
KEYS_PER_PART = 1_000_000
_MOST_ROWS = 2**31 - 1


def fit_features(
    rows: DataFrame,
    features: Features,
    *,
    label: str,
    min_count: int,
    folder: str,
    scratch: str,
    earlier: str | None = None,
) -> tuple[FittedFeatures, Moments]:
    """Fit the features on `rows` and store them in `folder`. The same pass measures the label.

    The features in the folder `earlier` keep their indices, their scaling and their buckets, and only gain ids.
    """
    entries = features.categorical + features.crosses + features.multi_hot
    declared = [IdFeature.declared_by(entry) for entry in entries]
    numeric = [*features.numeric, Numeric(column=label, log=False)]
    least = [entry.min_count or min_count for entry in entries]
    before = FittedFeatures.read(storage.join(earlier, FILE_NAME)) if earlier else None
    known = _stored_entries(rows.sparkSession, str(earlier), before.parts) if before and before.parts else None
    census = count_ids(rows, declared, numeric, min_counts=least, scratch=scratch, known=known)
    *measures, label_measures = census.measures
    count = int(label_measures.plain.rows)
    if not count:
        raise RecSparkError("No rows are left to train on. Check `split`, data.where and data.sample.")

    starts = [before.ids[place].rows if before else FIRST_INDEX for place in range(len(entries))]
    ids = []
    for place, (feature, entry, start) in enumerate(zip(declared, entries, starts, strict=True)):
        size = start + census.sizes[place]
        size = feature.rows if feature.hashed else max(min(size, feature.rows), start) if entry.max_size else size
        if size > _MOST_ROWS:
            raise RecSparkError(f"{feature.name} has {size:,} ids, and the limit is {_MOST_ROWS:,}. Set its max_size.")
        ids.append(feature.model_copy(update={"rows": size, "null_share": census.nulls[place] / count}))
    scaled = [fit_numeric(entry, own, rows=count) for entry, own in zip(features.numeric, measures, strict=True)]
    null_shares = {feature.name: feature.null_share for feature in scaled}
    entry_count = sum(feature.rows - FIRST_INDEX for feature in ids if not feature.hashed)
    part_bits = math.ceil(math.log2(max(entry_count / KEYS_PER_PART, 1)))
    new = _indexed(census.entries, starts, [feature.rows for feature in ids])
    parts = (
        _write_vocabulary(new if known is None else new.unionByName(known), part_bits, folder) if entry_count else []
    )

    if before:
        scaled = [own.model_copy(update={"null_share": null_shares[own.name]}) for own in before.numeric]
        ids += [
            own.model_copy(update={"null_share": null_shares[own.name]}) for own in before.ids if own.kind == "buckets"
        ]
    else:
        ids += _bucket_features(rows, [entry for entry in features.numeric if entry.buckets], null_shares)
    if features.history:
        ids.append(next(feature for feature in ids if feature.name == features.history.column).as_history())
    fitted = FittedFeatures(ids=tuple(ids), numeric=tuple(scaled), part_bits=part_bits, parts=tuple(parts))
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


def _indexed(entries: DataFrame, starts: list[int], stops: list[int]) -> DataFrame:
    """The entries that fit between each feature's first free index and the end of its table."""
    start, stop = (F.get(F.array(*map(F.lit, [*bounds, 0])), "feature") for bounds in (starts, stops))
    indexed = with_rank_by_count(entries).withColumn("index", F.col("rank") + start)
    return indexed.where(F.col("index") < stop).select(*SCHEMA.names)


def _stored_entries(spark: SparkSession, folder: str, parts: tuple[int, ...]) -> DataFrame:
    def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        plain = SCHEMA.set(2, pa.field("key", pa.string()))
        for place in (place for batch in batches for place in batch["id"].to_pylist()):
            with storage.open_file(storage.join(folder, part_name(parts[place]))) as file:
                yield from pa.ipc.open_file(file).read_all().cast(plain).to_batches(100_000)

    return spark.range(len(parts), numPartitions=len(parts)).mapInArrow(
        read, "hash long, feature int, key string, index int"
    )


def _write_vocabulary(entries: DataFrame, part_bits: int, folder: str) -> list[int]:
    indexed = entries.withColumn("part", F.shiftright("hash", HASH_BITS - part_bits))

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
