"""Which times count as mistakes, and the range of the others."""

import time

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
    micros = F.unix_micros(column(time))
    quantiles = [F.percentile_approx(each, [0.01, 0.99]) for each in (F.when(micros < tomorrow(), micros), micros)]
    low, high = events.agg(F.coalesce(*quantiles)).collect()[0][0] or (0, 0)
    margin = max(_STRAY_SPANS * (high - low), _STRAY_DAYS * _MICROS_PER_DAY)
    is_plausible = micros.between(low - margin, min(high + margin, max(high, tomorrow())))
    oldest, newest = events.where(is_plausible).agg(F.min(micros), F.max(micros)).collect()[0]
    return oldest or 0, newest or 0
