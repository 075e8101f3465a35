"""The metrics of a backtest, as totals that add up: over all its forecasts, by origin, and by step ahead."""

import math
import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rec_spark.config.series import MEDIAN, Series, level_name
from rec_spark.forecasting.windows import Cuts, Panel, origin_offsets
from rec_spark.metrics import ratio
from rec_spark.metrics.definitions import Metric
from rec_spark.metrics.intervals import GROUPS, Replicates, jackknife

# Beyond this many origins or steps ahead, neighbours are reported together.
_MAX_GROUPS = 100


@dataclass(frozen=True)
class ForecastMetrics:
    """Each metric is a ratio of two totals. sMAPE runs from 0 to 200, as in the M4 competition."""

    series: Series
    step_count: int
    """How many of each series' last steps are forecast."""
    has_coverage: bool = True
    """False on the steps that calibrated the quantiles, where the coverage meets its target by construction."""

    @property
    def definitions(self) -> tuple[Metric, ...]:
        return self.series.metrics

    @cached_property
    def offsets(self) -> np.ndarray:
        return origin_offsets(self.series, self.step_count)

    @cached_property
    def names(self) -> list[str]:
        return [*(metric.name for metric in self.definitions), "bias", *self._intervals]

    @cached_property
    def groups(self) -> list[tuple[str, range]]:
        """What each row of the totals after the first is for: some of the origins, or some of the steps ahead."""
        counts = {"origin": len(self.offsets), "step ahead": min(self.series.horizon, self.step_count)}
        return [
            (by, range(members[0], members[-1] + 1))
            for by, count in counts.items()
            for members in np.array_split(np.arange(count), min(max(count, 1), _MAX_GROUPS))
            if len(members)
        ]

    @property
    def size(self) -> int:
        return (1 + len(self.groups)) * len(self.names) * 2

    def cuts(self, panel: Panel) -> Cuts:
        return panel.cuts_before_end(self.offsets)

    @property
    def jackknife_size(self) -> int:
        return GROUPS * len(self.names) * 2

    def jackknife_groups(self, names: Sequence[str], series_count: int) -> np.ndarray:
        """Return the group of each series' held-out steps, [series, step], which is the same for every model.

        A series' errors are correlated, so it is cut into stretches only if there are fewer series than groups.
        """
        stretch_count = min(math.ceil(GROUPS / series_count), self.step_count)
        stretches = np.arange(self.step_count) * stretch_count // self.step_count
        return (np.array([zlib.crc32(name.encode()) for name in names])[:, None] + stretches) % GROUPS

    def add(self, totals: np.ndarray, panel: Panel, forecasts: np.ndarray, groups: np.ndarray | None = None) -> None:
        """Add the errors of `forecasts`, [W, H, Q], which are those of the panel's `cuts`.

        With their `jackknife_groups`, the totals are longer by `jackknife_size`.
        """
        shape = (len(panel.lengths), len(self.offsets), self.series.horizon)
        actual = panel.targets(self.cuts(panel), 0, self.series.horizon).reshape(shape)
        terms = self._terms(actual, forecasts.reshape(*shape, -1), self._naive_errors(panel))
        # [origin, step ahead, metric, numerator and denominator]
        sums = np.array([[term.sum(axis=0) for term in terms[name]] for name in self.names]).transpose(2, 3, 0, 1)
        by_kind = {"origin": sums.sum(axis=1), "step ahead": sums.sum(axis=0)}
        group_sums = [by_kind[by][members.start : members.stop].sum(axis=0) for by, members in self.groups]
        totals[: self.size] += np.array([sums.sum(axis=(0, 1)), *group_sums]).ravel()
        if groups is not None:
            steps = self.step_count - self.offsets[:, None] + np.arange(self.series.horizon)
            cells = groups[:, np.minimum(steps, self.step_count - 1)].ravel()
            by_group = [np.bincount(cells, term.ravel(), GROUPS) for name in self.names for term in terms[name]]
            totals[self.size :] += np.transpose(by_group).ravel()

    def replicates(self, totals: np.ndarray) -> Replicates:
        return jackknife(totals[self.size :].reshape(GROUPS, -1), self.summarize)

    def summarize(self, totals: np.ndarray, group: int | None = None) -> dict[str, float]:
        """Return the metrics of all the forecasts, or of those in one of `groups`."""
        ratios = {name: total / weight for name, (total, weight) in self._pairs(totals, group).items() if weight}
        return {name: float(value**0.5 if name == "rmse" else value) for name, value in ratios.items()}

    def count(self, totals: np.ndarray, group: int | None = None) -> int:
        """Return the number of forecasts that were measured."""
        return round(self._pairs(totals, group)["mae"][1])

    def _pairs(self, totals: np.ndarray, group: int | None) -> dict[str, np.ndarray]:
        pairs = totals.reshape(-1, len(self.names), 2)[0 if group is None else group + 1]
        return dict(zip(self.names, pairs, strict=True))

    @property
    def _intervals(self) -> dict[str, tuple[float, float]]:
        """The nested intervals by the names of their coverage. The widest is called `coverage`."""
        levels = self.series.quantiles if self.has_coverage else ()
        pairs = zip(levels[: len(levels) // 2], reversed(levels), strict=False)
        return {
            f"coverage_{level_name(low)}_{level_name(high)}" if index else "coverage": (low, high)
            for index, (low, high) in enumerate(pairs)
        }

    def _terms(
        self, actual: np.ndarray, forecasts: np.ndarray, naive_errors: np.ndarray
    ) -> dict[str, tuple[np.ndarray, np.ndarray]]:
        """Return each metric's numerator and denominator, as [series, origin, step ahead]."""
        is_known = ~np.isnan(actual)
        actual = np.nan_to_num(actual)
        at_level = {level: forecasts[..., index] * is_known for index, level in enumerate(self.series.levels)}
        errors = at_level[MEDIAN] - actual
        distances, magnitudes = np.abs(errors), np.abs(actual)
        # MASE is a mean over series. One whose naive error is 0 is left out.
        shares = ratio(is_known * (naive_errors > 0), is_known.sum(axis=(1, 2), keepdims=True))
        terms = {
            "mase": (shares * ratio(distances, naive_errors), shares),
            "smape": (200 * ratio(distances, magnitudes + np.abs(at_level[MEDIAN])), is_known),
            "mae": (distances, is_known),
            "rmse": (errors**2, is_known),
            "wape": (distances, magnitudes),
            "bias": (errors, magnitudes),
        }
        if levels := self.series.quantiles:
            losses = sum((actual - at_level[level]) * (level - (actual < at_level[level])) for level in levels)
            terms["wql"] = (2 * np.asarray(losses) / len(levels), magnitudes)
        for name, (low, high) in self._intervals.items():
            terms[name] = (is_known & (at_level[low] <= actual) & (actual <= at_level[high]), is_known)
        return terms

    def _naive_errors(self, panel: Panel) -> np.ndarray:
        """Return the seasonal naive forecast's mean error on each history, or on a short one that of the last value."""
        means = []
        for start, length in zip(panel.starts, panel.lengths - self.step_count, strict=True):
            history = panel.values[start : start + length, 0].astype(np.float64)
            lag = self.series.season if length > self.series.season else 1
            changes = np.abs(history[lag:] - history[:-lag])
            changes = changes[~np.isnan(changes)]
            means.append(changes.mean() if len(changes) else 0)
        return np.array(means)[:, None, None]
