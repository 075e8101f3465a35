"""What is popular now: each item's share of the events, with older events counting exponentially less."""

import math
from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.lake.clock import time_range
from rec_spark.lake.columns import column
from rec_spark.past.events import Events, latest
from rec_spark.state.state import PRIOR_EVENTS_PER_ITEM

SHARE = "_rec_spark_share"
"""An item's share of the events' weight."""

_WEIGHT = "_rec_spark_item_weight"
_DECAYED = "_rec_spark_decayed"
_COUNT = "_rec_spark_item_count"


def time_span(events: Events) -> tuple[float, float]:
    """Return the times of the oldest and the newest event, in seconds, without the strays of a wrong clock."""
    oldest, newest = time_range(events.frame, str(events.time))
    return oldest / 1e6, newest / 1e6


def item_shares(
    events: Events, *, half_life: float | None = None, features: Sequence[str] = (), now: float | None = None
) -> DataFrame:
    """Return one row per item, with its id, the latest values of `features`, and `SHARE`.

    With a `half_life` in seconds the shares are the trend as of `now`, by default the newest event's time.
    Without one they are popularity.
    """
    if half_life is None:
        items = _per_item(events, latest(features, time=events.time))
        total = items.agg(F.sum(_WEIGHT)).collect()[0][0] or 1.0
        share = F.col(_WEIGHT) / total
    else:
        newest = time_span(events)[1] if now is None else now
        items, share = _with_trend(events, half_life, newest, latest(features, time=events.time))
    return items.select(*map(column, [events.item, *features]), share.alias(SHARE))


def _per_item(events: Events, aggregates: Sequence[Column]) -> DataFrame:
    with_item = events.frame.where(column(events.item).isNotNull())
    return with_item.groupBy(column(events.item)).agg(
        F.sum(events.weight).alias(_WEIGHT), F.count("*").alias(_COUNT), *aggregates
    )


def _with_trend(events: Events, half_life: float, now: float, aggregates: Sequence[Column]) -> tuple[DataFrame, Column]:
    """Return one row per item, and an expression for the item's share of the trend, as `trend_shares` has it."""
    # An event after `now` has a wrong clock, so it counts as one that is long past.
    age = F.when(events.seconds <= now, now - events.seconds).otherwise(math.inf)
    items = _per_item(events, [F.sum(events.weight * F.pow(0.5, age / half_life)).alias(_DECAYED), *aggregates])
    totals = items.agg(F.count("*"), *map(F.sum, [_COUNT, _WEIGHT, _DECAYED])).collect()[0]
    item_count, event_count, total_weight, decayed_total = totals
    if not total_weight:
        return items, F.lit(0.0)
    # An imaginary event has the mean weight, so that only the ratios of the weights matter.
    prior = PRIOR_EVENTS_PER_ITEM * item_count / event_count
    return items, (F.col(_DECAYED) + prior * F.col(_WEIGHT)) / (decayed_total + prior * total_weight)
