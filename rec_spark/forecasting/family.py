"""The forecasting family, which connects the stages to forecasters."""

from collections.abc import Mapping

import numpy as np
from pyspark.sql import DataFrame

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.forecast import ForecastConfig
from rec_spark.datasets.inference_inputs import inference_input, open_input, production_rows
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.family import CanForecast, Family, Interface
from rec_spark.forecasting.calendar import steps_from
from rec_spark.forecasting.evaluation import FORECAST_PREDICTOR, compare_with_champion, measure_with_baseline
from rec_spark.forecasting.frames import map_series
from rec_spark.forecasting.preparation import prepare
from rec_spark.forecasting.series import SeriesSpec, forecast_columns, model_names, spec_of
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.inference import WorkerModel
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.wide import wide_to_long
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
        rows = IngestedTables(self.context, ingested).rows()
        return prepare(self.context, self.config.series, rows, ingested=ingested, folder=folder)

    def prepare_refit(
        self, ingested: IngestManifest, prepared: PrepareManifest, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        series = self.config.series.model_copy(update={"validation": 0, "test": 0})
        rows = IngestedTables(self.context, ingested).rows()
        return prepare(self.context, series, rows, ingested=ingested, folder=folder)

    def measure(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundles: Mapping[str, Bundle]
    ) -> EvaluationResults:
        rows = IngestedTables(self.context, ingested).rows()
        return measure_with_baseline(rows, self.config.series, split_name, bundles)

    def compare(
        self,
        ingested: IngestManifest,
        prepared: PrepareManifest,
        split_name: str,
        challenger: Bundle,
        champion: RegisteredModel,
    ) -> dict[str, dict[str, float]] | None:
        return compare_with_champion(self.context, self.config, ingested, split_name, challenger, champion)

    def interface(self, trained: TrainedModel) -> Interface:
        series = self.config.series
        outputs: dict[str | None, str | None] = {
            series.id: None,
            series.time: "datetime" if series.has_dates else "long",
        }
        for name in forecast_columns(list(trained.fits)):
            outputs[name] = "double"
        example = _example_request(spec_of(self.context.bundle(trained)))
        return Interface(series.columns, outputs, example, optional=list(self.config.implied_columns))

    def forecast(
        self, bundle: Bundle, runtime: Runtime, *, history: "str | DataFrame | None", future: "str | DataFrame | None"
    ) -> DataFrame:
        spec = spec_of(bundle)
        series = spec.series
        value_columns = forecast_columns(model_names(bundle))
        rows = self._rows_to_forecast_from(spec, history, future)

        types = [rows.schema[series.id].dataType.simpleString(), _time_type(spec), *["double"] * len(value_columns)]
        model = WorkerModel(self.PREDICTOR, bundle, runtime)
        forecasts = map_series(
            rows, series, lambda columns: model().next_steps(columns), types, max_tasks=model.max_tasks(rows)
        )
        return forecasts.toDF(series.id, series.time, *value_columns)

    def _rows_to_forecast_from(
        self, spec: SeriesSpec, history: "str | DataFrame | None", future: "str | DataFrame | None"
    ) -> DataFrame:
        """Return the history, which by default is the ingested rows, together with the rows of future covariates."""
        series = spec.series
        required_columns = self.config.model_copy(update={"series": series}).required_columns()
        if history is None:
            rows = production_rows(self.context, required_columns).select(*map(column, series.columns))
        else:
            rows = self._read_long(history, required_columns)
        if future is None:
            return rows

        future_names = (series.id, series.time, *series.future)
        future_columns = [required for required in required_columns if required.name in future_names]
        future_rows = self._read_long(future, future_columns)
        id_type = rows.schema[series.id].dataType
        future_rows = future_rows.withColumn(series.id, as_text(future_rows, series.id).cast(id_type))
        return rows.unionByName(future_rows, allowMissingColumns=True)

    def _read_long(self, rows: "str | DataFrame", required_columns: list[RequiredColumn]) -> DataFrame:
        """Read an input in the long layout. A pipeline with wide data accepts either layout."""
        source = open_input(self.context, rows, required_columns)
        id_and_time = required_columns[:2]
        is_long = all(required.name in source.frame.columns for required in id_and_time)
        if self.config.wide_series and not is_long:
            source = wide_to_long(source, self.config.wide_series)
        return inference_input(self.context, source, required_columns).typed()


def _time_type(spec: SeriesSpec) -> str:
    """Return the Spark type of the times that the predictor gives."""
    if spec.whole_days:
        return "date"
    return "timestamp" if spec.series.has_dates else "long"


def _example_request(spec: SeriesSpec) -> dict[str, list[object]]:
    """Make up a series, since the registered model must hold no real one."""
    series = spec.series
    history_length = series.season + 1
    future_length = series.horizon if series.future else 0
    length = history_length + future_length

    example: dict[str, list[object]] = {}
    for name in series.columns:
        mean, _ = spec.scaling.get(name, (1.0, 1.0))
        example[name] = [mean] * length
    example[series.target][history_length:] = [None] * future_length
    example[series.id] = ["example"] * length
    first_time = np.datetime64("2024-01-01", "us") if series.has_dates else 1
    times = steps_from(series, np.array([first_time]), length)
    example[series.time] = [str(time) if series.has_dates else int(time) for time in times]
    return example
