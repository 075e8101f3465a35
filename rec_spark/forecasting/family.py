"""The forecasting family, which connects the stages to forecasters."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from pyspark.sql import DataFrame

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.config.forecast import ForecastConfig
from rec_spark.config.root import Variant
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.family import CanForecast, Family, Interface
from rec_spark.forecasting.backtests import FORECAST_PREDICTOR, calibrate_on_latest_steps, select
from rec_spark.forecasting.calendar import steps_from
from rec_spark.forecasting.champion import compare_with_champion
from rec_spark.forecasting.defaults import data_variants
from rec_spark.forecasting.evaluation import measure_with_baselines
from rec_spark.forecasting.frames import map_series, time_type
from rec_spark.forecasting.inputs import ingested_rows, rows_to_forecast_from
from rec_spark.forecasting.portfolio import blend_forecasts, calibrate_blend_on_latest_steps
from rec_spark.forecasting.preparation import prepare
from rec_spark.forecasting.selection import CHRONOS, network_names, selection_of
from rec_spark.forecasting.spec import FILE_NAME, SeriesSpec, spec_of
from rec_spark.lake.inference import WorkerModel
from rec_spark.serving.runtime import Runtime
from rec_spark.workspace.contest import Blended, Contest
from rec_spark.workspace.manifests import (
    EvaluationResults,
    IngestManifest,
    PreparedData,
    PrepareManifest,
    SplitParameters,
    TrainedModel,
)
from rec_spark.workspace.model_copies import RegisteredModel


class Forecasters(Family[ForecastConfig], CanForecast):
    EXTRA = "forecast"
    PREDICTOR = FORECAST_PREDICTOR
    PACKAGES = ("neuralforecast",)
    learner = "rec_spark.forecasting.learner:ForecastLearner"

    def prepare(
        self, ingested: IngestManifest, split: SplitParameters, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        return prepare(IngestedTables(self.context, ingested), self.config, folder=folder)

    def prepare_refit(
        self, ingested: IngestManifest, prepared: PrepareManifest, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        return prepare(IngestedTables(self.context, ingested), self.config, folder=folder, chosen=self._spec(prepared))

    def variants(self, prepared: PrepareManifest) -> dict[str, Variant]:
        return data_variants(self.config, self._spec(prepared), series_count=prepared.rows["train"])

    @property
    def stand_in_options(self) -> dict[str, Any] | None:
        return {"type": self.config.portfolio.type} if self.config.portfolio else None

    def blend(self, prepared: PrepareManifest, contest: Contest) -> Blended:
        tables = IngestedTables(self.context, self.context.result_of(IngestManifest))
        return blend_forecasts(self.config, prepared, ingested_rows(tables, self.config, self._spec(prepared)), contest)

    def write_selection(self, prepared: PrepareManifest, bundle: Bundle, folder: str) -> bool:
        if not prepared.rows["validation"]:
            return False
        spec = spec_of(bundle)
        rows = ingested_rows(IngestedTables(self.context, self.context.result_of(IngestManifest)), self.config, spec)
        with self.context.scratch() as scratch:
            select(rows, spec.series, bundle, self.config.monitor, folder=folder, scratch=scratch)
        return True

    def write_refit_selection(self, prepared: PrepareManifest, chosen: Bundle, folder: str) -> bool:
        spec = spec_of(chosen)
        if not (spec.series.quantiles and prepared.rows["validation"] and prepared.rows["test"]):
            return False
        rows = ingested_rows(IngestedTables(self.context, self.context.result_of(IngestManifest)), self.config, spec)
        if self.config.portfolio:
            calibrate_blend_on_latest_steps(rows, chosen, self.config.monitor, folder=folder)
        else:
            calibrate_on_latest_steps(rows, spec.series, chosen, folder=folder)
        return True

    def measure(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundles: Mapping[str, Bundle]
    ) -> EvaluationResults:
        bundle = bundles["model"]
        rows = ingested_rows(IngestedTables(self.context, ingested), self.config, spec_of(bundle))
        return measure_with_baselines(
            rows, split_name, bundle, series_count=prepared.rows[split_name], metric=self.config.gate_metric
        )

    def compare(
        self,
        ingested: IngestManifest,
        prepared: PrepareManifest,
        split_name: str,
        challenger: Bundle,
        champion: RegisteredModel,
    ) -> EvaluationResults | None:
        tables = IngestedTables(self.context, ingested)
        return compare_with_champion(
            tables, self.config, split_name, challenger, champion, series_count=prepared.rows[split_name]
        )

    def interface(self, trained: TrainedModel) -> Interface:
        series = self.config.series
        outputs: dict[str | None, str | None] = {
            series.id: None,
            series.time: "datetime" if series.has_dates else "long",
        }
        for name in series.forecast_columns(list(trained.fits)):
            outputs[name] = "double"
        example = _example_request(spec_of(self.context.bundle(trained)))
        packages = ["chronos-forecasting"] if CHRONOS in selection_of(self.context.bundle(trained)).weights else []
        return Interface(series.columns, outputs, example, list(self.config.implied_columns), packages=packages)

    def time_zone(self, bundle: Bundle) -> str | None:
        return spec_of(bundle).time_form.zone

    def forecast(
        self, bundle: Bundle, runtime: Runtime, *, history: "str | DataFrame | None", future: "str | DataFrame | None"
    ) -> DataFrame:
        spec = spec_of(bundle)
        series = spec.series
        value_columns = series.forecast_columns(network_names(bundle))
        rows = rows_to_forecast_from(self.context, self.config, spec, history, future)
        frame, newest = rows.frame, rows.newest

        key_types = [frame.schema[series.id].dataType.simpleString(), "date" if spec.whole_days else time_type(series)]
        model = WorkerModel(self.PREDICTOR, bundle, runtime, has_light_imports=False)
        forecasts = map_series(
            frame,
            series,
            lambda columns: model().next_steps(spec, columns, newest),
            [*key_types, *["double"] * len(value_columns)],
            workers=model.workers(frame.sparkSession),
        )
        return forecasts.toDF(series.id, series.time, *value_columns)

    def _spec(self, prepared: PrepareManifest) -> SeriesSpec:
        return SeriesSpec.read(storage.join(self.context.path(prepared.features), FILE_NAME))


def _example_request(spec: SeriesSpec) -> dict[str, list[object]]:
    """Make up a series, since the registered model must hold no real one."""
    series = spec.series
    history_length = series.season + 1
    future_length = series.horizon if series.future else 0
    length = history_length + future_length

    example: dict[str, list[object]] = {}
    for name in series.columns:
        mean, _ = spec.scaling.get(name, (1.0, 1.0))
        example[name] = ["example" if name in series.categorical else mean] * length
    example[series.target][history_length:] = [None] * future_length
    example[series.id] = ["example"] * length
    first_time = np.datetime64("2024-01-01", "us") if series.has_dates else 1
    times = steps_from(series, np.array([first_time]), length)
    example[series.time] = [str(time) if series.has_dates else int(time) for time in times]
    return example
