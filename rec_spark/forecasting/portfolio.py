"""`auto` for forecasts: each method forecasts a sample of the validation windows once, and the driver blends those.

Shapes use W for the windows, H for the horizon and Q for the quantiles.
"""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from importlib.util import find_spec

import numpy as np

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.config.forecast import ForecastConfig
from rec_spark.config.model import UNTRAINED_FORECASTERS
from rec_spark.config.series import SEASONAL_NAIVE
from rec_spark.features.encoder import columns_of
from rec_spark.forecasting.backtests import Backtest
from rec_spark.forecasting.chronos import copy_pretrained
from rec_spark.forecasting.frames import series_inputs, series_key
from rec_spark.forecasting.rows import SeriesRows
from rec_spark.forecasting.selection import (
    BLEND,
    CHRONOS,
    FILE_NAME,
    Selection,
    calibrated,
    fit_factors,
    needed_factors,
)
from rec_spark.forecasting.spec import spec_of
from rec_spark.forecasting.windows import Cuts, Panel
from rec_spark.lake.arrow import with_positional_names
from rec_spark.lake.spark_versions import to_arrow_table
from rec_spark.metrics.definitions import Metric
from rec_spark.serving.runtime import Runtime
from rec_spark.workspace.contest import Blended, Contest
from rec_spark.workspace.manifests import PrepareManifest

_MOST_WINDOWS = 900
_MOST_SERIES_FOR_CHRONOS = 20_000
_ROUNDS = 6
_METHODS = {"seasonal_naive": SEASONAL_NAIVE}


@dataclass(frozen=True, eq=False)
class SampledBacktest:
    backtest: Backtest
    panel: Panel
    metric: Metric

    @classmethod
    def of(cls, backtest: Backtest, rows: SeriesRows, metric: Metric) -> "SampledBacktest | None":
        """Return None if no series is held out."""
        key, inputs = series_key(rows.frame, backtest.series), series_inputs(backtest.series)
        count = max(_MOST_WINDOWS // len(backtest.metrics.offsets), 1)
        keys = [
            row["key"] for row in rows.frame.select(key.alias("key")).distinct().orderBy("key").limit(count).collect()
        ]
        sample = with_positional_names(rows.frame.where(key.isin(keys)).orderBy(key), inputs.values())
        table = to_arrow_table(sample).combine_chunks()
        panels = [
            panel for batch in table.to_batches() for _, panel in backtest.panels(columns_of(batch, list(inputs)))
        ]
        series = [steps for panel in panels for steps in np.split(panel.values, panel.starts[1:])]
        return cls(backtest, Panel.of(series), metric) if series else None

    @cached_property
    def cuts(self) -> Cuts:
        return self.backtest.metrics.cuts(self.panel)

    def factors(self, forecasts: np.ndarray) -> tuple[float, ...]:
        series = self.backtest.series
        actual = self.panel.targets(self.cuts, 0, series.horizon)
        return fit_factors(needed_factors(actual, forecasts, series.levels), series.levels)

    def figure(self, forecasts: np.ndarray, is_kept: np.ndarray | None = None) -> float:
        """Measure the calibrated forecasts of the series of a mask, or of all."""
        panel, metrics, series = self.panel, self.backtest.metrics, self.backtest.series
        if series.quantiles:
            forecasts = panel.bounded(self.cuts, calibrated(forecasts, series.levels, self.factors(forecasts)))
        if is_kept is not None:
            forecasts = forecasts[is_kept[self.cuts.series_indices]]
            panel = Panel(panel.values[np.repeat(is_kept, panel.lengths)], panel.lengths[is_kept])
        totals = np.zeros(metrics.size)
        metrics.add(totals, panel, forecasts)
        return metrics.summarize(totals).get(self.metric.name, math.nan)

    def merit(self, forecasts: np.ndarray, is_kept: np.ndarray | None = None) -> float:
        return float(np.nan_to_num(self.metric.merit(self.figure(forecasts, is_kept)), nan=-np.inf))

    def weights(self, forecasts: Mapping[str, np.ndarray], is_kept: np.ndarray | None = None) -> dict[str, float]:
        """Add to a mean, one at a time, the method that improves it most (Caruana and others, 2004)."""
        chosen: list[str] = []
        rounds = []
        for _ in range(_ROUNDS):
            merits = {
                name: self.merit(np.mean([forecasts[each] for each in (*chosen, name)], axis=0), is_kept)
                for name in forecasts
            }
            chosen = [*chosen, max(merits, key=merits.__getitem__)]
            rounds.append((merits[chosen[-1]], chosen))
        _, best = max(rounds, key=lambda each: each[0])
        return {name: best.count(name) / len(best) for name in dict.fromkeys(best)}

    def choose(self, forecasts: Mapping[str, np.ndarray]) -> tuple[dict[str, float], float | None]:
        """Return the blend if it beats the best method on series that did not fit it, and its figure on those."""
        best = max(forecasts, key=lambda name: self.merit(forecasts[name]))
        folds = np.arange(len(self.panel.lengths)) % 2
        if len(forecasts) == 1 or not folds.any():
            return {best: 1.0}, None
        halves = [_blended(forecasts, self.weights(forecasts, folds != fold)) for fold in (0, 1)]
        held_out = np.where((folds == 0)[self.cuts.series_indices, None, None], halves[0], halves[1])
        is_better = self.merit(held_out) > self.merit(forecasts[best])
        return self.weights(forecasts) if is_better else {best: 1.0}, self.figure(held_out)


def blend_forecasts(config: ForecastConfig, prepared: PrepareManifest, rows: SeriesRows, contest: Contest) -> Blended:
    options, series = config.portfolio, spec_of(contest.without_network).series
    assert options is not None
    bundle = contest.without_network
    backtest = Backtest.of_split(bundle, series, "validation", rows)
    sample = SampledBacktest.of(backtest, rows, config.monitor) if prepared.rows["validation"] else None
    forecasts: dict[str, np.ndarray] = {}
    names = {name: _METHODS.get(name, name) for name in (*UNTRAINED_FORECASTERS, options.network)}
    Selection().write(storage.join(contest.folder, FILE_NAME))

    def attempt(name: str) -> tuple[float, float]:
        from rec_spark.forecasting.predictor import ForecastPredictor

        own = (
            contest.train_network()
            if name == options.network
            else bundle.model_copy(update={"selection": contest.folder})
        )
        if name == CHRONOS:
            copy_pretrained(options.pretrained, storage.join(contest.folder, CHRONOS))
        if sample is None:
            forecasts[names[name]] = np.empty(0)
            return math.nan, 0.0
        predictor, started = ForecastPredictor(own, Runtime()), time.perf_counter()
        forecasts[names[name]] = predictor.uncalibrated(names[name], sample.panel, sample.cuts)
        return sample.figure(forecasts[names[name]]), (time.perf_counter() - started) / len(sample.cuts.steps)

    for name in (name for name in names if name in (options.named_members or names)):
        unsuited = None
        if name == CHRONOS and find_spec("chronos") is None:
            unsuited = "Chronos is not installed. It comes with rec_spark's `chronos` extra"
        elif name == CHRONOS and not options.named_members and prepared.rows["train"] > _MOST_SERIES_FOR_CHRONOS:
            unsuited = (
                f"it is slow for more than {_MOST_SERIES_FOR_CHRONOS:,} series. To try it, name it in model.members"
            )
        contest.attempt(name, partial(attempt, name), config.monitor.name, unsuited=unsuited)
    contest.require_any()
    weights, blend_figure = sample.choose(forecasts) if sample else ({list(forecasts)[-1]: 1.0}, None)
    chosen = BLEND if len(weights) > 1 else next(iter(weights))
    factors = {}
    if sample and series.quantiles:
        factors = {
            name: sample.factors(each) for name, each in (forecasts | {chosen: _blended(forecasts, weights)}).items()
        }
    if CHRONOS not in weights:
        storage.remove(storage.join(contest.folder, CHRONOS))
    selection = Selection(baseline=None if chosen == options.network else chosen, weights=weights, factors=factors)
    selection.write(storage.join(contest.folder, FILE_NAME))
    shares = {name: weights[method] for name, method in names.items() if method in weights}
    return Blended(contest.leaderboard(config.monitor.name, shares, blend_figure), options.network in weights)


def calibrate_blend_on_latest_steps(rows: SeriesRows, bundle: Bundle, metric: Metric, *, folder: str) -> None:
    """Store the bundle's choice, calibrated on a sample of windows like validation's, which end with the test steps."""
    from rec_spark.forecasting.predictor import ForecastPredictor

    predictor, series = ForecastPredictor(bundle, Runtime()), spec_of(bundle).series
    selection = predictor.selection
    backtest = Backtest(bundle, series, series, "test", series.held_out["validation"], rows.newest)
    if sample := SampledBacktest.of(backtest, rows, metric):
        chosen = selection.baseline or next(iter(predictor.networks))
        factors = sample.factors(predictor.uncalibrated(chosen, sample.panel, sample.cuts))
        selection = selection.model_copy(update={"factors": selection.factors | {chosen: factors}})
    if CHRONOS in selection.weights:
        storage.copy_folder(storage.join(str(bundle.selection), CHRONOS), storage.join(folder, CHRONOS))
    selection.write(storage.join(folder, FILE_NAME))


def _blended(forecasts: Mapping[str, np.ndarray], weights: Mapping[str, float]) -> np.ndarray:
    return np.sum([weight * forecasts[name] for name, weight in weights.items()], axis=0)
