"""Compare a forecaster with the champion, on the held-out steps that neither trained on."""

from dataclasses import replace

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.forecast import ForecastConfig
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.overlap import rows_as_ingested_for
from rec_spark.errors import RecSparkError
from rec_spark.forecasting.backtests import Backtest, steps_after
from rec_spark.forecasting.extents import series_extents
from rec_spark.forecasting.inputs import covered_until, ingested_rows
from rec_spark.forecasting.rows import series_rows
from rec_spark.forecasting.selection import network_names, selection_of
from rec_spark.forecasting.spec import SeriesSpec, spec_of
from rec_spark.lake.columns import as_text
from rec_spark.lake.faults import short_spark_errors
from rec_spark.workspace.manifests import EvaluationResults
from rec_spark.workspace.model_copies import RegisteredModel

# Both models must see the same steps, and be measured from the same origins and on the same scale.
_SHARED_KEYS = ("season", "gaps", "aggregate", "stride")


def compare_with_champion(
    tables: IngestedTables,
    config: ForecastConfig,
    split_name: str,
    challenger: Bundle,
    champion: RegisteredModel,
    *,
    series_count: int,
) -> EvaluationResults | None:
    """Return the metrics of `champion` and `model`, or None if every held-out step was trained on."""
    bundles = {"model": challenger, "champion": champion.bundle(tables.context)}
    specs = {name: spec_of(bundle) for name, bundle in bundles.items()}
    split = specs["model"].series
    if split.quantiles != specs["champion"].series.quantiles and config.gate_metric.name == "wql":
        raise RecSparkError("it has other series.quantiles. Set mlflow.gate.metric to a metric of the median")
    step_count, left_out = _steps_new_to(champion, specs["champion"], tables, specs["model"], split_name)
    if not step_count:
        return None

    methods, replicates = {}, {}
    for method_name, bundle in bundles.items():
        # Each model reads its own covariates, and forecasts the same steps with its own horizon.
        series = specs[method_name].series.model_copy(update={key: getattr(split, key) for key in _SHARED_KEYS})
        rows = ingested_rows(tables, config, specs["model"].model_copy(update={"series": series}))
        is_left_out = as_text(rows.frame, series.id) == F.col("_rec_spark_name")
        rows = replace(rows, frame=rows.frame.join(left_out.toDF("_rec_spark_name"), is_left_out, "left_anti"))
        backtest = Backtest(bundle, series, split, split_name, step_count, rows.newest)
        chosen = selection_of(bundle).baseline or network_names(bundle)[0]
        totals = backtest.metric_totals(rows, [chosen], series_count=series_count)[chosen]
        methods[method_name] = backtest.metrics.summarize(totals)
        replicates[method_name] = backtest.metrics.replicates(totals)
    return EvaluationResults.with_intervals(methods, replicates)


def _steps_new_to(
    champion: RegisteredModel, champion_spec: SeriesSpec, tables: IngestedTables, spec: SeriesSpec, split_name: str
) -> tuple[int, DataFrame]:
    """Count the last steps of a held-out split that, in every series, come after the champion's training steps.

    A series that was too short for the champion to hold out would leave no such step, so it is not compared. The names
    of those series are returned too.
    """
    split_size = spec.series.held_out[split_name]
    first_step = -split_size - steps_after(spec.series, split_name)
    extents = _extents(tables, spec).where(F.array_size("held_out_times") > 0)
    held_out = extents.select("name", F.slice("held_out_times", first_step, split_size).alias("times"))

    def count_steps_after(training_ends: DataFrame) -> int:
        new_steps = F.array_size(F.filter("times", lambda time: time > F.col("training_end")))
        fewest = training_ends.agg(F.min(new_steps)).collect()[0][0]
        return split_size if fewest is None else fewest

    try:
        with short_spark_errors(f"reading the rows of version {champion.version}"):
            trained = _extents(rows_as_ingested_for(tables.context, champion), champion_spec)
            was_short = (F.array_size("held_out_times") == 0) & F.lit(any(champion_spec.series.held_out.values()))
            ends = trained.where(~was_short).select("name", "training_end")
            return count_steps_after(held_out.join(ends, "name", "inner")), trained.where(was_short).select("name")
    except RecSparkError:
        # The champion's rows cannot be read, so fall back on the newest time that its lineage records.
        if champion.lineage.newest is None or not spec.series.has_dates:
            raise
        ends = held_out.withColumn("training_end", F.lit(champion.lineage.newest))
        return count_steps_after(ends), held_out.select("name").limit(0)


def _extents(tables: IngestedTables, spec: SeriesSpec) -> DataFrame:
    rows = series_rows(tables.rows(), spec, covered_until=covered_until(tables.ingested))
    return series_extents(rows.frame, spec, newest=rows.newest)
