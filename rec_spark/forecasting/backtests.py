"""Forecast the held-out steps from each origin on Spark, and let the validation steps choose the method."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.config.series import BASELINES, Series
from rec_spark.features.fitted import Columns
from rec_spark.forecasting.baselines import BASELINE_TITLES, baseline_history
from rec_spark.forecasting.frames import series_inputs, series_key
from rec_spark.forecasting.metrics import ForecastMetrics
from rec_spark.forecasting.rows import SeriesRows
from rec_spark.forecasting.selection import (
    FACTORS,
    FILE_NAME,
    Selection,
    fit_factors,
    needed_factors,
    network_names,
    selection_of,
)
from rec_spark.forecasting.series import in_batches, split_series
from rec_spark.forecasting.windows import Panel
from rec_spark.lake.inference import WorkerModel, sum_totals
from rec_spark.metrics.definitions import Metric
from rec_spark.serving.runtime import Runtime
from rec_spark.terminal import say, show_table, warn

FORECAST_PREDICTOR = "rec_spark.forecasting.predictor:ForecastPredictor"
# About how many numbers the metrics make of one forecast.
_NUMBERS_PER_FORECAST = 4


@dataclass(frozen=True)
class Backtest:
    """Forecasts the last steps of a held-out split. It is sent to Spark's workers."""

    bundle: Bundle
    series: Series
    """The model's own columns and horizon."""
    split: Series
    """The settings that say which series and which of their steps are held out."""
    split_name: str
    step_count: int
    """How many of the split's last steps are forecast."""
    newest: int | None

    @classmethod
    def of_split(cls, bundle: Bundle, series: Series, split_name: str, rows: SeriesRows) -> "Backtest":
        return cls(bundle, series, series, split_name, series.held_out[split_name], rows.newest)

    @property
    def metrics(self) -> ForecastMetrics:
        return ForecastMetrics(self.series, self.step_count, has_coverage=self.split_name == "test")

    @property
    def predictor(self) -> WorkerModel:
        return WorkerModel(FORECAST_PREDICTOR, self.bundle, Runtime(), has_light_imports=False)

    def panels(self, columns: Columns) -> Iterator[tuple[list[str], Panel]]:
        """Yield the names and the steps of the series that are held out, up to the split's end."""
        series = self.series
        spec = self.predictor().spec.model_copy(update={"series": series})
        all_series = split_series(spec, columns, ahead=False, newest=self.newest)
        held_out = (one_series for one_series in all_series if one_series.is_held_out(self.split))
        later_steps = steps_after(self.split, self.split_name)
        numbers_per_origin = baseline_history(series) + _NUMBERS_PER_FORECAST * series.horizon * len(series.levels)
        for batch in in_batches(held_out, numbers_each=len(self.metrics.offsets) * numbers_per_origin):
            steps = [one_series.values[: len(one_series.values) - later_steps] for one_series in batch]
            yield [one_series.name for one_series in batch], Panel.of(steps)

    def totals(
        self,
        rows: SeriesRows,
        methods: Sequence[str],
        add: Callable[[np.ndarray, list[str], Panel, np.ndarray], None],
        size: int,
    ) -> dict[str, np.ndarray]:
        """Return each method's totals, of this `size`, to which `add` adds the forecasts of some named series."""

        def add_rows(totals: np.ndarray, columns: Columns, _: object) -> None:
            for names, panel in self.panels(columns):
                for method, method_totals in zip(methods, totals, strict=True):
                    forecasts = self.predictor().quantiles(method, panel, self.metrics.cuts(panel))
                    add(method_totals, names, panel, forecasts)

        key = series_key(rows.frame, self.series)
        inputs, workers = series_inputs(self.series), self.predictor.workers(rows.frame.sparkSession)
        totals = sum_totals(rows.frame, inputs, add_rows, shape=(len(methods), size), workers=workers, list_key=key)
        return dict(zip(methods, totals, strict=True))

    def metric_totals(self, rows: SeriesRows, methods: Sequence[str], *, series_count: int) -> dict[str, np.ndarray]:
        """Return totals that also give confidence intervals. `series_count` is the number of held-out series."""
        metrics = self.metrics

        def add(totals: np.ndarray, names: list[str], panel: Panel, forecasts: np.ndarray) -> None:
            metrics.add(totals, panel, forecasts, metrics.jackknife_groups(names, series_count))

        return self.totals(rows, methods, add, metrics.size + metrics.jackknife_size)


def steps_after(series: Series, split_name: str) -> int:
    """Count the steps of each series that follow a held-out split."""
    return series.held_out["test"] if split_name == "validation" else 0


def select(rows: SeriesRows, series: Series, bundle: Bundle, monitor: Metric, *, folder: str, scratch: str) -> None:
    """Calibrate every method's quantiles, let the baselines compete with the best network, and store the result."""
    backtest = Backtest.of_split(bundle, series, "validation", rows)
    networks = network_names(bundle)
    selection = Selection(factors=_fit_calibration(rows, backtest, [*networks, *BASELINES]) if series.quantiles else {})
    if series.fallback:
        # A worker keeps a model that it has loaded, so the calibration without the choice has a folder of its own.
        selection.write(storage.join(scratch, FILE_NAME))
        backtest = replace(backtest, bundle=bundle.model_copy(update={"selection": scratch}))
        selection = selection.model_copy(update={"baseline": _better_baseline(rows, backtest, networks[0], monitor)})
    selection.write(storage.join(folder, FILE_NAME))


def calibrate_on_latest_steps(rows: SeriesRows, series: Series, bundle: Bundle, *, folder: str) -> None:
    """Store the bundle's choice of a method, calibrated on as many steps as before, which now end with the test's."""
    uncalibrated = bundle.model_copy(update={"selection": None})
    backtest = Backtest(uncalibrated, series, series, "test", series.held_out["validation"], rows.newest)
    factors = _fit_calibration(rows, backtest, [*network_names(bundle), *BASELINES])
    selection_of(bundle).model_copy(update={"factors": factors}).write(storage.join(folder, FILE_NAME))


def _fit_calibration(rows: SeriesRows, backtest: Backtest, methods: list[str]) -> dict[str, tuple[float, ...]]:
    levels, horizon = backtest.series.levels, backtest.series.horizon

    def add(totals: np.ndarray, _: list[str], panel: Panel, forecasts: np.ndarray) -> None:
        totals += needed_factors(panel.targets(backtest.metrics.cuts(panel), 0, horizon), forecasts, levels).ravel()

    totals = backtest.totals(rows, methods, add, len(levels) * (len(FACTORS) + 1))
    return {method: fit_factors(counts.reshape(len(levels), -1), levels) for method, counts in totals.items()}


def _better_baseline(rows: SeriesRows, backtest: Backtest, network: str, monitor: Metric) -> str | None:
    def add(totals: np.ndarray, _: list[str], panel: Panel, forecasts: np.ndarray) -> None:
        backtest.metrics.add(totals, panel, forecasts)

    totals = backtest.totals(rows, [network, *BASELINES], add, backtest.metrics.size)
    values = {method: backtest.metrics.summarize(totals[method]).get(monitor.name) for method in totals}
    defined = {method: value for method, value in values.items() if value is not None}
    if network not in defined:
        return None
    origins = len(backtest.metrics.offsets)
    show_table([f"validation, {origins} origin(s)", *defined], [[monitor.name, *defined.values()]])
    # Of equal values, `max` takes the first, which is the network's.
    best = max(defined, key=lambda method: monitor.merit(defined[method]))
    if best == network:
        say(f"{network} does better than the baselines on validation, so it gives the forecasts.")
        return None
    warn(
        f"The forecasts will be {BASELINE_TITLES[best]}, whose {monitor.name} on validation is {defined[best]:.4f}, "
        f"while that of {network} is {defined[network]:.4f}. To use {network} anyway, set series.fallback to false."
    )
    return best
