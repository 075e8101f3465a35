"""The regular steps on which a series' rows lie, for rows that have gaps or that are single transactions.

The message of an error continues a sentence that starts with the series' name.
"""

import numpy as np

from rec_spark.errors import RecSparkError
from rec_spark.forecasting.calendar import (
    HOUR,
    MONTHS_PER_UNIT,
    Calendar,
    multiple_and_unit,
    shortest_step,
    steps_from,
)

MAX_STEPS = 10_000_000
_A_MONDAY = np.datetime64("1970-01-05", "us")


def step_starts(calendar: Calendar, times: np.ndarray) -> np.ndarray:
    """Return the start of the step that holds each time. A week starts on Monday, and a weekend counts to Friday."""
    frequency = calendar.series.frequency
    if isinstance(frequency, int):
        return times - times % frequency
    multiple, unit = multiple_and_unit(frequency)
    step = shortest_step(frequency)
    local = calendar.local(times)
    if unit in MONTHS_PER_UNIT:
        months = local.astype("datetime64[M]")
        starts = months - months.astype(np.int64) % (multiple * MONTHS_PER_UNIT[unit])
    elif unit == "B":
        days = np.busday_offset(local.astype("datetime64[D]"), 0, roll="backward")
        starts = np.busday_offset(days, -(np.busday_count(_A_MONDAY.astype(days.dtype), days) % multiple))
    elif step > HOUR:
        starts = local - (local - _A_MONDAY) % step
    else:
        # The hour that the clocks repeat is two steps.
        return times - (local - _A_MONDAY) % step
    return calendar.instants(starts.astype("datetime64[us]"))


def place_on_grid(calendar: Calendar, times: np.ndarray, end: np.generic, ahead: int) -> tuple[np.ndarray, np.ndarray]:
    """Return every step from the first of the sorted `times` to `end` and `ahead` more, and each time's position.

    The times that come after the last of those steps get no position.
    """
    frequency = calendar.series.frequency
    step = frequency if isinstance(frequency, int) else shortest_step(frequency)
    count = int((end - times[0]) // step) + 1
    if count > MAX_STEPS:
        raise RecSparkError(
            f"has {count:,} steps from {calendar.shown(times[0])} to {calendar.shown(end)}, and the limit is "
            f"{MAX_STEPS:,}. Check series.frequency, and leave out any mistaken time with data.where"
        )
    positions, remainders = np.divmod(times - times[0], step)
    # Longer steps follow the local clocks, as in `Calendar.continued`. Those of up to two hours may or may not.
    if isinstance(step, np.timedelta64) and step > (HOUR if remainders.any() else 2 * HOUR):
        return _place_on_local_grid(calendar, times, end, ahead, most_steps=count + 1)
    is_within = positions < count + ahead
    _require_on_grid(calendar, times, is_off=is_within & remainders.astype(bool))
    return times[0] + step * np.arange(count + ahead), positions[is_within]


def months_per_step(calendar: Calendar) -> int:
    """Return 0 if the steps are not months, quarters or years."""
    frequency = calendar.series.frequency
    multiple, unit = (0, "") if isinstance(frequency, int) else multiple_and_unit(frequency)
    return multiple * MONTHS_PER_UNIT.get(unit, 0)


def place_in_months(
    calendar: Calendar, times: np.ndarray, end: np.generic, ahead: int
) -> tuple[np.ndarray, np.ndarray]:
    """As `place_on_grid`, for rows on any day of their months, quarters or years.

    A step with no row is dated as most rows are: by a day of the month, or by its last or its first weekday.
    """
    size, local = months_per_step(calendar), calendar.local(np.append(times, end))
    periods, offsets = np.divmod(local.astype("datetime64[M]").astype(np.int64), size)
    count = periods[-1] - periods[0] + 1 + ahead
    positions = periods[:-1][periods[:-1] < periods[0] + count] - periods[0]
    if (is_repeat := np.diff(positions, prepend=-1) == 0).any():
        raise RecSparkError(
            f"has more than one row in the step of {calendar.shown(times[is_repeat.argmax()])}. Check series.id and "
            "series.frequency. If the rows are transactions, set series.aggregate to sum"
        )
    days = local[: len(positions)].astype("datetime64[D]")
    months = ((periods[0] + np.arange(count)) * size + np.bincount(offsets[:-1]).argmax()).astype("datetime64[M]")
    firsts, lasts = months.astype(days.dtype), (months + 1).astype(days.dtype) - 1
    usual_day = np.bincount((days - days.astype("datetime64[M]")).astype(np.int64)).argmax()
    weekdays = np.busday_offset(lasts, 0, roll="backward"), np.busday_offset(firsts, 0, roll="forward")
    dates = max(np.minimum(firsts + usual_day, lasts), lasts, *weekdays, key=lambda each: np.isin(days, each).sum())
    grid = calendar.instants(dates + (local[0] - days[0]))
    grid[positions] = times[: len(positions)]
    return grid, positions


def _place_on_local_grid(
    calendar: Calendar, times: np.ndarray, end: np.generic, ahead: int, *, most_steps: int
) -> tuple[np.ndarray, np.ndarray]:
    local, (local_end,) = calendar.local(times), calendar.local(np.array([end]))
    grid = steps_from(calendar.series, local, most_steps + ahead)
    grid = grid[: max(int(np.searchsorted(grid, local_end + HOUR, "right")), 1) + ahead]
    local = local[local <= max(grid[-1] + HOUR, local_end)]
    positions = np.searchsorted(grid, local - HOUR).clip(max=len(grid) - 1)
    # A change of the clocks in another zone moves the steps by an hour.
    drift = local - grid[positions]
    is_off = ((np.abs(drift) != HOUR) & drift.astype(bool)) | (np.diff(positions, prepend=-1) == 0)
    _require_on_grid(calendar, times, is_off=is_off)
    latest_rows = np.searchsorted(positions, np.arange(len(grid)), "right") - 1
    return calendar.instants(grid + drift[latest_rows]), positions


def _require_on_grid(calendar: Calendar, times: np.ndarray, *, is_off: np.ndarray) -> None:
    if is_off.any():
        raise RecSparkError(
            f"has a row at {calendar.shown(times[is_off.argmax()])}, which at the frequency "
            f"{calendar.series.frequency} is not a whole number of steps after its first, at "
            f"{calendar.shown(times[0])}. Check series.frequency. To count each row to the step that it lies in, as "
            "for transactions, set series.aggregate to sum"
        )
