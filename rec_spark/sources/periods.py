"""The stretch of time whose rows a run uses, in a form that lets Spark pass over the other partitions and files."""

import operator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.config.data import Data, seconds
from rec_spark.lake.clock import tomorrow
from rec_spark.lake.columns import column
from rec_spark.records import Record
from rec_spark.sources.times import parse_time

_DAY = 86_400 * 10**6
_FEW_FILES = 8
_NEVER = 4 * 10**15


class Period(Record):
    """In microseconds since 1970. The start is within it, and the end is not."""

    start: int = -_NEVER
    end: int = _NEVER


@dataclass(frozen=True)
class Timeline:
    """A frame's rows by their time, which may be of any type and spelling."""

    frame: DataFrame
    name: str
    data: Data

    @property
    def micros(self) -> Column:
        return F.unix_micros(self._parsed)

    def within(self, period: Period) -> DataFrame:
        """The period's rows, and those with no readable time, which are to be rejected in the open."""
        if period == Period():
            return self.frame
        start, end = (F.timestamp_micros(F.lit(bound)) for bound in (period.start, period.end))
        kind, raw = self.frame.schema[self.name].dataType, column(self.name)
        inside = (self._parsed >= start) & (self._parsed < end)
        if isinstance(kind, T.TimestampType | T.TimestampNTZType | T.DateType):
            return self.frame.where(inside | raw.isNull())
        rows = self.frame.where(inside | self._parsed.isNull())
        is_epoch = isinstance(kind, T.NumericType) and not self.data.time_format
        return rows.where(_plain_bounds(raw, period) | raw.isNull()) if is_epoch else rows

    def period(self) -> Period:
        """What `data.window` and `data.as_of` ask for."""
        window = seconds(self.data.window or 0) * 10**6
        if self.data.as_of:
            midnight = F.lit(str(self.data.as_of + timedelta(days=1))).cast("timestamp")
            end = self.frame.sparkSession.range(1).select(F.unix_micros(midnight)).collect()[0][0]
            return Period(start=end - window, end=end) if window else Period(end=end)
        newest = self._newest(window) if window else None
        return Period() if newest is None else Period(start=newest - window + 1)

    def _newest(self, resolution: int) -> int | None:
        """The latest time up to tomorrow. The search for where to look reads only the table's log."""
        low, high = 0, (now := tomorrow())
        is_large = len(self.frame.inputFiles()) > _FEW_FILES
        while is_large and high - low > resolution:
            middle = (low + high) // 2
            low, high = (middle, high) if self.within(Period(start=middle, end=now)).inputFiles() else (low, middle)
        for period in (Period(start=low, end=now), Period(end=now)):
            if (newest := self.within(period).agg(F.max(self.micros)).collect()[0][0]) is not None:
                return newest
        return None

    @property
    def _parsed(self) -> Column:
        return parse_time(column(self.name), self.frame.schema[self.name].dataType, self.data.time_format)[0]


def _plain_bounds(number: Column, period: Period) -> Column:
    """Comparisons that a file's least and greatest value can answer, for each way that a number can mean a time."""
    start, end = max(period.start, 0), period.end
    days = [int(f"{datetime.fromtimestamp(bound / 10**6, UTC):%Y%m%d}") for bound in (start - _DAY, end + _DAY)]
    ranges = [(start // unit, end // unit + 1) for unit in (10**6, 1000, 1)] + [(start * 1000, end * 1000), days]
    return reduce(operator.or_, (number.between(low, high) for low, high in ranges), number < 0)
