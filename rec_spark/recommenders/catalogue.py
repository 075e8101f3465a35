"""Storing a retriever's items as the vectors that retrieval searches, with or without a trend."""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, Window
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns
from rec_spark.lake.arrow import with_positional_names
from rec_spark.lake.columns import column
from rec_spark.lake.inference import WorkerModel
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.lake.parquet import materialized
from rec_spark.past.events import Events
from rec_spark.past.trend import SHARE, item_shares, time_span
from rec_spark.recommenders.stored_model import has_content, side_columns
from rec_spark.recommenders.top_k import RECOMMENDER, read_catalogue
from rec_spark.serving.items import FILE_NAME, ITEMS_PER_SHARD, NEW_ITEMS, Catalogue, Trend, write_shard
from rec_spark.serving.runtime import Runtime

_IS_FIRST = "_rec_spark_is_first"


def write_items(
    items: DataFrame,
    columns: Sequence[str],
    vectors: Callable[[Columns], np.ndarray],
    folder: str,
    *,
    trend: Trend | None = None,
    max_tasks: int | None = None,
) -> None:
    """Compute the items' vectors and store them in `folder`, in shards that each fit in one task's memory.

    `items` has `SHARE` and the `columns` that `vectors` reads, of which the first is the id.
    """
    item_count = items.count()
    if not item_count:
        raise RecSparkError("There are no items to recommend.")
    names = list(columns)
    item = names[0]
    shard = F.pmod(F.xxhash64(column(item), F.lit("part")), F.lit(math.ceil(item_count / ITEMS_PER_SHARD)))

    def store_shard(rows: pa.Table) -> pa.Table:
        *feature_arrays, shares, shard_numbers = (values.combine_chunks() for values in rows.columns)
        features = dict(zip(names, feature_arrays, strict=True))
        item_vectors = vectors(features)
        if trend:
            item_vectors = trend.item_vectors(item_vectors, shares.to_numpy())
        write_shard(folder, shard_numbers[0].as_py(), features[item], shares.to_numpy(), item_vectors)
        return pa.table({"part": shard_numbers[:1]})

    rows = with_positional_names(items, [*names, F.coalesce(SHARE, F.lit(0.0)), shard])
    shard_column = rows.columns[-1]
    if max_tasks:
        rows = rows.repartition(max_tasks, shard_column)
    written = rows.groupBy(shard_column).applyInArrow(store_shard, "part long").collect()
    catalogue = Catalogue(
        column=item,
        id_type=items.schema[item].dataType.simpleString(),
        parts=tuple(sorted(row["part"] for row in written)),
        size=item_count,
        trend=trend,
    )
    catalogue.write(storage.join(folder, FILE_NAME))


def with_items(bundle: Bundle, items: DataFrame, folder: str, *, trend: Trend | None, runtime: Runtime) -> Bundle:
    """Store the model's vectors of these items, which have `SHARE`, and return the bundle that searches them."""
    model = WorkerModel(RECOMMENDER, bundle.model_copy(update={"items": None}), runtime)
    columns = side_columns(bundle, "candidate")
    write_items(
        items,
        columns,
        lambda features: model().candidate_vectors(features),
        folder,
        trend=trend,
        max_tasks=model.max_tasks(items),
    )
    return bundle.model_copy(update={"items": folder})


def trending_items(
    bundle: Bundle, events: Events, *, half_life: int, weight: float, scratch: str
) -> tuple[DataFrame, Trend]:
    """Return the events' items with their latest features and their shares of the trend, and that trend."""
    _, *features = side_columns(bundle, "candidate")
    items = item_shares(events, half_life=half_life, features=features)
    items = materialized(items, storage.join(scratch, "trend"))
    rarest = items.where(F.col(SHARE) > 0).agg(F.min(SHARE)).collect()[0][0] or 1.0
    _, newest = time_span(events)
    return items, Trend(half_life=half_life, weight=weight, min_share=rarest / 2, newest=round(newest * 1e6))


def with_trend_as_of(
    bundle: Bundle, events: Events, trend: Trend, *, scratch: str, runtime: Runtime, later: Events | None = None
) -> Bundle:
    """Return the bundle with the catalogue and the trend of these events. Nothing is trained."""
    items, trend = trending_items(bundle, events, half_life=trend.half_life, weight=trend.weight, scratch=scratch)
    if later:
        items = with_new_items(bundle, items, later)
    return with_items(bundle, items, storage.join(scratch, "items"), trend=trend, runtime=runtime)


def with_new_items(bundle: Bundle, items: DataFrame, events: Events) -> DataFrame:
    """If the model can place an item by its content, add the events' other items, with a share of 0."""
    item, *features = side_columns(bundle, "candidate")
    if not has_content(bundle):
        return items
    if events.time:
        # What a later event says of an item could tell how it went on to fare.
        first = F.min(column(events.time)).over(Window.partitionBy(column(item)))
        flagged = events.frame.withColumn(_IS_FIRST, column(events.time) == first)
        events = replace(events, frame=flagged.where(_IS_FIRST))
    all_items = item_shares(events, features=features).withColumn(SHARE, F.lit(0.0))
    known = items.select(column(item).alias("_rec_spark_known"))
    return items.unionByName(all_items.join(known, column(item) == F.col("_rec_spark_known"), "left_anti"))


def write_items_without_events(bundle: Bundle, events: Events, side_tables: Sequence[SideTable], folder: str) -> None:
    """Beside the catalogue in `folder`, store the items that only a side table has, for `similar`."""
    catalogue, columns = read_catalogue(folder), side_columns(bundle, "candidate")
    item = catalogue.column
    table = next((table for table in side_tables if list(table.key) == [item]), None)
    if table is None:
        return
    with_events = events.frame.select(column(item), F.lit(1.0).alias(SHARE)).distinct()
    ids = (
        replace(table, frame=with_events)
        .joined_to(table.frame.select(column(item)), [SHARE])
        .where(F.col(SHARE).isNull())
    )
    items = with_side_tables(ids, side_tables, columns).withColumn(item, column(item).try_cast(catalogue.id_type))
    items = items.where(column(item).isNotNull())
    if set(columns) <= set(items.columns) and not items.isEmpty():
        with_items(bundle, items, storage.join(folder, NEW_ITEMS), trend=catalogue.trend, runtime=Runtime())
