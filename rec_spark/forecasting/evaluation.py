"""Measure forecasters on each series' held-out steps, beside the seasonal naive forecast or the champion."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.forecast import ForecastConfig
from rec_spark.config.series import Series
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.overlap import rows_as_ingested_for
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns
from rec_spark.forecasting.frames import STEPS_LEFT, map_series, series_inputs, series_key, with_steps_left
from rec_spark.forecasting.series import OneSeries, min_length_to_train, model_names, spec_of, split_series
from rec_spark.forecasting.windows import ForecastMetrics, Panel
from rec_spark.lake.columns import column
from rec_spark.lake.faults import short_spark_errors
from rec_spark.lake.inference import WorkerModel, sum_totals
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.parsing import require
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import Chart, EvaluationResults, IngestManifest
from rec_spark.workspace.model_copies import RegisteredModel

FORECAST_PREDICTOR = "rec_spark.forecasting.predictor:ForecastPredictor"
_PLOTTED_SERIES = 6
# A chart shows this many horizons of history before the forecast starts.
_PLOTTED_HORIZONS = 3


@dataclass(frozen=True)
class _Backtest:
    """Forecasts the last steps of a held-out split, on a Spark worker."""

    model: WorkerModel
    series: Series
    split_name: str
    step_count: int
    """How many of the split's last steps are forecast."""

    def run(self, columns: Columns) -> tuple[list[OneSeries], Panel, list[np.ndarray]]:
        """Return the series, their panel up to the split's end, and the forecasts of each network and the baseline."""
        # The predictor imports torch, which the driver does without.
        from rec_spark.forecasting.predictor import forecast

        model = self.model()
        series = self.series
        all_series = list(split_series(model.spec, columns, min_length=min_length_to_train(series), ahead=False))
        later_steps = _steps_after(series, self.split_name)
        panel = Panel.of([one_series.values[: len(one_series.values) - later_steps] for one_series in all_series])
        series_indices, cuts = panel.held_out_cuts(self.step_count, series.horizon)
        forecasts = [forecast(network, panel, series_indices, cuts) for network in model.networks.values()]
        forecasts.append(panel.seasonal_naive(series_indices, cuts, season=series.season, horizon=series.horizon))
        return all_series, panel, forecasts


def measure_with_baseline(
    rows: DataFrame, series: Series, split_name: str, bundles: Mapping[str, Bundle]
) -> EvaluationResults:
    """Measure the first bundle's networks, and a baseline that repeats the last season."""
    method_name, bundle = next(iter(bundles.items()))
    names = model_names(bundle)
    model = WorkerModel(FORECAST_PREDICTOR, bundle, Runtime())
    backtest = _Backtest(model, series, split_name, series.held_out[split_name])
    metrics_by_name = _metrics(rows, backtest, names)

    methods = {method_name: metrics_by_name[names[0]]}
    if len(names) > 1:
        methods |= metrics_by_name
    else:
        methods["baseline"] = metrics_by_name["baseline"]
    return EvaluationResults(methods=methods, charts=_charts(rows, backtest, names))


def compare_with_champion(
    context: Context,
    config: ForecastConfig,
    ingested: IngestManifest,
    split_name: str,
    challenger: Bundle,
    champion: RegisteredModel,
) -> dict[str, dict[str, float]] | None:
    """Measure both models on the held-out steps that neither trained on, or return None if there are none."""
    series = config.series
    tables = IngestedTables(context, ingested)
    bundles = {"champion": champion.bundle(context), "model": challenger}
    step_count = _count_steps_new_to(champion, context, config, tables.rows(), split_name)
    if not step_count:
        return None

    # Each model reads its own covariates, and forecasts the same steps with its own horizon.
    shared_settings = {"validation": series.held_out["validation"], "test": series.test, "season": series.season}
    methods = {}
    for method_name, bundle in bundles.items():
        model_series = spec_of(bundle).series.model_copy(update=shared_settings)
        required_columns = config.model_copy(update={"series": model_series}).required_columns()
        rows = tables.rows(also=required_columns)
        require(rows, required_columns, source="the data")
        backtest = _Backtest(WorkerModel(FORECAST_PREDICTOR, bundle, Runtime()), model_series, split_name, step_count)
        names = model_names(bundle)
        methods[method_name] = _metrics(rows, backtest, names)[names[0]]
    return methods


def _steps_after(series: Series, split_name: str) -> int:
    """Count the steps of each series that follow a held-out split."""
    return series.test if split_name == "validation" else 0


def _count_steps_new_to(
    champion: RegisteredModel, context: Context, config: ForecastConfig, rows: DataFrame, split_name: str
) -> int:
    """Count the last steps of a held-out split that, in every series, come after the champion's training steps."""
    series = config.series
    champion_series = config.as_stored(champion.settings).series
    split_size = series.held_out[split_name]
    later_steps = _steps_after(series, split_name)
    in_split = F.col(STEPS_LEFT).between(later_steps + 1, later_steps + split_size)
    held_out = with_steps_left(rows, series).where(in_split)
    steps = held_out.select(series_key(rows, series).alias("key"), column(series.time).alias("time"), STEPS_LEFT)

    def count_steps_after(seen_steps: DataFrame) -> int:
        fewest_steps_left = seen_steps.agg(F.min(STEPS_LEFT)).collect()[0][0]
        return split_size if fewest_steps_left is None else fewest_steps_left - later_steps - 1

    try:
        with short_spark_errors(f"reading the rows of version {champion.version}"):
            champion_rows = with_steps_left(rows_as_ingested_for(context, champion).rows(), champion_series)
            untrained_steps = 0 if champion.lineage.split.trains_on_all else sum(champion_series.held_out.values())
            training = champion_rows.where(F.col(STEPS_LEFT) > untrained_steps)
            by_series = training.groupBy(series_key(training, champion_series).alias("key"))
            training_ends = by_series.agg(F.max(column(champion_series.time)).alias("end"))
            return count_steps_after(steps.join(training_ends, "key", "inner").where(F.col("time") <= F.col("end")))
    except RecSparkError:
        # The champion's rows cannot be read, so fall back on the newest time that its lineage records.
        if champion.lineage.newest is None or not series.has_dates:
            raise
        return count_steps_after(steps.where(F.unix_micros("time") <= champion.lineage.newest))


def _metrics(rows: DataFrame, backtest: _Backtest, names: list[str]) -> dict[str, dict[str, float]]:
    """Return the metrics of each named network, and of `baseline`."""
    series = backtest.series
    metrics = ForecastMetrics(backtest.step_count, series.season)
    method_names = [*names, "baseline"]

    def add(totals: np.ndarray, columns: Columns, _: object) -> None:
        _, panel, forecasts = backtest.run(columns)
        for method_totals, method_forecasts in zip(totals, forecasts, strict=True):
            metrics.add(method_totals, panel, method_forecasts)

    shape = (len(method_names), metrics.size)
    totals = sum_totals(rows, series_inputs(series), add, shape=shape, list_key=series_key(rows, series))
    return dict(zip(method_names, map(metrics.summarize, totals), strict=True))


def _charts(rows: DataFrame, backtest: _Backtest, names: list[str]) -> tuple[Chart, ...]:
    """Chart the actual values and each network's forecasts for a few series."""
    series = backtest.series
    split_size = series.held_out[backtest.split_name]
    plotted_length = split_size + _PLOTTED_HORIZONS * series.horizon
    axes = ("steps from the forecast's start", series.target)
    key = series_key(rows, series)
    first_keys = rows.select(key.alias("key")).distinct().orderBy("key").limit(_PLOTTED_SERIES)
    plotted_keys = [row["key"] for row in first_keys.collect()]

    def draw(columns: Columns) -> list[pa.Array]:
        all_series, panel, forecasts = backtest.run(columns)
        charts = []
        for index, one_series in enumerate(all_series):
            start = panel.starts[index]
            actual = panel.values[start : start + panel.lengths[index], 0][-plotted_length:]
            lines: dict[str, Any] = {"actual": (list(range(split_size - len(actual), split_size)), actual.tolist())}
            # The baseline's forecasts come last and have no name, so they are not drawn.
            for name, network_forecasts in zip(names, forecasts, strict=False):
                predicted = network_forecasts.reshape(len(all_series), -1)[index, :split_size]
                lines[name] = (list(range(split_size)), predicted.tolist())
            charts.append(Chart(title=one_series.name, axes=axes, lines=lines))
        return [pa.array([chart.model_dump_json() for chart in charts])]

    serialized = map_series(rows.where(key.isin(plotted_keys)), series, draw, ["string"]).collect()
    charts = [Chart.model_validate_json(chart_json) for (chart_json,) in serialized]
    return tuple(sorted(charts, key=lambda chart: chart.title))
