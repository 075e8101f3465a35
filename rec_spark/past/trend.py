"""What is popular now: each item's share of the events, with older events counting exponentially less."""

import math
from collections.abc import Sequence

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.lake.clock import time_range
from rec_spark.lake.columns import column
from rec_spark.past.events import Events, latest

SHARE = "_rec_spark_share"
"""An item's share of the events' weight."""

# Each item is given this many imaginary recent events on average, in proportion to its share of all the events. So an
# item with no recent event keeps a share above zero, and a short half-life is not pure noise.
_PRIOR_EVENTS_PER_ITEM = 0.5
# The candidate half-lives, as multiples of the time that the events span. The first is next to no decay.
_HALF_LIVES = (4, *(2.0**-power for power in range(1, 12)))
# This one is used if there are no later events to choose by.
_DEFAULT_HALF_LIFE = 2.0**-4
_WEIGHT = "_rec_spark_item_weight"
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
        items, (share,) = _with_trends(events, [half_life], newest, latest(features, time=events.time))
    return items.select(*map(column, [events.item, *features]), share.alias(SHARE))


def choose_half_life(earlier: Events, later: Events | None) -> int:
    """Return the half-life, in seconds, whose trend over the `earlier` events best predicts the `later` ones' items.

    The measure is the Brier score. Unlike the likelihood it is decided by the popular items, as a top-k list is.
    """
    oldest, newest = time_span(earlier)
    span = newest - oldest
    if later is None:
        return max(round(_DEFAULT_HALF_LIFE * span), 1)
    half_lives = [max(round(multiple * span), 1) for multiple in _HALF_LIVES]
    items, shares = _with_trends(earlier, half_lives, newest, [])
    later_shares = item_shares(later).toDF("_rec_spark_later_item", "_rec_spark_later_share")
    compared = items.join(later_shares, column(earlier.item) == F.col("_rec_spark_later_item"), "left")
    later_share = F.coalesce(F.col("_rec_spark_later_share"), F.lit(0.0))
    losses = compared.agg(*(F.sum(share * share - 2 * share * later_share) for share in shares)).collect()[0]
    return min(zip(losses, half_lives, strict=True), key=lambda candidate: candidate[0] or 0.0)[1]


def _per_item(events: Events, aggregates: Sequence[Column]) -> DataFrame:
    with_item = events.frame.where(column(events.item).isNotNull())
    return with_item.groupBy(column(events.item)).agg(
        F.sum(events.weight).alias(_WEIGHT), F.count("*").alias(_COUNT), *aggregates
    )


def _with_trends(
    events: Events, half_lives: Sequence[float], now: float, aggregates: Sequence[Column]
) -> tuple[DataFrame, list[Column]]:
    """Return one row per item, and for each half-life an expression for the item's share of the trend."""
    # An event after `now` has a wrong clock, so it counts as one that is long past.
    age = F.when(events.seconds <= now, now - events.seconds).otherwise(math.inf)
    names = [f"_rec_spark_decayed{index}" for index in range(len(half_lives))]
    decayed = [
        F.sum(events.weight * F.pow(0.5, age / half_life)).alias(name)
        for name, half_life in zip(names, half_lives, strict=True)
    ]
    items = _per_item(events, [*decayed, *aggregates])
    totals = items.agg(F.count("*"), *map(F.sum, [_COUNT, _WEIGHT, *names])).collect()[0]
    item_count, event_count, total_weight, *decayed_totals = totals
    if not total_weight:
        return items, [F.lit(0.0)] * len(names)
    # An imaginary event has the mean weight, so that only the ratios of the weights matter.
    prior = _PRIOR_EVENTS_PER_ITEM * item_count / event_count
    shares = [
        (F.col(name) + prior * F.col(_WEIGHT)) / (decayed_total + prior * total_weight)
        for name, decayed_total in zip(names, decayed_totals, strict=True)
    ]
    return items, shares
