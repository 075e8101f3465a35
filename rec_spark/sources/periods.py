"""Select the rows of a time range, with filters that let Spark skip the other partitions and files."""

import operator
from dataclasses import dataclass
from datetime import datetime, timedelta, timezone
from functools import cached_property, reduce

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.config.data import Data, seconds
from rec_spark.features.time_forms import TimeForm
from rec_spark.lake.clock import tomorrow
from rec_spark.lake.columns import column
from rec_spark.records import Record
from rec_spark.sources.spark_values import parsed_time
from rec_spark.sources.times import TIME_TYPES

_MICROS_PER_DAY = 86_400 * 10**6
_FEW_FILES = 8
_UNBOUNDED = 4 * 10**15


class Period(Record):
    """A time range in microseconds since 1970. It includes its start and excludes its end."""

    start: int = -_UNBOUNDED
    end: int = _UNBOUNDED


@dataclass(frozen=True)
class Timeline:
    """Filters a frame by its time column, which may have any type and format."""

    frame: DataFrame
    name: str
    """The name of the time column."""
    data: Data
    form: TimeForm

    @property
    def micros(self) -> Column:
        return F.unix_micros(self._parsed)

    def within(self, period: Period) -> DataFrame:
        """Return the period's rows. Those with no readable time are kept too, to be counted as rejected later."""
        if period == Period():
            return self.frame
        start, end = (F.timestamp_micros(F.lit(bound)) for bound in (period.start, period.end))
        data_type = self.frame.schema[self.name].dataType
        raw = column(self.name)
        inside = (self._parsed >= start) & (self._parsed < end)
        if isinstance(data_type, TIME_TYPES):
            return self.frame.where(inside | raw.isNull())
        rows = self.frame.where(inside | self._parsed.isNull())
        form = self.form
        counts_from_1970 = not (form.pattern or form.compact or form.unit in ("d", "spreadsheet"))
        if isinstance(data_type, T.NumericType) and (counts_from_1970 or form.compact == "yyyyMMdd"):
            return rows.where(_pushdown_filter(raw, period) | raw.isNull())
        return rows

    def period(self, newest: int | None = None) -> Period:
        """Return the period that `data.window` and `data.as_of` ask for. The `newest` time may be known already."""
        window = seconds(self.data.window or 0) * 10**6
        if self.data.as_of:
            midnight = F.lit(str(self.data.as_of + timedelta(days=1))).cast("timestamp")
            end = self.frame.sparkSession.range(1).select(F.unix_micros(midnight)).collect()[0][0]
            return Period(start=end - window, end=end) if window else Period(end=end)
        if window and newest is None:
            newest = self._newest(window)
        return Period() if newest is None or not window else Period(start=newest - window + 1)

    def _newest(self, resolution: int) -> int | None:
        """Return the latest time up to tomorrow.

        A binary search first narrows down the files to read. It needs only the table's log.
        """
        cutoff = tomorrow()
        low, high = 0, cutoff
        is_large = len(self.frame.inputFiles()) > _FEW_FILES
        while is_large and high - low > resolution:
            middle = (low + high) // 2
            if self.within(Period(start=middle, end=cutoff)).inputFiles():
                low = middle
            else:
                high = middle
        for period in (Period(start=low, end=cutoff), Period(end=cutoff)):
            if (newest := self.within(period).agg(F.max(self.micros)).collect()[0][0]) is not None:
                return newest
        return None

    @cached_property
    def _parsed(self) -> Column:
        return parsed_time(self.frame, self.name, self.form)


def _pushdown_filter(number: Column, period: Period) -> Column:
    """Return comparisons that a file's min/max statistics can answer, for each way that a number can mean a time."""
    start, end = max(period.start, 0), period.end
    ranges = [(start // micros_per_unit, end // micros_per_unit + 1) for micros_per_unit in (10**6, 1000, 1)]
    as_nanoseconds = (start * 1000, end * 1000)
    # A day's margin allows for any time zone.
    as_dates = (_as_yyyymmdd(start - _MICROS_PER_DAY), _as_yyyymmdd(end + _MICROS_PER_DAY))
    ranges += [as_nanoseconds, as_dates]
    return reduce(operator.or_, (number.between(low, high) for low, high in ranges), number < 0)


def _as_yyyymmdd(micros: int) -> int:
    return int(f"{datetime.fromtimestamp(micros / 10**6, timezone.utc):%Y%m%d}")
