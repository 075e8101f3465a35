"""The simple methods that a network must beat. Each forecasts windows, as [W, H, Q], from their series' own past."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from rec_spark.config.series import MEDIAN, SEASONAL_NAIVE, SEASONAL_QUANTILES, Series
from rec_spark.forecasting.windows import Cuts, Panel

# For daily data this is a quarter of a year: enough values for a quantile, and recent enough to share a level.
_SEASONS = 13


def seasonal_naive(series: Series, panel: Panel, cuts: Cuts) -> np.ndarray:
    """Repeat the latest value of each step of the season. The quantiles add the spread of that method's past errors."""
    seasons = _past_seasons(series, panel, cuts)
    latest_known = (~np.isnan(seasons[:, :, ::-1])).argmax(axis=2)
    latest = np.take_along_axis(seasons[:, :, ::-1], latest_known[:, :, None], axis=2)
    errors = np.diff(seasons, axis=2).reshape(len(seasons), 1, -1)
    spread = np.nan_to_num(_quantiles(errors, series.levels) - _quantiles(errors, [MEDIAN]))
    return _over_horizon(series, seasons, latest + spread)


def seasonal_quantiles(series: Series, panel: Panel, cuts: Cuts) -> np.ndarray:
    """Give each step of the season, such as each weekday, the quantiles of its own recent values."""
    seasons = _past_seasons(series, panel, cuts)
    return _over_horizon(series, seasons, _quantiles(seasons, series.levels))


def flat(series: Series, panel: Panel, cuts: Cuts) -> np.ndarray:
    """Give every step the quantiles of all the recent values, which is the best forecast of pure noise."""
    quantiles = _quantiles(panel.targets(cuts, baseline_history(series), 0)[:, None], series.levels)
    return np.nan_to_num(quantiles).repeat(series.horizon, axis=1)


# No model in `models` can have this name.
FLAT = "_flat"
BASELINE_METHODS: dict[str, Callable[[Series, Panel, Cuts], np.ndarray]] = {
    SEASONAL_NAIVE: seasonal_naive,
    SEASONAL_QUANTILES: seasonal_quantiles,
    FLAT: flat,
}
BASELINE_TITLES = {SEASONAL_NAIVE: "the seasonal naive forecast", SEASONAL_QUANTILES: "each season's own quantiles"}


def baseline_history(series: Series) -> int:
    """Return the number of past steps that the baselines read."""
    return series.season * max(_SEASONS, math.ceil(2 * series.horizon / series.season))


def _past_seasons(series: Series, panel: Panel, cuts: Cuts) -> np.ndarray:
    """Return the recent targets as [W, step of the season, season], with the oldest season first."""
    targets = panel.targets(cuts, baseline_history(series), 0)
    return targets.reshape(len(targets), -1, series.season).swapaxes(1, 2)


def _over_horizon(series: Series, seasons: np.ndarray, forecasts: np.ndarray) -> np.ndarray:
    """Repeat one season's forecasts. A step of the season that was never seen gets the quantiles of all the steps."""
    if np.isnan(forecasts).any():
        overall = np.nan_to_num(_quantiles(seasons.reshape(len(seasons), 1, -1), series.levels))
        forecasts = np.where(np.isnan(forecasts), overall, forecasts)
    return forecasts[:, np.arange(series.horizon) % series.season]


def _quantiles(values: np.ndarray, levels: Sequence[float]) -> np.ndarray:
    """Return what `np.nanquantile` does along the last axis, which it would do in a Python loop."""
    ordered = np.sort(values, axis=-1)
    positions = np.maximum((~np.isnan(values)).sum(axis=-1, keepdims=True) - 1, 0) * np.array(levels)
    below = np.take_along_axis(ordered, np.floor(positions).astype(int), axis=-1)
    above = np.take_along_axis(ordered, np.ceil(positions).astype(int), axis=-1)
    return below + (above - below) * (positions % 1)
