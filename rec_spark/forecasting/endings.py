"""Where the series end: a mistyped time must not move that end, and a step that is still going on is not history.

Both follow from the times of all the series' targets together. Spark and the served model decide by the same code.
Times are integers here: the source's own, or microseconds since 1970.
"""

import time
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from rec_spark.errors import RecSparkError
from rec_spark.forecasting.calendar import Calendar, shortest_step
from rec_spark.forecasting.grid import step_starts

_DAY = 86_400 * 10**6
# At most this many rows, and this share of all, can be strays. One row always can.
_MOST_STRAYS = 100
_MOST_STRAY_SHARE = 0.01
# Strays lie beyond a gap of at least so many steps, or of so many days if that is less.
_STRAY_STEPS = 30
_STRAY_DAYS = 90
_STRAY_MEAN_GAPS = 10

_STEPS_COMPARED = 26
# Shops keep different hours on each day of the week, so a day is compared with the same weekday.
_STEPS_PER_WEEK = {"1D": 7, "1B": 5}
# The last step is unfinished if more than these shares of the earlier steps, and of their rows, went on for longer.
_SHARE_OF_STEPS = 0.9
_SHARE_OF_ROWS = 0.01


class TargetTimes(Protocol):
    """The times of the rows that have a target."""

    def outermost(self, count: int, *, latest: bool) -> np.ndarray:
        """Return the latest or the earliest times, from the outside inwards."""

    def count_before(self, bounds: np.ndarray) -> np.ndarray:
        """Count the times before each bound."""


@dataclass(frozen=True)
class SortedTimes:
    times: np.ndarray

    def outermost(self, count: int, *, latest: bool) -> np.ndarray:
        return (self.times[::-1] if latest else self.times)[:count]

    def count_before(self, bounds: np.ndarray) -> np.ndarray:
        return np.searchsorted(self.times, bounds)


def refuse_strays(calendar: Calendar, targets: TargetTimes, *, also_early: bool) -> None:
    """Refuse targets in the future, and a few that lie far from all the others. Filling the gap would hide them."""
    series = calendar.series
    latest, earliest = (targets.outermost(_MOST_STRAYS + 1, latest=is_latest) for is_latest in (True, False))
    if not len(latest):
        return
    step = _step(calendar)

    def refusal(stray: int, problem: str, advice: str = "") -> RecSparkError:
        return RecSparkError(
            f"A row has a value of {series.target} at {shown_time(calendar, stray)}, {problem}. With `series.gaps: "
            f"{series.gaps}`, every step in between would be filled in. Correct its {series.time}, or leave the row "
            f"out, for example with data.where.{advice}"
        )

    # A step may be dated by its end. Rows that are all in the future are a simulation's.
    if series.has_dates and earliest[0] < time.time() * 10**6 + _DAY + step < latest[0]:
        raise refusal(latest[0], "which is in the future")
    long_gap = max(_STRAY_DAYS * _DAY, 3 * step) if series.has_dates else _STRAY_DAYS * step
    short_gap = min(long_gap, _STRAY_STEPS * step)
    for times, other_end, side in [(latest, earliest[0], "after"), (earliest, latest[0], "before")][: 1 + also_early]:
        gaps = np.abs(np.diff(times))
        if not (gaps > short_gap).any():
            continue
        (row_count,) = targets.count_before(latest[:1] + 1)
        for index in np.flatnonzero(gaps[: max(int(row_count * _MOST_STRAY_SHARE), 1)] > short_gap):
            span, gap_count = abs(times[index + 1] - other_end), row_count - index - 2
            # An early row pads only its own series, so it counts as a stray only if it would double the history.
            least_gap = min(long_gap, span) if side == "after" else max(long_gap, span)
            if gap_count > 0 and gaps[index] > max(least_gap, _STRAY_MEAN_GAPS * span / gap_count):
                problem = (
                    f"far {side} the other rows, of which the nearest is at {shown_time(calendar, times[index + 1])}"
                )
                raise refusal(times[index], problem, f" If it is right, add rows with a {series.target} in between.")


def end_of_whole_steps(calendar: Calendar, targets: TargetTimes, newest: int, *, covered_until: int | None) -> int:
    """Return the time at which a log's last whole step ends. The rows from then on are of an unfinished step.

    The newest row's step is whole if the log is known to cover it, or unless the earlier steps went on for longer.
    """
    steps_per_week = _STEPS_PER_WEEK.get(str(calendar.series.frequency), 1)
    step_count = _STEPS_COMPARED * steps_per_week
    first = step_starts(calendar, _typed(calendar, np.array([newest - step_count * _step(calendar)])))
    bounds = calendar.continued(first, step_count + 8).astype(np.int64)
    bounds = bounds[: np.searchsorted(bounds, newest, "right") + 1]
    start, end = map(int, bounds[-2:])
    if covered_until is not None and covered_until >= end:
        return end

    # Steps differ in length, so the newest row's place is measured from the end, and on the local clocks.
    local_ends = calendar.local(_typed(calendar, bounds[1:]))
    remainder = local_ends[-1] - calendar.local(_typed(calendar, np.array([newest])))[0]
    same_places = np.maximum(calendar.instants(local_ends - remainder).astype(np.int64) + 1, bounds[:-1])
    for stride in dict.fromkeys((steps_per_week, 1)):
        earlier = np.arange(len(same_places) - 1 - stride, -1, -stride)[:_STEPS_COMPARED]
        edges = np.concatenate([bounds[earlier], same_places[earlier], bounds[earlier + 1]])
        before_start, before_place, before_end = targets.count_before(edges).reshape(3, -1)
        rows, later_rows = before_end - before_start, before_end - before_place
        # A log that is younger than a week has only other weekdays to compare with.
        if before_end.any():
            is_usual = np.count_nonzero(later_rows) > _SHARE_OF_STEPS * np.count_nonzero(rows)
            return start if is_usual and later_rows.sum() > _SHARE_OF_ROWS * rows.sum() else end
    return end


def _step(calendar: Calendar) -> int:
    frequency = calendar.series.frequency
    return frequency if isinstance(frequency, int) else int(shortest_step(frequency).astype(np.int64))


def _typed(calendar: Calendar, times: np.ndarray) -> np.ndarray:
    return times.astype("datetime64[us]") if calendar.series.has_dates else times


def shown_time(calendar: Calendar, time: int) -> str:
    return calendar.shown(_typed(calendar, np.array([time]))[0])
