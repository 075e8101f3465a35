"""Long rows as whole series, checked. Spark and the served model run the same code."""

import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pyarrow as pa

from rec_spark.config.series import Series
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns, numbers
from rec_spark.features.keys import id_text
from rec_spark.records import Document

FILE_NAME, VALUES = "series.json", "steps"
# Months, quarters and years may be dated by their first days or by their last.
_MONTHS = {"M": 1, "Q": 3, "Y": 12}
_LENGTHS = {"s": "seconds", "min": "minutes", "h": "hours", "D": "days", "W": "weeks"}


class SeriesSpec(Document):
    """All that turns rows into a network's inputs. It holds no series."""

    series: Series
    scaling: dict[str, tuple[float, float]]
    """Each covariate's mean and standard deviation."""
    whole_days: bool = False
    """Whether every time is a date."""

    @property
    def channels(self) -> list[str]:
        """The columns of a series' values."""
        return [self.series.target, *self.series.future, *self.series.past, *self.series.static]


@dataclass(frozen=True)
class OneSeries:
    name: str
    row: int
    """The place of one of its rows among those given."""
    values: np.ndarray
    """[T, channels], up to the last target. With `ahead`, a horizon of future covariates follows."""
    next_times: np.ndarray


def split_series(spec: SeriesSpec, columns: Columns, *, least: int, ahead: bool) -> Iterator[OneSeries]:
    """Each series of some rows in any order. It needs `least` values, and with `ahead` its future covariates."""
    series, names = spec.series, id_text(columns[spec.series.id], spec.series.id)
    if names.null_count:
        raise RecSparkError(f"{series.id} is empty in {names.null_count} row(s).")
    codes, times = names.dictionary_encode().indices.to_numpy(), _times(series, columns[series.time])
    means, deviations = np.array([spec.scaling.get(name, (0, 1)) for name in spec.channels]).T
    values = (np.stack([numbers(columns[name], name) for name in spec.channels], axis=1) - means) / deviations
    values[~(np.abs(values) < 1e18)] = np.nan
    order = np.lexsort((times, codes))
    for rows in np.split(order, np.flatnonzero(np.diff(codes[order])) + 1) if len(order) else ():
        name = names[rows[0]].as_py()
        try:
            own, next_times = _checked(spec, times[rows], values[rows], least, series.horizon * ahead)
        except RecSparkError as error:
            raise RecSparkError(f"The series {name} {error}.") from None
        yield OneSeries(name, int(rows[0]), own, next_times)


def _checked(
    spec: SeriesSpec, times: np.ndarray, values: np.ndarray, least: int, ahead: int
) -> tuple[np.ndarray, np.ndarray]:
    series = spec.series

    def spelt(time: np.generic) -> str:
        return str(pd.Timestamp(time)).removesuffix(" 00:00:00") if series.has_dates else str(time)

    if len(repeated := np.flatnonzero(times[1:] == times[:-1])):
        raise RecSparkError(f"has more than one row at {spelt(times[repeated[0]])}")
    known = np.flatnonzero(~np.isnan(values[:, 0]))
    if len(known) < least:
        raise RecSparkError(
            f"is too short: it has {len(known)} value(s), and needs {least}. Leave it out, such as with data.where"
        )
    length = known[-1] + 1 - known[0]
    size = length + ahead * bool(series.future)
    times, values = times[known[0] :][:size], values[known[0] :][:size]
    expected = steps_from(series, times[:2], length + ahead)
    if len(wrong := np.flatnonzero(times != expected[: len(times)])):
        raise RecSparkError(
            f"has a gap: at the frequency {series.frequency}, it needs a row at {spelt(expected[wrong[0]])}"
        )

    whole = np.full((length + ahead, values.shape[1]), np.nan, np.float32)
    whole[: len(values)] = values
    for place, name in enumerate(spec.channels):
        own = whole[:, place]
        if name in series.static:
            if len(distinct := np.unique(own[~np.isnan(own)])) != 1:
                raise RecSparkError(f"has {len(distinct)} values of the static covariate {name}, and needs one")
            own[:] = distinct[0]
        elif len(missing := np.flatnonzero(np.isnan(own if name in series.future else own[:length]))):
            what = f"its future covariate {name}" if missing[0] >= length else name
            raise RecSparkError(f"lacks {what} at {spelt(expected[missing[0]])}")
    return np.nan_to_num(whole), expected[length:]


def _times(series: Series, given: pa.Array) -> np.ndarray:
    if series.has_dates:
        try:
            if pa.types.is_integer(given.type) or pa.types.is_floating(given.type):
                raise ValueError("they are numbers")
            times = pd.DatetimeIndex(pd.to_datetime(given.to_pandas(), format="ISO8601")).tz_localize(None)
        except (ValueError, TypeError) as error:
            raise RecSparkError(
                f"{series.time} must hold dates or times in ISO 8601: {str(error).splitlines()[0]}"
            ) from None
        steps, is_bad = times.as_unit("us").to_numpy(), times.isna()
    else:
        floats = numbers(given, series.time)
        steps, is_bad = np.nan_to_num(floats).astype(np.int64), floats != np.floor(floats)
    if is_bad.any():
        raise RecSparkError(f"{series.time} must hold a {'time' if series.has_dates else 'whole number'} in every row.")
    return steps


def steps_from(series: Series, first_times: np.ndarray, count: int) -> np.ndarray:
    first = first_times[0]
    if isinstance(series.frequency, int):
        return first + np.arange(count) * series.frequency
    multiple, unit = re.findall(r"\d+|\D+", series.frequency)
    if unit in _LENGTHS:
        return first + np.arange(count) * pd.Timedelta(**{_LENGTHS[unit]: int(multiple)}).as_unit("us").to_numpy()
    start = pd.Timestamp(first)
    if unit == "B":
        step = pd.offsets.BusinessDay(int(multiple))
    elif pd.DatetimeIndex(first_times).is_month_end.all():
        step = pd.offsets.MonthEnd(int(multiple) * _MONTHS[unit])
    else:
        step = pd.DateOffset(months=int(multiple) * _MONTHS[unit])
    return pd.date_range(start, periods=count, freq=step, unit="us").to_numpy()
