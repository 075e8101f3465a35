"""Group long rows into whole series, and validate them. Spark and the served model run the same code."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.config.series import Series
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns
from rec_spark.features.keys import id_text
from rec_spark.forecasting.calendar import HOUR, Calendar, read_times
from rec_spark.forecasting.cycles import cycle_features
from rec_spark.forecasting.endings import SortedTimes, end_of_whole_steps, refuse_strays
from rec_spark.forecasting.grid import months_per_step, place_in_months, place_on_grid, step_starts
from rec_spark.forecasting.spec import MAX_MAGNITUDE, REJECTED_TARGET, UNKNOWN_CATEGORY, SeriesSpec

# Filling the gaps of a few rows can make many steps, so a batch of series is bounded by the numbers that it holds.
_NUMBERS_PER_BATCH = 2_000_000


@dataclass(frozen=True)
class OneSeries:
    name: str
    row: int
    """The index of one of the series' rows in the input, from which its id can be taken in its original type."""
    values: np.ndarray
    """The history, [T, channels], with NaN for a missing target. With `ahead`, a horizon of steps follows it."""
    times: np.ndarray
    """The times of the history, in UTC."""
    next_times: np.ndarray
    """With `ahead`, the times of the steps to forecast. Whole days are dates, and other times are in UTC."""
    unobserved_times: np.ndarray
    """The times, in UTC, of the steps that had no target: those of the history, and those ahead."""

    def is_held_out(self, series: Series) -> bool:
        """Whether the series is long enough to give up the held-out steps. Otherwise all its steps are for training."""
        return len(self.times) >= series.length_to_hold_out

    def training_length(self, series: Series) -> int:
        return len(self.times) - (sum(series.held_out.values()) if self.is_held_out(series) else 0)


def split_series(spec: SeriesSpec, columns: Columns, *, ahead: bool, newest: int | None = None) -> Iterator[OneSeries]:
    """Yield each series in the rows, which may be in any order. With `ahead`, it needs a horizon of future covariates.

    If the rows are only some of the series, `newest` is that of their `SeriesRows`.
    """
    series = spec.series
    names = id_text(columns[series.id], series.id)
    if names.null_count:
        raise RecSparkError(f"{series.id} is empty in {names.null_count} row(s).")
    if not len(names):
        return
    name_codes = names.dictionary_encode().indices.to_numpy()
    times, calendar = _read_steps(spec, columns[series.time])
    values = np.stack([spec.encoded(name, columns[name]) for name in series.columns[2:]], axis=1)
    is_rejected = values[:, 0] == REJECTED_TARGET
    if series.gaps == "zero" and (np.abs(values[~is_rejected, 0]) >= MAX_MAGNITUDE).any():
        raise RecSparkError(f"{series.target} is infinite or too large in a row, which cannot count as zero.")
    values[~(np.abs(values) < MAX_MAGNITUDE)] = np.nan
    # An infinity survives the sum of a step's rows, and becomes missing once the gaps are filled.
    values[is_rejected, 0] = np.inf

    end = None
    if series.gaps == "zero" and newest is None:
        end = times.max(initial=times.min(), where=~np.isnan(values[:, 0]))
    elif series.gaps == "zero":
        ends = np.array([newest]).astype(times.dtype)
        end = (step_starts(calendar, ends) if series.aggregate == "sum" else ends)[0]
        if spec.whole_days and series.aggregate == "none":
            end = _read_steps(spec, pa.array([newest], columns[series.time].type))[0][0]

    if end is not None and spec.checks_ending and (size := months_per_step(calendar)):
        # Each series extends to the newest month, whichever of its days it is dated by.
        month = step_starts(calendar, np.array([end]))
        following = (calendar.local(month).astype("datetime64[M]") + size).astype(times.dtype)
        end = np.maximum(end, calendar.instants(following)[0] - 2 * HOUR)

    order = np.lexsort((times, name_codes))
    layout = _Layout(spec, calendar, end, steps_ahead=series.horizon if ahead else 0)
    for rows in np.split(order, np.flatnonzero(np.diff(name_codes[order])) + 1):
        name = names[rows[0]].as_py()
        try:
            yield layout.one_series(name, int(rows[0]), times[rows], values[rows])
        except RecSparkError as error:
            raise RecSparkError(f"The series {name} {error}.") from None


def request_rows(spec: SeriesSpec, columns: Columns) -> tuple[Columns, int | None]:
    """Return the rows and the `newest` of a request, as `rows.series_rows` does for a frame."""
    series = spec.series
    if not spec.checks_ending or (series.gaps == "refuse" and series.aggregate == "none"):
        return columns, None
    times = read_times(series, columns[series.time], spec.time_form, whole_days=spec.whole_days)[0].astype(np.int64)
    targets = spec.encoded(series.target, columns[series.target])
    has_target = ~np.isnan(targets)
    if series.gaps != "refuse":
        # A row with 0 is the way to say up to when nothing has happened.
        refuse_strays(spec.calendar, SortedTimes(np.sort(times[has_target & (targets != 0)])), also_early=False)
    if series.aggregate == "none" or not has_target.any():
        return columns, None
    ordered = np.sort(times[has_target])
    end = end_of_whole_steps(spec.calendar, SortedTimes(ordered), int(ordered[-1]), covered_until=None)
    if end > ordered[-1]:
        return columns, None
    names = id_text(columns[series.id], series.id)
    has_history = pc.is_in(names, names.filter(pa.array(has_target & (times < end))))
    is_kept = pc.or_(has_history, pc.invert(pc.is_in(names, names.filter(pa.array(has_target)))))
    columns = {**columns, series.target: pa.array(np.where(times < end, targets, np.nan))}
    return {name: values.filter(is_kept) for name, values in columns.items()}, end - 1


def in_batches(all_series: Iterable[OneSeries], *, numbers_each: int = 0) -> Iterator[list[OneSeries]]:
    """Yield lists of series of a bounded size. `numbers_each` is how many more numbers the caller makes of a series."""
    batch, size = [], 0
    for one_series in all_series:
        batch.append(one_series)
        size += one_series.values.size + numbers_each
        if size >= _NUMBERS_PER_BATCH:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _read_steps(spec: SeriesSpec, values: pa.Array) -> tuple[np.ndarray, Calendar]:
    times, calendar = read_times(spec.series, values, spec.time_form, whole_days=spec.whole_days)
    return step_starts(calendar, times) if spec.series.aggregate == "sum" else times, calendar


@dataclass(frozen=True)
class _Layout:
    """Turns one series' sorted rows into its steps. An error's message continues "The series NAME"."""

    spec: SeriesSpec
    calendar: Calendar
    end: np.generic | None
    """The time to which every history extends, or None if each ends at its own last target."""
    steps_ahead: int

    def one_series(self, name: str, row: int, times: np.ndarray, values: np.ndarray) -> OneSeries:
        spec, series = self.spec, self.spec.series
        times, values = self._one_row_per_step(times, values)
        target_rows = np.flatnonzero(np.isfinite(values[:, 0]))
        if not len(target_rows):
            raise RecSparkError(f"has no value of {series.target}. Leave it out, for example with data.where")
        grid, positions = self._place(times[target_rows[0] :], last_target=target_rows[-1] - target_rows[0])
        length = len(grid) - self.steps_ahead

        steps = np.full((len(grid), spec.width), np.nan, np.float32)
        steps[positions, : values.shape[1]] = values[target_rows[0] :][: len(positions)]
        is_absent = ~np.isfinite(steps[:length, 0])
        if series.gaps == "refuse" and is_absent.any():
            raise RecSparkError(
                f"lacks {series.target} at {self.calendar.shown(grid[is_absent.argmax()])}. "
                "Set series.gaps to zero if nothing happened then, or to missing if the value is unknown"
            )
        if series.gaps == "zero":
            steps[:length, 0][np.isnan(steps[:length, 0])] = 0
        steps[np.isinf(steps[:, 0]), 0] = np.nan
        for index, covariate in enumerate(series.covariates, 1):
            self._complete(covariate, steps[:, index], grid, positions, is_absent)
        if spec.cycles:
            steps[:, values.shape[1] :] = np.stack(cycle_features(spec.cycles, self.calendar.local(grid)), axis=1)
        next_times = self.calendar.local(grid[length:]) if spec.whole_days else grid[length:]
        unobserved_times = np.append(grid[:length][is_absent], grid[length:])
        return OneSeries(name, row, steps, grid[:length], next_times, unobserved_times)

    def _one_row_per_step(self, times: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Sum a step's targets, average its numbers, and take the rarest of its categories."""
        series = self.spec.series
        is_first = np.append(True, times[1:] != times[:-1])
        if is_first.all():
            return times, values
        if series.aggregate == "none":
            raise RecSparkError(
                f"has more than one row at {self.calendar.shown(times[is_first.argmin()])}. Check series.id and "
                "data.time_zone. If the rows are transactions, set series.aggregate to sum"
            )
        starts = np.flatnonzero(is_first)
        counts = np.add.reduceat(~np.isnan(values), starts, dtype=float)
        counts[:, 0] = np.minimum(counts[:, 0], 1)
        combined = np.add.reduceat(np.nan_to_num(values, posinf=np.inf), starts) / np.where(counts > 0, counts, np.nan)
        for index, name in enumerate(series.covariates, 1):
            if name in (*series.categorical, *series.static):
                combined[:, index] = np.fmax.reduceat(values[:, index], starts)
        return times[starts], combined

    def _place(self, times: np.ndarray, *, last_target: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the times of all the steps, and the positions among them of the first rows. The rest are not used."""
        series = self.spec.series
        end = times[last_target] if self.end is None else np.maximum(self.end, times[last_target])
        used = times[: last_target + 1 + (self.steps_ahead if series.future else 0)]
        try:
            if series.gaps == "refuse":
                return self.calendar.continued(used, last_target + 1 + self.steps_ahead), np.arange(len(used))
            return place_on_grid(self.calendar, times if series.future else times[times <= end], end, self.steps_ahead)
        except RecSparkError:
            if months_per_step(self.calendar):
                return place_in_months(self.calendar, times, end, self.steps_ahead)
            if series.gaps == "refuse":
                # To fill the gaps would not mend a row that lies between two steps, so that is named first.
                place_on_grid(self.calendar, used, used[-1], 0)
            raise

    def _complete(
        self, name: str, channel: np.ndarray, grid: np.ndarray, positions: np.ndarray, is_absent: np.ndarray
    ) -> None:
        """Give a covariate a value at every step, in place, or refuse the series."""
        series = self.spec.series
        length = len(is_absent)
        is_category = name in series.categorical
        null_code = self.spec.null_code(name)
        if name in series.static:
            distinct = np.unique(channel[~np.isnan(channel)])
            if len(distinct) > 1 or not (len(distinct) or is_category):
                advice = "If it changes, name it in series.past instead" if len(distinct) else "Fill it in"
                raise RecSparkError(
                    f"has {len(distinct)} values of the static covariate {name}, and needs one. {advice}"
                )
            channel[:] = distinct[0] if len(distinct) else null_code or UNKNOWN_CATEGORY
            return

        if name not in series.future:
            channel[length:] = 0
        history = channel[:length]
        if null_code:
            history[np.isnan(history)] = null_code
        elif is_category:
            history[np.isnan(history) & ~is_absent] = UNKNOWN_CATEGORY
        if is_category:
            rows_ahead = positions[positions >= length]
            channel[rows_ahead] = np.nan_to_num(channel[rows_ahead], nan=null_code or UNKNOWN_CATEGORY)
        # An absent step keeps the last value. Any fixed value would tell the network that the step has no target.
        is_carried = is_absent & np.isnan(history)
        history[:] = history[np.maximum.accumulate(np.where(is_carried, 0, np.arange(length)))]
        if len(missing := np.flatnonzero(np.isnan(channel))):
            time = self.calendar.shown(grid[missing[0]])
            if missing[0] < length:
                raise RecSparkError(f"lacks {name} at {time}. Fill it in, or leave it out of the covariates")
            raise RecSparkError(
                f"lacks its future covariate {name} at {time}. Give each step of the horizon a row with no "
                f"{series.target}, or a row in --future. If {name} is not known ahead, name it in series.past instead"
            )
