"""The times of a series' steps: reading them, finding a gap, and continuing them across a change of the clocks."""

import re
from dataclasses import dataclass
from functools import cache

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.config.series import Series
from rec_spark.errors import RecSparkError
from rec_spark.features import time_patterns
from rec_spark.features.fitted import numbers
from rec_spark.features.lists import is_text
from rec_spark.features.time_forms import TimeForm
from rec_spark.features.time_parsing import MICROS_PER_DAY, as_mask, match_times, parse_times, time_text, utc_offsets

MONTHS_PER_UNIT = {"M": 1, "Q": 3, "Y": 12}
_SECONDS_PER_UNIT = {"s": 1, "min": 60, "h": 3600, "D": 86_400, "B": 86_400, "W": 7 * 86_400}
_SECONDS_PER_SHORT_MONTH = 28 * 86_400
HOUR = np.timedelta64(1, "h")


@dataclass(frozen=True)
class Calendar:
    """Times are integers, or else instants as NumPy times in UTC."""

    series: Series
    zone: str = "UTC"
    """The zone whose clocks the steps may follow."""

    def local(self, times: np.ndarray) -> np.ndarray:
        if self.zone == "UTC":
            return times
        return pd.DatetimeIndex(times).tz_localize("UTC").tz_convert(self.zone).tz_localize(None).to_numpy()

    def instants(self, local_times: np.ndarray) -> np.ndarray:
        """Read local times as Spark does: a repeated hour as its first, and a skipped one as the next."""
        if self.zone == "UTC":
            return local_times
        micros = local_times.astype("datetime64[us]").view(np.int64)
        return (micros - utc_offsets(micros, self.zone)).view("datetime64[us]")

    def shown(self, time: np.generic) -> str:
        if not self.series.has_dates:
            return str(time)
        return str(pd.Timestamp(self.local(np.array([time]))[0])).removesuffix(" 00:00:00")

    def continued(self, times: np.ndarray, count: int) -> np.ndarray:
        """Return sorted `times` and the steps after them, `count` in all, or raise an error at a gap."""
        local = self.local(times)
        expected = steps_from(self.series, local[:2], max(count, 2))
        drift = local - expected[: len(times)]
        step = expected[1] - expected[0]
        if not self.series.has_dates:
            is_regular, later = drift == 0, expected[len(times) :]
        elif step > HOUR:
            # Steps of local days move by an hour in any other zone, and steps of exact hours do so in the local one.
            is_regular = np.isin(np.abs(drift), [0 * HOUR, HOUR])
            later = self.instants(expected[len(times) :] + drift[-1])
        else:
            # A log may have one row for an hour that the clocks repeat.
            is_regular = np.append(True, (np.diff(times) == step) | (np.diff(local) == step))
            later = times[-1] + step * np.arange(1, count - len(times) + 1)
            expected = np.append(local[0], self.local(times[:-1] + step))
        if not is_regular.all():
            missing_time = self.instants(expected[np.flatnonzero(~is_regular)[:1]])[0]
            raise RecSparkError(
                f"has a gap: at the frequency {self.series.frequency}, it needs a row at {self.shown(missing_time)}. "
                "Set series.gaps to zero if nothing happened then, or to missing if the value is unknown. Or check "
                "series.frequency and data.time_zone"
            )
        return np.concatenate([times, later])[:count]


def read_times(series: Series, values: pa.Array, form: TimeForm, *, whole_days: bool) -> tuple[np.ndarray, Calendar]:
    """Return a column's times, which may be typed, in ISO 8601, or in the `form` that the training rows had."""
    if not series.has_dates:
        floats = numbers(values, series.time)
        if (floats != np.floor(floats)).any():
            raise RecSparkError(f"{series.time} must hold a whole number in every row.")
        return np.nan_to_num(floats).astype(np.int64), Calendar(series)
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    own_zone = values.type.tz if pa.types.is_timestamp(values.type) else None
    calendar = Calendar(series, form.zone or own_zone or "UTC")
    times = parse_times(values, form)
    if not times.is_valid.all() and is_text(values):
        # Whatever form the training rows had, a request may have ISO 8601.
        rows = np.flatnonzero(~times.is_valid & ~as_mask(pc.ascii_is_decimal(values)))
        times = times.completed(rows, match_times(time_text(values.take(rows)), time_patterns.ISO))
    if values.null_count:
        raise RecSparkError(f"{series.time} must hold a time in every row.")
    is_untold_number = not (form.pattern or form.unit or form.compact) and _are_numbers(values)
    if is_untold_number or not times.is_valid.all():
        example = str(values[int(np.argmin(times.is_valid))])[:40]
        raise RecSparkError(f"{series.time} must hold times in ISO 8601, or as in training, and has {example!r}.")
    local = (
        values.to_pandas().dt.tz_localize(None).dt.as_unit("us").to_numpy().view(np.int64) if own_zone else times.local
    )
    # A model of whole days takes midnight in any zone for that day.
    if whole_days and not (local % MICROS_PER_DAY).any():
        return calendar.instants(local.astype("datetime64[us]")), calendar
    return times.instants(calendar.zone).astype("datetime64[us]"), calendar


def _are_numbers(values: pa.Array) -> bool:
    return not pa.types.is_temporal(values.type) and pd.to_numeric(values.to_pandas(), errors="coerce").notna().any()


@cache
def multiple_and_unit(frequency: str) -> tuple[int, str]:
    digits, unit = re.findall(r"\d+|\D+", frequency)
    return int(digits), unit


@cache
def shortest_step(frequency: str) -> np.timedelta64:
    """Return a frequency's step. Weekdays, months and their multiples may also be further apart."""
    multiple, unit = multiple_and_unit(frequency)
    seconds = _SECONDS_PER_UNIT.get(unit) or MONTHS_PER_UNIT[unit] * _SECONDS_PER_SHORT_MONTH
    return np.timedelta64(multiple * seconds * 10**6, "us")


def steps_from(series: Series, first_times: np.ndarray, count: int) -> np.ndarray:
    """Return `count` times at the series' frequency, starting at the first of `first_times`."""
    first = first_times[0]
    if isinstance(series.frequency, int):
        return first + np.arange(count) * series.frequency
    multiple, unit = multiple_and_unit(series.frequency)
    if unit == "B":
        day = first.astype("datetime64[D]")
        return np.busday_offset(day, np.arange(count) * multiple, roll="forward") + (first - day)
    if unit not in MONTHS_PER_UNIT:
        return first + np.arange(count) * shortest_step(series.frequency)
    if pd.DatetimeIndex(first_times).is_month_end.all():
        # Months, quarters and years may be dated by their first days or by their last.
        step = pd.offsets.MonthEnd(multiple * MONTHS_PER_UNIT[unit])
    else:
        step = pd.DateOffset(months=multiple * MONTHS_PER_UNIT[unit])
    return pd.date_range(pd.Timestamp(first), periods=count, freq=step, unit="us").to_numpy()
