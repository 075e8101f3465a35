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


def _place_on_local_grid(
    calendar: Calendar, times: np.ndarray, end: np.generic, ahead: int, *, most_steps: int
) -> tuple[np.ndarray, np.ndarray]:
    local = calendar.local(times)
    grid = steps_from(calendar.series, local, most_steps + ahead)
    grid = grid[: np.searchsorted(grid, calendar.local(np.array([end]))[0] + HOUR, "right") + ahead]
    local = local[local <= grid[-1] + HOUR]
    positions = np.searchsorted(grid, local - HOUR)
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
            f"{calendar.shown(times[0])}. If the rows are transactions, set series.aggregate to sum"
        )
