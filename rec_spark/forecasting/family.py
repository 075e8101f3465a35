"""Forecasters, as the stages see them."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST, Bundle, Weights
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.forecast import ForecastConfig
from rec_spark.config.series import Series
from rec_spark.datasets.inference_inputs import inference_input, open_input, production_rows
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.overlap import rows_as_ingested_for
from rec_spark.errors import RecSparkError
from rec_spark.family import CanForecast, Family, Interface
from rec_spark.features.fitted import Columns
from rec_spark.features.hashing import hash_keys
from rec_spark.forecasting.frames import STEPS_LEFT, map_series, series_inputs, series_key, with_steps_left
from rec_spark.forecasting.series import FILE_NAME, VALUES, OneSeries, SeriesSpec, split_series, steps_from
from rec_spark.forecasting.windows import ForecastMetrics, Panel
from rec_spark.lake import encoded_table
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.faults import short_spark_errors
from rec_spark.lake.inference import WorkerModel, sum_totals
from rec_spark.readers.packing import pack
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.parsing import require
from rec_spark.sources.wide import wide_to_long
from rec_spark.workspace.manifests import (
    Chart,
    EvaluationResults,
    FeatureReport,
    IngestManifest,
    PreparedData,
    PrepareManifest,
    SplitParameters,
    TrainManifest,
)
from rec_spark.workspace.model_copies import RegisteredModel

MAX_STEPS = 10_000_000
_PLOTTED = 6


class Forecasters(Family[ForecastConfig], CanForecast):
    EXTRA = "forecast"
    PREDICTOR = "rec_spark.forecasting.predictor:ForecastPredictor"
    PACKAGES = ("neuralforecast",)
    learner = "rec_spark.forecasting.learner:ForecastLearner"

    def prepare(
        self, ingested: IngestManifest, split: SplitParameters, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        series, rows = self.config.series, IngestedTables(self.context, ingested).rows()
        counted = rows.groupBy(as_text(rows, series.id).alias("name")).count()
        count, longest, name = counted.agg(F.count("*"), F.max("count"), F.max_by("name", "count")).collect()[0]
        if longest > MAX_STEPS:
            raise RecSparkError(f"The series {name} has {longest:,} rows, and the limit is {MAX_STEPS:,}.")
        spec, report = self._fit(rows)
        spec.write(storage.join(folder, FILE_NAME))
        encoded = map_series(rows, series, partial(_encode, spec), ["binary", "string", "long", "long"])
        packed = ingested.rows / count * len(spec.channels)
        table = encoded_table.write_encoded(
            encoded.toDF(VALUES, encoded_table.PARTITION, "order", "key"),
            self.context.table_to_write("encoded"),
            rows=2 * count,
            packed=packed,
        )
        sizes = {"train": count} | {split_name: count * bool(size) for split_name, size in series.held_out.items()}
        return PreparedData(table=table, rows=sizes, report=report)

    def measure(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundles: Mapping[str, Bundle]
    ) -> EvaluationResults:
        """The baseline repeats the last season."""
        series, rows = self.config.series, IngestedTables(self.context, ingested).rows()
        (first, bundle), *_ = bundles.items()
        names = _names(bundle)
        held = _HeldOut(WorkerModel(self.PREDICTOR, bundle, Runtime()), series, split_name, series.held_out[split_name])
        by_name = _metrics(rows, held, names)
        methods = {first: by_name[names[0]]} | (by_name if len(names) > 1 else {"baseline": by_name["baseline"]})
        return EvaluationResults(methods=methods, charts=self._charts(rows, held, names))

    def compare(
        self,
        ingested: IngestManifest,
        prepared: PrepareManifest,
        split_name: str,
        challenger: Bundle,
        champion: RegisteredModel,
    ) -> dict[str, dict[str, float]] | None:
        series, stored = self.config.series, IngestedTables(self.context, ingested)
        bundles = {"champion": champion.bundle(self.context), "model": challenger}
        steps = self._steps_new_to(champion, stored.rows(), split_name)
        if not steps:
            return None
        methods = {}
        for name, bundle in bundles.items():
            # Each model reads its own covariates, and forecasts the same steps with its own horizon.
            held_out = {"validation": series.held_out["validation"], "test": series.test, "season": series.season}
            model_series = _spec(bundle).series.model_copy(update=held_out)
            required_columns = self.config.model_copy(update={"series": model_series}).required_columns()
            rows = stored.rows(also=required_columns)
            require(rows, required_columns, source="the data")
            held = _HeldOut(WorkerModel(self.PREDICTOR, bundle, Runtime()), model_series, split_name, steps)
            methods[name] = _metrics(rows, held, _names(bundle))[_names(bundle)[0]]
        return methods

    def _steps_new_to(self, champion: RegisteredModel, rows: DataFrame, split_name: str) -> int:
        """Count the last steps of a held-out part that, in every series, come after the champion's training steps."""
        series, earlier = self.config.series, self.config.as_stored(champion.settings).series
        after = series.test if split_name == "validation" else 0
        held_out = with_steps_left(rows, series).where(
            F.col(STEPS_LEFT).between(after + 1, after + series.held_out[split_name])
        )
        steps = held_out.select(series_key(rows, series).alias("key"), column(series.time).alias("time"), STEPS_LEFT)

        def new_steps(seen: DataFrame) -> int:
            latest_seen = seen.agg(F.min(STEPS_LEFT)).collect()[0][0]
            return series.held_out[split_name] if latest_seen is None else latest_seen - after - 1

        try:
            with short_spark_errors(f"reading the rows of version {champion.version}"):
                old_rows = with_steps_left(rows_as_ingested_for(self.context, champion).rows(), earlier)
                trained = old_rows.where(F.col(STEPS_LEFT) > sum(earlier.held_out.values()))
                ends = trained.groupBy(series_key(trained, earlier).alias("key")).agg(
                    F.max(column(earlier.time)).alias("end")
                )
                return new_steps(steps.join(ends, "key", "inner").where(F.col("time") <= F.col("end")))
        except RecSparkError:
            if champion.lineage.newest is None or not series.has_dates:
                raise
            return new_steps(steps.where(F.unix_micros("time") <= champion.lineage.newest))

    def interface(self, trained: TrainManifest) -> Interface:
        series, names = self.config.series, list(trained.fits)
        time: dict[str | None, str] = {series.time: "datetime" if series.has_dates else "long"}
        forecasts = dict.fromkeys(["forecast", *(names if len(names) > 1 else ())], "double")
        example = _example(_spec(self.context.bundle(trained)))
        return Interface(series.columns, {series.id: None, **time, **forecasts}, example)

    def forecast(
        self, bundle: Bundle, runtime: Runtime, *, history: "str | DataFrame | None", future: "str | DataFrame | None"
    ) -> DataFrame:
        spec, names, model = _spec(bundle), _names(bundle), WorkerModel(self.PREDICTOR, bundle, runtime)
        series, required_columns = (
            spec.series,
            self.config.model_copy(update={"series": spec.series}).required_columns(),
        )
        if history is None:
            rows = production_rows(self.context, required_columns).select(*map(column, series.columns))
        else:
            rows = self._given(history, required_columns)
        if future is not None:
            ahead = self._given(
                future,
                [
                    required
                    for required in required_columns
                    if required.name in (series.id, series.time, *series.future)
                ],
            )
            ahead = ahead.withColumn(series.id, as_text(ahead, series.id).cast(rows.schema[series.id].dataType))
            rows = rows.unionByName(ahead, allowMissingColumns=True)
        columns = [series.id, series.time, "forecast", *(names if len(names) > 1 else ())]
        time = "date" if spec.whole_days else "timestamp_ntz" if series.has_dates else "long"
        types = [rows.schema[series.id].dataType.simpleString(), time, *["double"] * (len(columns) - 2)]
        made = map_series(rows, series, lambda own: model().next_steps(own), types)
        return (made.withColumn("r1", F.col("r1").cast("timestamp")) if time == "timestamp_ntz" else made).toDF(
            *columns
        )

    def _given(self, rows: "str | DataFrame", required_columns: list[RequiredColumn]) -> DataFrame:
        source = open_input(self.context, rows, required_columns)
        is_long = all(required.name in source.frame.columns for required in required_columns[:2])
        if self.config.wide_series and not is_long:
            source = wide_to_long(source, self.config.wide_series)
        return inference_input(self.context, source, required_columns).typed()

    def _fit(self, rows: DataFrame) -> tuple[SeriesSpec, tuple[FeatureReport, ...]]:
        series = self.config.series
        kinds = {series.target: "target"} | {
            name: key for key in ("future", "past", "static") for name in getattr(series, key)
        }
        finite = [F.when(F.abs(column(name)) < float("inf"), column(name)) for name in kinds]
        time = column(series.time)
        at_midnight = F.bool_and(time == F.date_trunc("day", time)) if series.has_dates else F.lit(False)
        is_training = F.col(STEPS_LEFT) > sum(series.held_out.values())
        moments = [
            F.struct(
                F.avg(F.when(is_training, value)),
                F.stddev_pop(F.when(is_training, value)),
                F.avg(value.isNull().cast("double")),
            )
            for value in finite
        ]
        whole_days, *found = with_steps_left(rows, series).agg(at_midnight, *moments).collect()[0]
        scaling = {name: (mean or 0, deviation or 1) for name, (mean, deviation, _) in zip(kinds, found, strict=True)}
        del scaling[series.target]
        report = [
            FeatureReport(name=name, kind=kinds[name], null_share=own[2])
            for name, own in zip(kinds, found, strict=True)
        ]
        is_daily = whole_days and str(series.frequency)[-1].isupper()
        return SeriesSpec(series=series, scaling=scaling, whole_days=is_daily), tuple(report)

    def _charts(self, rows: DataFrame, held: "_HeldOut", names: list[str]) -> tuple[Chart, ...]:
        series = self.config.series
        size, key = series.held_out[held.split_name], series_key(rows, series)
        chosen = [row[0] for row in rows.select(key.alias("key")).distinct().orderBy("key").limit(_PLOTTED).collect()]

        def draw(columns: Columns) -> list[pa.Array]:
            found, panel, forecasts = held(columns)
            charts = []
            for place, own in enumerate(found):
                actual = panel.values[panel.starts[place] :][: panel.lengths[place], 0][-size - 3 * series.horizon :]
                lines: dict[str, Any] = {"actual": (list(range(size - len(actual), size)), actual.tolist())}
                for name, values in zip(names, forecasts, strict=False):
                    lines[name] = (list(range(size)), values.reshape(len(found), -1)[place, :size].tolist())
                charts.append(
                    Chart(title=own.name, axes=("steps from the forecast's start", series.target), lines=lines)
                )
            return [pa.array([chart.model_dump_json() for chart in charts])]

        drawn = map_series(rows.where(key.isin(chosen)), series, draw, ["string"]).collect()
        return tuple(sorted((Chart.model_validate_json(row[0]) for row in drawn), key=lambda chart: chart.title))


@dataclass(frozen=True)
class _HeldOut:
    model: WorkerModel
    series: Series
    split_name: str
    steps: int
    """How many of the part's last steps are forecast."""

    def __call__(self, columns: Columns) -> tuple[list[OneSeries], Panel, list[np.ndarray]]:
        """The series up to the part's end, each network's forecasts of the part, and the seasonal naive one."""
        from rec_spark.forecasting.predictor import forecast

        model, series = self.model(), self.series
        found = list(split_series(model.spec, columns, least=_least(series), ahead=False))
        panel = Panel.of(
            [own.values[: len(own.values) - series.test * (self.split_name == "validation")] for own in found]
        )
        cuts = panel.held_out_cuts(self.steps, series.horizon)
        naive = panel.seasonal_naive(*cuts, season=series.season, horizon=series.horizon)
        return found, panel, [*(forecast(network, panel, *cuts) for network in model.networks.values()), naive]


def _metrics(rows: DataFrame, held: _HeldOut, names: list[str]) -> dict[str, dict[str, float]]:
    series, metrics = held.series, ForecastMetrics(held.steps, held.series.season)

    def add(totals: np.ndarray, columns: Columns, _: object) -> None:
        _, panel, forecasts = held(columns)
        for method_totals, method_forecasts in zip(totals, forecasts, strict=True):
            metrics.add(method_totals, panel, method_forecasts)

    shape = (len(names) + 1, metrics.size)
    totals = sum_totals(rows, series_inputs(series), add, shape=shape, list_key=series_key(rows, series))
    return dict(zip([*names, "baseline"], map(metrics.summarize, totals), strict=True))


def _spec(bundle: Bundle) -> SeriesSpec:
    return SeriesSpec.read(storage.join(bundle.features, FILE_NAME))


def _names(bundle: Bundle) -> list[str]:
    return [
        Weights.read(storage.join(folder, MANIFEST)).model["name"] for folder in (bundle.weights, *bundle.other_models)
    ]


def _least(series: Series) -> int:
    return sum(series.held_out.values()) + series.season + 1


def _encode(spec: SeriesSpec, columns: Columns) -> list[pa.Array]:
    """A row for each series and split, with all its steps up to that split's end."""
    series, rows = spec.series, []
    for own in split_series(spec, columns, least=_least(series), ahead=False):
        end, validation = len(own.values) - series.test, series.held_out["validation"]
        rows += [(own.name, "train", own.values[: end - validation])]
        rows += [(own.name, "validation", own.values[:end])] * bool(validation)
    names, parts, values = zip(*rows, strict=True)
    order = pa.array(hash_keys(pa.array(names), np.uint64(0)))
    return [pack(np.concatenate(values).ravel(), np.array([own.size for own in values])), pa.array(parts), order, order]


def _example(spec: SeriesSpec) -> dict[str, list[object]]:
    """A made-up series, since the registered model is to hold no real one."""
    series, known = spec.series, spec.series.season + 1
    count = known + series.horizon * bool(series.future)
    times = steps_from(series, np.array([np.datetime64("2024-01-01", "us") if series.has_dates else 1]), count)
    example: dict[str, list[object]] = {name: [spec.scaling.get(name, (1.0,))[0]] * count for name in series.columns}
    example[series.target][known:] = [None] * (count - known)
    return example | {
        series.id: ["example"] * count,
        series.time: [str(own) if series.has_dates else int(own) for own in times],
    }
