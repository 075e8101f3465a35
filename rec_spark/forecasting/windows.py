"""Windows cut from a batch of series, and the metrics of their forecasts.

A window is given by the index of its series and by its cut, which is the first step that is forecast.
Shapes use W for windows, L for the steps that a model sees, H for the horizon and C for channels.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from rec_spark.metrics.definitions import FORECAST_METRICS


@dataclass(frozen=True)
class Panel:
    """Several series, concatenated along the time axis."""

    values: np.ndarray  # [all steps, C]
    lengths: np.ndarray

    @classmethod
    def of(cls, series: Sequence[np.ndarray]) -> "Panel":
        return cls(np.concatenate(series), np.array([len(steps) for steps in series]))

    @property
    def starts(self) -> np.ndarray:
        return np.cumsum(self.lengths) - self.lengths

    def windows(
        self, series_indices: np.ndarray, cuts: np.ndarray, before: int, after: int
    ) -> tuple[np.ndarray, np.ndarray]:
        """Return the steps around each cut, [W, before + after, C], and a mask that is 0 outside of the series."""
        steps = cuts[:, None] + np.arange(-before, after)
        mask = (steps >= 0) & (steps < self.lengths[series_indices, None])
        values = self.values[np.where(mask, self.starts[series_indices, None] + steps, 0)] * mask[:, :, None]
        return values, mask.astype(np.float32)

    def held_out_cuts(self, size: int, horizon: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the series indices and the cuts that forecast each series' last `size` steps, a horizon at a time."""
        offsets = np.arange(-size, 0, horizon)
        series_indices = np.repeat(np.arange(len(self.lengths)), len(offsets))
        cuts = (self.lengths[:, None] + offsets).ravel()
        return series_indices, cuts

    def seasonal_naive(self, series_indices: np.ndarray, cuts: np.ndarray, *, season: int, horizon: int) -> np.ndarray:
        """Forecast each window, as [W, H], by repeating the last season before its cut."""
        last_season, _ = self.windows(series_indices, cuts, season, 0)
        return last_season[:, np.arange(horizon) % season, 0]


@dataclass(frozen=True)
class ForecastMetrics:
    """The totals are a sum and a count for each metric. sMAPE runs from 0 to 200, as in the M4 competition."""

    held_out: int
    season: int
    definitions = FORECAST_METRICS
    size = 2 * len(FORECAST_METRICS)

    def add(self, totals: np.ndarray, panel: Panel, forecasts: np.ndarray) -> None:
        """Add the errors of `forecasts`, [W, H], which are those of the panel's `held_out_cuts`."""
        targets = panel.values[:, 0].astype(np.float64)
        ends = np.cumsum(panel.lengths)
        actual = targets[ends[:, None] + np.arange(-self.held_out, 0)]
        predicted = forecasts.reshape(len(actual), -1)[:, : self.held_out]
        errors = np.abs(actual - predicted)
        magnitudes = np.abs(actual) + np.abs(predicted)
        # MASE divides by the seasonal naive forecast's error on the history. A series where that is 0 is left out.
        histories = [targets[start : end - self.held_out] for start, end in zip(panel.starts, ends, strict=True)]
        scales = np.array([np.abs(history[self.season :] - history[: -self.season]).mean() for history in histories])
        terms = {
            "mase": errors.mean(axis=1)[scales > 0] / scales[scales > 0],
            "smape": 200 * errors / np.where(magnitudes > 0, magnitudes, 1),
            "mae": errors,
            "rmse": errors**2,
        }
        totals += np.array([(terms[metric.name].sum(), terms[metric.name].size) for metric in FORECAST_METRICS]).ravel()

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        means = {
            metric.name: total / count
            for metric, (total, count) in zip(FORECAST_METRICS, totals.reshape(-1, 2), strict=True)
            if count
        }
        return {name: float(mean**0.5 if name == "rmse" else mean) for name, mean in means.items()}
