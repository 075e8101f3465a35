"""The encoded table's rows for implicit feedback: the events, the catalogue, and a top-k problem to validate on."""

from collections.abc import Sequence
from dataclasses import replace
from functools import reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.config.recommender import RecommenderConfig
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.encoded_table import CATALOGUE, QUERIES, VALIDATION_ITEMS
from rec_spark.lake.joins import SideTable
from rec_spark.lake.splits import ROW_HASH, SPLIT
from rec_spark.members.replay import WANTED
from rec_spark.past.events import Events
from rec_spark.past.history import HistoryView
from rec_spark.past.trend import SHARE, item_shares
from rec_spark.recommenders.encoding import Target
from rec_spark.recommenders.evaluation.targets import (
    HAS_PAST,
    USER_WEIGHT,
    earlier_events,
    users_with_targets,
    with_first_events_given,
)
from rec_spark.recommenders.preparation import FittedRows
from rec_spark.recommenders.retrieval.trend_settings import time_quantile
from rec_spark.serving.runtime import SEEN
from rec_spark.tasks.next_item import EXCLUDED_KEYS, ITEM_KEYS, TIME_QUANTILE
from rec_spark.workspace.manifests import TrendSettings

# Every rank embeds all the candidates and searches them exactly at each validation, so both counts are bounded.
MAX_QUERIES = 10_000
MAX_CANDIDATES = 20_000
_TIME_QUANTILE, _ITEM_KEYS, _EXCLUDED_KEYS = "_rec_spark_quantile", "_rec_spark_item_keys", "_rec_spark_excluded_keys"


def with_implicit_rows(
    config: RecommenderConfig,
    fitted: FittedRows,
    events: Events,
    catalogue: DataFrame,
    *,
    query_columns: Sequence[str],
    static: Sequence[str],
    trend: TrendSettings | None,
) -> FittedRows:
    """Give the rows their items' `SHARE`, and add those of the other partitions. A query has its weight there."""
    item, history = events.item, HistoryView.of(fitted.features)
    rows = SideTable("the catalogue", catalogue, [item]).joined_to(fitted.rows.frame, [SHARE])
    rows = rows.fillna(1 / fitted.training_count, [SHARE])
    numbers = {}
    candidates = catalogue
    if trend and trend.is_used:
        rows = rows.withColumn(_TIME_QUANTILE, time_quantile(events))
        numbers[TIME_QUANTILE] = Target(_TIME_QUANTILE, missing=1.0)
        features = [name for name in catalogue.columns if name not in (item, SHARE)]
        candidates = item_shares(earlier_events(events, "validation"), half_life=trend.half_life, features=features)
    candidates = candidates.orderBy(F.desc(SHARE), F.xxhash64(column(item))).limit(MAX_CANDIDATES)
    candidates = candidates.withColumn(_ITEM_KEYS, F.array(F.hash(as_text(candidates, item))))

    # A query's weight is that of its targets, which are all of one kind.
    with_given = with_first_events_given(events, "validation", config)
    users = users_with_targets(
        with_given, "validation", query_columns, history=history, static=static, repeats=config.data.repeats
    )
    if set(query_columns) <= {events.user, *(history.columns if history else ())}:
        # The model knows nothing of these users, so they get the same list from every checkpoint.
        users = users.where(HAS_PAST)
    queries = users.orderBy(F.xxhash64(column(events.user))).limit(MAX_QUERIES)
    queries = queries.select(
        *map(column, query_columns),
        F.col(USER_WEIGHT).alias(SHARE),
        F.transform(WANTED, lambda key: F.hash(key)).alias(_ITEM_KEYS),
        F.transform(SEEN, lambda key: F.hash(key)).alias(_EXCLUDED_KEYS),
    )

    partitions = [
        _as_partition(catalogue, CATALOGUE, item),
        _as_partition(candidates, VALIDATION_ITEMS, item),
        _as_partition(queries, QUERIES, events.user),
    ]
    frame = reduce(lambda left, right: left.unionByName(right, allowMissingColumns=True), partitions, rows)
    # Each of these is a list of 32-bit hashes of item ids.
    key_lists = {ITEM_KEYS: _ITEM_KEYS, EXCLUDED_KEYS: _EXCLUDED_KEYS}
    return replace(fitted.with_frame(frame), targets=fitted.targets | numbers, key_lists=key_lists)


def _as_partition(rows: DataFrame, name: str, id_column: str) -> DataFrame:
    return rows.withColumns({SPLIT: F.lit(name), ROW_HASH: F.xxhash64(column(id_column))})
