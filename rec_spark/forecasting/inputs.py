"""The rows that a forecaster reads: the history, a plan for the future, and side tables' values for absent steps."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.forecast import ForecastConfig
from rec_spark.config.series import Series
from rec_spark.datasets.inference_inputs import (
    InferenceInput,
    inference_input,
    open_input,
    production_rows,
    side_table_histories,
)
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.features.fitted import Columns
from rec_spark.forecasting.endings import refuse_strays
from rec_spark.forecasting.frames import (
    has_target,
    map_series,
    series_inputs,
    time_number,
    time_type,
)
from rec_spark.forecasting.rows import FrameTimes, SeriesRows, series_rows
from rec_spark.forecasting.series import in_batches, split_series
from rec_spark.forecasting.spec import SeriesSpec
from rec_spark.lake.columns import as_text, column, try_cast
from rec_spark.lake.joins import SideTable, with_side_tables
from rec_spark.lake.zones import midnights_as_dates
from rec_spark.sources.parsed_rows import ParsedRows
from rec_spark.sources.parsing import require
from rec_spark.sources.periods import Period
from rec_spark.sources.wide import wide_to_long
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest

_NAME, _TIME = "_rec_spark_name", "_rec_spark_time"


def ingested_rows(tables: IngestedTables, config: ForecastConfig, spec: SeriesSpec) -> SeriesRows:
    """Return the ingested rows with the columns of `spec`, which may be another model's than the config's."""
    required_columns = _required_by(spec.series, config)
    frame = tables.rows(also=required_columns)
    require(frame, required_columns, source="the data")
    rejected = _rejected_at_ingest(tables.context, tables.ingested, required_columns[:2])
    rows = series_rows(frame, spec, covered_until=covered_until(tables.ingested), rejected=rejected)
    if spec.series.gaps == "refuse" and spec.series.aggregate == "none":
        return rows
    return _with_absent_steps(rows, spec, config, lambda: tables.typed_side_tables(required_columns), ahead=False)


def covered_until(ingested: IngestManifest) -> int | None:
    """Return the end of the day `data.as_of`, if the rows were ingested as of one."""
    return None if ingested.period.end == Period().end else ingested.period.end


def rows_to_forecast_from(
    context: Context,
    config: ForecastConfig,
    spec: SeriesSpec,
    history: "str | DataFrame | None",
    future: "str | DataFrame | None",
) -> SeriesRows:
    """Return the history, which by default is the ingested rows, together with the rows of future covariates."""
    series = spec.series
    required_columns = _required_by(series, config)
    if history is None:
        ingested = context.ingested_for_inference()
        frame = production_rows(context, required_columns).select(*map(column, series.columns))
        rejected, covered = _rejected_at_ingest(context, ingested, required_columns[:2]), covered_until(ingested)
    else:
        given = _read_long(context, config, spec, history, required_columns)
        frame, rejected, covered = given.typed(), None, None
        if config.data.max_rejected:
            rejected = replace(given, unreadable=~given.unreadable).typed()
    if series.gaps != "refuse" and spec.checks_ending:
        # In an input, a row with 0 is the way to say up to when nothing has happened.
        checked = frame if history is None else frame.where(column(series.target) != 0)
        refuse_strays(spec.calendar, FrameTimes(checked, series), also_early=False)
    rows = series_rows(frame, spec, covered_until=covered, rejected=rejected)
    if future is not None:
        future_names = (series.id, series.time, *series.future)
        future_columns = [required for required in required_columns if required.name in future_names]
        plan = _read_long(context, config, spec, future, future_columns).typed()
        rows = SeriesRows(with_plan(rows.frame, plan, series, newest=rows.newest), rows.newest)
    return _with_absent_steps(rows, spec, config, lambda: side_table_histories(context, required_columns), ahead=True)


def with_plan(history: DataFrame, plan: DataFrame, series: Series, *, newest: int | None) -> DataFrame:
    """Replace the rows after each series' end by the plan's. Its rows for earlier times or other series are unused."""
    end = F.max(F.when(has_target(series), time_number(series))) if newest is None else F.max(F.lit(newest))
    ends = history.groupBy(as_text(history, series.id).alias(_NAME)).agg(end.alias(_TIME))
    id_type = history.schema[series.id].dataType.simpleString()
    plan = plan.withColumn(series.id, as_text(plan, series.id)).withColumn(series.id, try_cast(series.id, id_type))

    def with_end(frame: DataFrame, how: str) -> DataFrame:
        return frame.withColumn(_NAME, as_text(frame, series.id)).join(ends, _NAME, how)

    # A series with no end stays, so that it is refused by name.
    past = with_end(history, "left").where(F.col(_TIME).isNull() | (time_number(series) <= F.col(_TIME)))
    planned = with_end(plan, "inner").where(time_number(series) > F.col(_TIME))
    return _union(past, planned, series)


def _union(rows: DataFrame, more_rows: DataFrame, series: Series) -> DataFrame:
    """Categories become text, since Spark's own coercion of two types would read the category `007` as a number."""

    def typed(frame: DataFrame) -> DataFrame:
        values = {name: value for name, value in series_inputs(series).items() if name in frame.columns}
        values |= {name: as_text(frame, name) for name in series.categorical if name in values}
        return frame.select(*(value.alias(name) for name, value in values.items()))

    return typed(rows).unionByName(typed(more_rows), allowMissingColumns=True)


def _with_absent_steps(
    rows: SeriesRows,
    spec: SeriesSpec,
    config: ForecastConfig,
    side_tables: Callable[[], Sequence[SideTable]],
    *,
    ahead: bool,
) -> SeriesRows:
    """Add a row for each step that has none, if a side table has covariates by time.

    Such a table is keyed by the time, as a calendar of holidays is, or keeps its history, as a list of prices may. A
    transaction's own time matches no step in a calendar, so with `aggregate` every step gets a row.
    """
    series = spec.series
    changing = [*series.future, *series.past]
    if not changing or not any(join.time or series.time in join.key for join in config.data.joins):
        return rows
    bare_series = series.without_covariates()
    bare_spec = spec.model_copy(update={"series": bare_series, "cycles": ()})
    newest = rows.newest

    def absent_steps(columns: Columns) -> Iterator[list[pa.Array]]:
        for batch in in_batches(split_series(bare_spec, columns, ahead=ahead, newest=newest)):
            times = [one_series.unobserved_times for one_series in batch]
            if series.aggregate == "sum":
                times = [np.union1d(some, one_series.times) for some, one_series in zip(times, batch, strict=True)]
            ids = columns[series.id].take(np.repeat([one_series.row for one_series in batch], list(map(len, times))))
            yield [ids, pa.array(np.concatenate(times)).cast(columns[series.time].type)]

    types = [rows.frame.schema[series.id].dataType.simpleString(), time_type(series)]
    steps = map_series(rows.frame, bare_series, absent_steps, types).toDF(series.id, series.time)
    # A step may have a row with no target, such as a plan's, whose covariates then stand.
    given = rows.frame.where(~has_target(series))
    given = given.select(as_text(given, series.id).alias(_NAME), time_number(series).alias(_TIME))
    is_given = (as_text(steps, series.id) == F.col(_NAME)) & (time_number(series) == F.col(_TIME))
    added = with_side_tables(steps.join(given, is_given, "left_anti"), side_tables(), changing)
    return replace(rows, frame=_union(rows.frame, added, series))


def _required_by(series: Series, config: ForecastConfig) -> list[RequiredColumn]:
    return config.model_copy(update={"series": series}).required_columns()


def _rejected_at_ingest(
    context: Context, ingested: IngestManifest, id_and_time: list[RequiredColumn]
) -> DataFrame | None:
    """Return the id and the time of the main source's rejected rows, if it has any."""
    if not ingested.sources["train"].rejected or ingested.rejects is None:
        return None
    rejects = context.read(ingested.rejects)
    side_sources = [storage.without_secrets(join.source) for join in context.config.data.joins]
    fields = F.from_json("row", "map<string, string>")
    frame = rejects.where(~F.col("source").isin(side_sources)).select(
        *(F.try_element_at(fields, F.lit(required.name)).alias(required.name) for required in id_and_time)
    )
    return ParsedRows(frame, id_and_time, IngestedTables(context, ingested).value_format()).typed()


def _read_long(
    context: Context,
    config: ForecastConfig,
    spec: SeriesSpec,
    rows: "str | DataFrame",
    required_columns: list[RequiredColumn],
) -> InferenceInput:
    """Read an input in the long layout. A pipeline with wide data accepts either layout."""
    source = open_input(context, rows, required_columns)
    id_and_time = required_columns[:2]
    is_long = all(required.name in source.frame.columns for required in id_and_time)
    if config.wide_series and not is_long:
        source = wide_to_long(source, config.wide_series)
    if spec.whole_days and context.callers_zone:
        source = source.with_frame(midnights_as_dates(source.frame, spec.series.time, context.callers_zone))
    return inference_input(context, source, required_columns)
