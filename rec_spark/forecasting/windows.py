"""Windows cut from a batch of series.

A window is given by the index of its series and by its cut, which is the first step that is forecast.
Shapes use W for windows, L for the steps that a model sees, H for the horizon, C for channels and Q for quantiles.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rec_spark.config.series import Series


class Cuts(NamedTuple):
    series_indices: np.ndarray  # [W]
    steps: np.ndarray  # [W]


@dataclass(frozen=True)
class Panel:
    """Several series, concatenated along the time axis. A target that is NaN is missing."""

    values: np.ndarray  # [all steps, C]
    lengths: np.ndarray

    @classmethod
    def of(cls, series: Sequence[np.ndarray]) -> "Panel":
        return cls(np.concatenate(series), np.array([len(steps) for steps in series]))

    @cached_property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def windows(self, cuts: Cuts, before: int, after: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps around each cut, [W, before + after, C], and a mask that is 1 where the target is known."""
        positions, is_inside = self._positions(cuts, before, after)
        values = self.values[positions] * is_inside[:, :, None]
        is_known = is_inside & ~np.isnan(values[:, :, 0])
        values[:, :, 0][~is_known] = 0
        return values, is_known.astype(np.float32)

    def targets(self, cuts: Cuts, before: int, after: int) -> np.ndarray:
        """Return the targets around each cut, [W, before + after], with NaN where there is none."""
        positions, is_inside = self._positions(cuts, before, after)
        return np.where(is_inside, self.values[positions, 0], np.nan).astype(np.float64)

    def cuts_before_end(self, offsets: np.ndarray) -> Cuts:
        """Return a cut for each series and each offset, which is a number of steps before the series' end."""
        return Cuts(np.repeat(np.arange(len(self.lengths)), len(offsets)), (self.lengths[:, None] - offsets).ravel())

    def bounded(self, cuts: Cuts, forecasts: np.ndarray) -> np.ndarray:
        """Order the quantiles of forecasts, [W, H, Q], and raise them to 0 where no earlier target is negative."""
        negatives_before = np.append(0, np.cumsum(self.values[:, 0] < 0))
        starts = self.starts[cuts.series_indices]
        has_negatives = negatives_before[starts + cuts.steps] > negatives_before[starts]
        return np.maximum(np.sort(forecasts, axis=2), np.where(has_negatives, -np.inf, 0)[:, None, None])

    def _positions(self, cuts: Cuts, before: int, after: int) -> tuple[np.ndarray, np.ndarray]:
        steps = cuts.steps[:, None] + np.arange(-before, after)
        is_inside = (steps >= 0) & (steps < self.lengths[cuts.series_indices, None])
        return np.where(is_inside, self.starts[cuts.series_indices, None] + steps, 0), is_inside


def origin_offsets(series: Series, step_count: int) -> np.ndarray:
    """Return how long before a series' end each origin of a backtest is. Together they forecast its last steps."""
    stride = series.stride or series.horizon
    return np.arange(step_count, max(min(step_count, series.horizon) - stride, 0), -stride)
