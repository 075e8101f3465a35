"""Group long rows into whole series, and validate them. Spark and the served model run the same code."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST, Bundle, Weights
from rec_spark.config.series import Series
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns, numbers
from rec_spark.features.keys import id_text
from rec_spark.features.time_forms import TimeForm
from rec_spark.forecasting.calendar import Calendar, read_times
from rec_spark.records import Document, added

FILE_NAME = "series.json"
# The column of the encoded table that holds a series' packed values.
VALUES = "steps"
# A value of this magnitude or more, after scaling, counts as missing.
_MAX_MAGNITUDE = 1e18


class SeriesSpec(Document):
    """The fitted state that turns rows into a network's inputs. It holds no series."""

    series: Series
    scaling: dict[str, tuple[float, float]]
    """Each covariate's mean and standard deviation."""
    whole_days: bool = False
    """Whether every time is a date."""
    time_form: TimeForm = added(TimeForm(), in_format=2)
    """How the training rows wrote their times, which a request may do too, and the zone if it is not UTC."""

    @property
    def channels(self) -> list[str]:
        """The names of the columns of `OneSeries.values`. The target is first."""
        return [self.series.target, *self.series.future, *self.series.past, *self.series.static]


@dataclass(frozen=True)
class OneSeries:
    name: str
    row: int
    """The index of one of the series' rows in the input, from which its id can be taken in its original type."""
    values: np.ndarray
    """The steps up to the last target, [T, channels]. With `ahead`, a horizon of future covariates follows them."""
    next_times: np.ndarray
    """With `ahead`, the times of the steps to forecast. Whole days are dates, and other times are in UTC."""


def spec_of(bundle: Bundle) -> SeriesSpec:
    return SeriesSpec.read(storage.join(bundle.features, FILE_NAME))


def model_names(bundle: Bundle) -> list[str]:
    """Return the names of a bundle's networks. The one that did best on validation is first."""
    folders = (bundle.weights, *bundle.other_models)
    return [Weights.read(storage.join(folder, MANIFEST)).model["name"] for folder in folders]


def forecast_columns(names: list[str]) -> list[str]:
    """Return the output columns: `forecast`, from the best network, and one for each network if there are several."""
    return ["forecast", *names] if len(names) > 1 else ["forecast"]


def min_length_to_train(series: Series) -> int:
    """Return the fewest values that a series needs: its held-out steps, and more than one season before them."""
    return sum(series.held_out.values()) + series.season + 1


def split_series(spec: SeriesSpec, columns: Columns, *, min_length: int, ahead: bool) -> Iterator[OneSeries]:
    """Yield each series in the rows, which may be in any order.

    A series must have at least `min_length` values. With `ahead`, it must also have a horizon of future covariates.
    """
    series = spec.series
    names = id_text(columns[series.id], series.id)
    if names.null_count:
        raise RecSparkError(f"{series.id} is empty in {names.null_count} row(s).")
    name_codes = names.dictionary_encode().indices.to_numpy()
    times, calendar = read_times(series, columns[series.time], spec.time_form, whole_days=spec.whole_days)
    means, deviations = np.array([spec.scaling.get(name, (0, 1)) for name in spec.channels]).T
    values = (np.stack([numbers(columns[name], name) for name in spec.channels], axis=1) - means) / deviations
    values[~(np.abs(values) < _MAX_MAGNITUDE)] = np.nan

    order = np.lexsort((times, name_codes))
    if not len(order):
        return
    steps_ahead = series.horizon if ahead else 0
    for rows in np.split(order, np.flatnonzero(np.diff(name_codes[order])) + 1):
        name = names[rows[0]].as_py()
        try:
            steps, next_times = _validated_steps(spec, calendar, times[rows], values[rows], min_length, steps_ahead)
        except RecSparkError as error:
            raise RecSparkError(f"The series {name} {error}.") from None
        if spec.whole_days:
            next_times = calendar.local(next_times)
        yield OneSeries(name, int(rows[0]), steps, next_times)


def _validated_steps(
    spec: SeriesSpec, calendar: Calendar, times: np.ndarray, values: np.ndarray, min_length: int, steps_ahead: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return one series' values from its first target on, and the times of the steps after its last target.

    The rows must be sorted by time. The message of an error continues a sentence that starts with the series' name.
    """
    series = spec.series
    repeated = np.flatnonzero(times[1:] == times[:-1])
    if len(repeated):
        raise RecSparkError(
            f"has more than one row at {calendar.shown(times[repeated[0]])}. Check series.id and data.time_zone"
        )
    target_rows = np.flatnonzero(~np.isnan(values[:, 0]))
    if len(target_rows) < min_length:
        raise RecSparkError(
            f"is too short: it has {len(target_rows)} value(s), and needs {min_length}. "
            "Leave it out, for example with data.where"
        )

    start = target_rows[0]
    history_length = target_rows[-1] + 1 - start
    stop = start + history_length
    if series.future:
        stop += steps_ahead
    times, values = times[start:stop], values[start:stop]
    expected_times = calendar.continued(times, history_length + steps_ahead)

    steps = np.full((history_length + steps_ahead, values.shape[1]), np.nan, np.float32)
    steps[: len(values)] = values
    for index, name in enumerate(spec.channels):
        channel = steps[:, index]
        if name in series.static:
            distinct = np.unique(channel[~np.isnan(channel)])
            if len(distinct) != 1:
                raise RecSparkError(f"has {len(distinct)} values of the static covariate {name}, and needs one")
            channel[:] = distinct[0]
            continue
        required_values = channel if name in series.future else channel[:history_length]
        missing = np.flatnonzero(np.isnan(required_values))
        if len(missing):
            description = f"its future covariate {name}" if missing[0] >= history_length else name
            raise RecSparkError(f"lacks {description} at {calendar.shown(expected_times[missing[0]])}")
    return np.nan_to_num(steps), expected_times[history_length:]
