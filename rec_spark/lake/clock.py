"""Which times count as mistakes, and the range of the others."""

import time

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.lake.columns import column

_MICROS_PER_DAY = 86_400 * 10**6
# A time is a stray if it lies this far from the middle 98% of the times: so many of their spans, and so many days.
_STRAY_SPANS = 3
_STRAY_DAYS = 90


def tomorrow() -> int:
    """Return the time a day from now, in microseconds since 1970. No time zone explains a row that is dated later."""
    return int(time.time() * 10**6) + _MICROS_PER_DAY


def newest_time(micros: Column) -> Column:
    """Return the aggregate of the newest time. One in the far future is not the newest, unless there is no other."""
    return F.coalesce(F.max(F.when(micros < tomorrow(), micros)), F.max(micros))


def newest_micros(events: DataFrame, time: str) -> int:
    """Return the time of the newest event, or 0 if there is none."""
    return events.agg(newest_time(F.unix_micros(column(time)))).collect()[0][0] or 0


def time_range(events: DataFrame, time: str) -> tuple[int, int]:
    """Return the times of the oldest and the newest event in microseconds, without the strays of a wrong clock."""
    micros, latest_possible = F.unix_micros(column(time)), tomorrow()
    by_day = events.where(micros.isNotNull()).groupBy(F.floor((micros - latest_possible) / _MICROS_PER_DAY))
    days = by_day.agg(F.min(micros), F.max(micros), F.count("*")).toDF("day", "first", "last", "events").collect()
    if not days:
        return 0, 0
    _, firsts, lasts, counts = np.array(sorted(days)).T
    so_far = np.cumsum(counts * (lasts < latest_possible) if lasts[0] < latest_possible else counts)
    low_day, high_day = np.searchsorted(so_far, [0.01 * so_far[-1], 0.99 * so_far[-1]])
    low, high = firsts[low_day], lasts[high_day]
    margin = max(_STRAY_SPANS * int(high - low), _STRAY_DAYS * _MICROS_PER_DAY)
    is_plausible = (firsts >= int(low) - margin) & (lasts <= min(int(high) + margin, max(high, latest_possible)))
    return int(firsts[is_plausible][0]), int(lasts[is_plausible][-1])
