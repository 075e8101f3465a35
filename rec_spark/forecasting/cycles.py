"""Calendar features: where a step lies in the day, the week, the month and the year, as a sine and a cosine each."""

from typing import Literal

import numpy as np

from rec_spark.config.series import Series
from rec_spark.forecasting.calendar import multiple_and_unit, shortest_step

Cycle = Literal["day", "week", "month", "year"]

_DAY = np.timedelta64(1, "D")
# Each cycle's NumPy unit, its length in days, and how often a typical series must go through it. In a shorter series
# the feature would tell the date, and a network would learn by heart what all the series did on that date.
_CYCLES: dict[Cycle, tuple[str, float, float]] = {
    "day": ("D", 1, 3),
    "week": ("W", 7, 3),
    "month": ("M", 30.4, 18),
    "year": ("Y", 365.25, 1.5),
}
_DAYS_PER_STEP = {"B": 7 / 5, "M": 30.4, "Q": 91.3, "Y": 365.25}


def cycles_for(series: Series, training_length: int) -> tuple[Cycle, ...]:
    """Return the cycles that are longer than a step, and that a series of this many steps repeats."""
    if isinstance(series.frequency, int) or not series.calendar:
        return ()
    multiple, unit = multiple_and_unit(series.frequency)
    step_days = multiple * _DAYS_PER_STEP[unit] if unit in _DAYS_PER_STEP else shortest_step(series.frequency) / _DAY
    return tuple(
        cycle
        for cycle, (_, days, repeats) in _CYCLES.items()
        if 2 * step_days <= days and repeats * days <= training_length * step_days
    )


def cycle_features(cycles: tuple[Cycle, ...], local_times: np.ndarray) -> list[np.ndarray]:
    features = []
    for cycle in cycles:
        periods = local_times.astype(f"datetime64[{_CYCLES[cycle][0]}]")
        starts, ends = periods.astype(local_times.dtype), (periods + 1).astype(local_times.dtype)
        angles = 2 * np.pi * ((local_times - starts) / (ends - starts))
        features += [np.sin(angles), np.cos(angles)]
    return features
