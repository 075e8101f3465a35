"""What the backtest on the validation steps chooses: the method that forecasts, and the calibration of quantiles.

Calibration is conformal. A quantile's distance from the median is multiplied by a factor, which is the least that
leaves no more of the validation values beyond the quantile than its level allows.
"""

from collections.abc import Sequence

import numpy as np

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST, Bundle, Weights
from rec_spark.config.series import MEDIAN
from rec_spark.records import Document

FILE_NAME = "selection.json"
CHRONOS, BLEND = "chronos", "_blend"
FACTORS = 2 ** (np.arange(-64, 97) / 32)
"""The factors that are tried, from a quarter to eight."""
# A quantile is left as it is unless at least this many values are expected beyond it.
_MIN_VALUES_BEYOND = 5


class Selection(Document):
    baseline: str | None = None
    """The method that gives the forecasts, if that is not the best network: a baseline, `CHRONOS` or `BLEND`."""
    weights: dict[str, float] = {}
    """For a blend, each method's weight."""
    factors: dict[str, tuple[float, ...]] = {}
    """For each method, the factor of each of the levels."""


def selection_of(bundle: Bundle) -> Selection:
    return Selection.read(storage.join(bundle.selection, FILE_NAME)) if bundle.selection else Selection()


def network_names(bundle: Bundle) -> list[str]:
    """Return the names of a bundle's networks. The one that did best on validation is first."""
    folders = (bundle.weights, *bundle.other_models)
    return [
        each.model["name"] for folder in folders if (each := Weights.read(storage.join(folder, MANIFEST))).has_network
    ]


def calibrated(forecasts: np.ndarray, levels: Sequence[float], factors: Sequence[float]) -> np.ndarray:
    medians = forecasts[..., [levels.index(MEDIAN)]]
    return medians + (forecasts - medians) * np.array(factors)


def needed_factors(actual: np.ndarray, forecasts: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Count the values by the least of `FACTORS` that would cover them: [W, H], [W, H, Q] -> [Q, factors + 1].

    A quantile that equals the median, as on a day when a shop is closed, cannot be moved, and so is not counted.
    """
    medians = forecasts[..., levels.index(MEDIAN)]
    counts = []
    for index in range(len(levels)):
        distances = forecasts[..., index] - medians
        is_counted = (distances != 0) & ~np.isnan(actual)
        needed = (actual - medians)[is_counted] / distances[is_counted]
        counts.append(np.bincount(np.searchsorted(FACTORS, needed), minlength=len(FACTORS) + 1))
    return np.array(counts)


def fit_factors(counts: np.ndarray, levels: Sequence[float]) -> tuple[float, ...]:
    """Choose each level's factor from the sum of `needed_factors` over the validation steps."""
    factors = []
    for level, level_counts in zip(levels, counts, strict=True):
        allowed_beyond = min(level, 1 - level) * level_counts.sum()
        beyond = level_counts.sum() - np.cumsum(level_counts[:-1])
        enough = FACTORS[beyond <= allowed_beyond]
        factors.append(1.0 if allowed_beyond < _MIN_VALUES_BEYOND else float(enough.min(initial=FACTORS[-1])))
    return tuple(factors)
