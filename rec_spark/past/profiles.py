"""Each user as of now: their latest features, the items that they have seen, and their history."""

from collections.abc import Sequence

from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.lake.columns import as_text, column
from rec_spark.past.events import Events, latest
from rec_spark.past.history import HistoryView
from rec_spark.serving.runtime import SEEN

_IS_PAST = "_rec_spark_is_past"
_RECENCY_RANK = "_rec_spark_age"


def user_profiles(
    events: Events,
    features: Sequence[str],
    *,
    history: HistoryView | None,
    is_held_out: Column | None = None,
    static: Sequence[str] = (),
    extra_aggregates: Sequence[Column] = (),
) -> DataFrame:
    """Return one row per user, with the id, the latest value of each of `features`, `SEEN` and any history.

    The features and the history come only from rows before the user's first held-out row. The `static` columns are
    exempt from this, because they depend on the user alone.
    """
    time = events.time
    features = [name for name in features if name != events.user and not (history and name in history.columns)]
    rows = events.frame.where(column(events.user).isNotNull())
    by_user = Window.partitionBy(column(events.user))
    is_known = F.lit(True) if is_held_out is None else ~is_held_out
    is_past = is_known
    if is_held_out is not None and time:
        order = F.struct(column(time), history.step(rows)) if history else column(time)
        first_held_out = F.min(F.when(is_held_out, order)).over(by_user)
        is_past = is_known & F.coalesce(order < first_held_out, F.lit(True))
    rows = rows.withColumn(_IS_PAST, is_past)
    aggregates = [
        *latest([name for name in features if name in static], time=time),
        *latest([name for name in features if name not in static], time=time, among=F.col(_IS_PAST)),
        F.collect_set(F.when(is_known & events.is_target, events.item_text)).alias(SEEN),
        *extra_aggregates,
    ]
    if history:
        # The events are ranked first so that the collected list stays short, however many events a user has.
        is_event = F.col(_IS_PAST) & history.is_event
        newest_first = by_user.orderBy(is_event.desc(), column(str(time)).desc(), history.tie_breaker(rows).desc())
        rows = rows.withColumn(_RECENCY_RANK, F.when(is_event, F.row_number().over(newest_first)))
        values = [as_text(rows, history.item), *history.values_beside_item(rows, str(time))]
        event = F.struct(_RECENCY_RANK, *(value.alias(f"value{index}") for index, value in enumerate(values)))
        recent = F.sort_array(F.collect_list(F.when(F.col(_RECENCY_RANK) <= history.length, event)), asc=False)
        aggregates += [recent.getField(f"value{index}").alias(name) for index, name in enumerate(history.columns)]
    return rows.groupBy(column(events.user)).agg(*aggregates)


def favourite_items(events: Events, *, count: int, most_recent: bool = False) -> DataFrame:
    """Return `user` and `items`, as text: the items that each user has had most often, or else most recently."""
    pairs = events.frame.groupBy(events.user_text.alias("user"), events.item_text.alias("item")).agg(
        F.sum(events.weight).alias("weight"), F.max(events.seconds if events.time else F.lit(0)).alias("last")
    )
    keys = [F.desc("last")] if most_recent else [F.desc("weight"), F.desc("last")]
    best_first = Window.partitionBy("user").orderBy(*keys, F.xxhash64("item"))
    ranked = pairs.dropna(subset=["user", "item"]).withColumn("rank", F.row_number().over(best_first))
    items = F.sort_array(F.collect_list(F.struct("rank", "item"))).getField("item")
    return ranked.where(F.col("rank") <= count).groupBy("user").agg(items.alias("items"))
