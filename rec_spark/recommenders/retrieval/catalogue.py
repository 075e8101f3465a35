"""Which items a retriever's catalogue has, and their shares of the trend. Nothing here trains."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.lake.columns import column, try_cast
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.lake.parquet import materialized
from rec_spark.past.events import Events
from rec_spark.past.trend import SHARE, item_shares, time_span
from rec_spark.recommenders.lists.catalogue import write_items
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.items import NEW_ITEMS, ItemShard, Trend
from rec_spark.serving.runtime import Runtime
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, PrepareManifest

_IS_FIRST = "_rec_spark_is_first"


def with_items(
    model: StoredRecommender, items: DataFrame, folder: str, *, trend: Trend | None, runtime: Runtime | None = None
) -> StoredRecommender:
    """Store the model's vectors of these items, which have `SHARE`, and return the model that searches them."""
    worker = model.with_folders(items=None).on_workers(runtime)
    write_items(
        items,
        model.item_columns,
        lambda features: worker().candidate_vectors(features),
        folder,
        trend=trend,
        workers=worker.workers(items.sparkSession),
    )
    return model.with_folders(items=folder)


def trending_items(
    model: StoredRecommender, events: Events, *, half_life: int, weight: float, scratch: str
) -> tuple[DataFrame, Trend]:
    """Return the events' items with their latest features and their shares of the trend, and that trend."""
    _, newest = time_span(events)
    items = item_shares(
        events.weighted_by(model.features.kinds), half_life=half_life, features=model.item_columns[1:], now=newest
    )
    items = materialized(items, storage.join(scratch, "trend"))
    rarest = items.where(F.col(SHARE) > 0).agg(F.min(SHARE)).collect()[0][0] or 1.0
    return items, Trend(half_life=half_life, weight=weight, min_share=rarest / 2, newest=round(newest * 1e6))


def with_trend_as_of(
    model: StoredRecommender,
    events: Events,
    *,
    scratch: str,
    runtime: Runtime | None = None,
    later: Events | None = None,
) -> StoredRecommender:
    """Return a model that has a trend with the catalogue and the trend of these events."""
    assert model.trend is not None
    half_life, weight = model.trend.half_life, model.trend.weight
    items, trend = trending_items(model, events, half_life=half_life, weight=weight, scratch=scratch)
    if later:
        items = with_new_items(model, items, later)
    return with_items(model, items, storage.join(scratch, "items"), trend=trend, runtime=runtime)


def with_new_items(model: StoredRecommender, items: DataFrame, events: Events) -> DataFrame:
    """If the model can place an item by its content, add the events' other items, with a share of 0."""
    item, *features = model.item_columns
    if not model.has_content:
        return items
    if events.time:
        # What a later event says of an item could tell how it went on to fare.
        first = F.min(column(events.time)).over(Window.partitionBy(column(item)))
        flagged = events.frame.withColumn(_IS_FIRST, column(events.time) == first)
        events = replace(events, frame=flagged.where(_IS_FIRST))
    all_items = item_shares(events, features=features).withColumn(SHARE, F.lit(0.0))
    known = items.select(column(item).alias("_rec_spark_known"))
    return items.unionByName(all_items.join(known, column(item) == F.col("_rec_spark_known"), "left_anti"))


def write_items_without_events(model: StoredRecommender, events: Events, side_tables: Sequence[SideTable]) -> None:
    """Beside the model's catalogue, store the items that only a side table has, for `similar`."""
    item, columns = model.item, model.item_columns
    table = next((table for table in side_tables if list(table.key) == [item]), None)
    if table is None:
        return
    with_events = replace(table, frame=events.frame.select(column(item), F.lit(1.0).alias(SHARE)).distinct())
    ids = with_events.joined_to(table.frame.select(column(item)), [SHARE]).where(F.col(SHARE).isNull())
    items = with_side_tables(ids, side_tables, columns).withColumn(item, try_cast(item, model.catalogue.id_type))
    items = items.where(column(item).isNotNull())
    if set(columns) <= set(items.columns) and not items.isEmpty():
        with_items(model, items, storage.join(str(model.bundle.items), NEW_ITEMS), trend=model.trend)


def write_trained_catalogue(
    context: Context, prepared: PrepareManifest, model: StoredRecommender, folder: str, *, trend_weight: float
) -> None:
    """Store the catalogue of a model that has just been trained."""
    config = context.config
    assert prepared.catalogue is not None and isinstance(config, RecommenderConfig)
    settings = prepared.trend if prepared.trend and prepared.trend.is_used else None
    items = context.read(prepared.catalogue)
    # A refit is never measured, so its items can have the values that inference takes.
    takes_newest = prepared.split.trains_on_all and any(join.time for join in config.data.joins)
    if not (settings or config.has_item_content or takes_newest):
        with_items(model, items, folder, trend=None)
        return
    tables = IngestedTables(context, context.result_of(IngestManifest))
    newest_rows = [table.newest() for table in tables.typed_side_tables(config.required_columns(tables.columns()))]
    rows = (replace(tables, side_tables=newest_rows) if takes_newest else tables).every_row()
    events = Events.of(rows, config, model.user, model.item)
    trend = None
    with context.scratch() as scratch:
        if settings:
            # A trend is counted and not trained, so it includes the held-out rows. `evaluate` counts it without them.
            items, trend = trending_items(
                model, events, half_life=settings.half_life, weight=trend_weight, scratch=scratch
            )
        else:
            items = item_shares(events, features=model.item_columns[1:]) if takes_newest else items
            items = with_new_items(model, items, events)
        model = with_items(model, items, folder, trend=trend)
    if config.has_item_content:
        write_items_without_events(model, events, newest_rows)


def stored_vectors(spark: SparkSession, model: StoredRecommender) -> DataFrame:
    """Return each item of the model's catalogue, with its `vector`."""
    folder, catalogue = str(model.bundle.items), model.catalogue

    def read(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            for index in batch["id"].to_pylist():
                shard = ItemShard(storage.local_copy(folder), catalogue.parts[index])
                yield pa.record_batch([shard.ids, as_list_array(shard.vectors)], ["item", "vector"])

    task_per_shard = spark.range(len(catalogue.parts), numPartitions=len(catalogue.parts))
    vectors = task_per_shard.mapInArrow(read, f"item {catalogue.id_type}, vector array<float>")
    return vectors.toDF(catalogue.column, "vector")


def as_list_array(vectors: np.ndarray) -> pa.Array:
    offsets = np.arange(0, vectors.size + 1, vectors.shape[1], dtype=np.int32)
    return pa.ListArray.from_arrays(offsets, vectors.ravel())
