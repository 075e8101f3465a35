"""Fit the covariates' scaling on the training steps, and write the encoded table, in which a row is a whole series."""

from functools import partial

import numpy as np
import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark import storage
from rec_spark.config.series import Series
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns
from rec_spark.features.hashing import hash_keys
from rec_spark.features.time_forms import TimeForm
from rec_spark.forecasting.frames import STEPS_LEFT, map_series, with_steps_left
from rec_spark.forecasting.series import FILE_NAME, VALUES, SeriesSpec, min_length_to_train, split_series
from rec_spark.lake import encoded_table
from rec_spark.lake.columns import as_text, column
from rec_spark.readers.packing import pack
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import FeatureReport, IngestManifest, PreparedData

MAX_STEPS = 10_000_000
_NAMES_OF_UTC = ("UTC", "Etc/UTC", "GMT", "Z", "+00:00")


def prepare(
    context: Context, series: Series, rows: DataFrame, *, ingested: IngestManifest, folder: str
) -> PreparedData:
    lengths = rows.groupBy(as_text(rows, series.id).alias("name")).count()
    summary = lengths.agg(F.count("*"), F.max("count"), F.max_by("name", "count"))
    series_count, longest_length, longest_name = summary.collect()[0]
    if longest_length > MAX_STEPS:
        raise RecSparkError(f"The series {longest_name} has {longest_length:,} rows, and the limit is {MAX_STEPS:,}.")

    spec, report = _fit(series, rows)
    if series.has_dates:
        spec = spec.model_copy(update={"time_form": _time_form(context, ingested)})
    spec.write(storage.join(folder, FILE_NAME))
    encoded = map_series(rows, series, partial(_encode, spec), ["binary", "string", "long", "long"])
    numbers_per_series = ingested.rows / series_count * len(spec.channels)
    table = encoded_table.write_encoded(
        encoded.toDF(VALUES, encoded_table.PARTITION, "order", "key"),
        context.table_to_write("encoded"),
        # Each series has a training row and, at most, a validation row.
        rows=2 * series_count,
        values_per_cell=numbers_per_series,
    )
    split_sizes = {"train": series_count}
    for split_name, step_count in series.held_out.items():
        split_sizes[split_name] = series_count if step_count else 0
    return PreparedData(table=table, rows=split_sizes, report=report)


def _time_form(context: Context, ingested: IngestManifest) -> TimeForm:
    zone = context.spark.conf.get("spark.sql.session.timeZone")
    form = ingested.time_forms.get("train", TimeForm())
    return form.model_copy(update={"zone": None if zone in _NAMES_OF_UTC else zone})


def _fit(series: Series, rows: DataFrame) -> tuple[SeriesSpec, tuple[FeatureReport, ...]]:
    roles = {series.target: "target"}
    for role in ("future", "past", "static"):
        roles |= dict.fromkeys(getattr(series, role), role)
    time = column(series.time)
    at_midnight = F.bool_and(time == F.date_trunc("day", time)) if series.has_dates else F.lit(False)
    is_training = F.col(STEPS_LEFT) > sum(series.held_out.values())
    aggregates = [_statistics(name, is_training) for name in roles]
    all_at_midnight, *statistics = with_steps_left(rows, series).agg(at_midnight, *aggregates).collect()[0]

    scaling, report = {}, []
    for name, (mean, deviation, null_share) in zip(roles, statistics, strict=True):
        report.append(FeatureReport(name=name, kind=roles[name], null_share=null_share))
        # The network scales the target itself, one window at a time.
        if name != series.target:
            scaling[name] = (mean or 0, deviation or 1)
    # The units of a day or longer are the ones that are written as capitals.
    is_daily_or_longer = str(series.frequency)[-1].isupper()
    spec = SeriesSpec(series=series, scaling=scaling, whole_days=all_at_midnight and is_daily_or_longer)
    return spec, tuple(report)


def _statistics(name: str, is_training: Column) -> Column:
    """Aggregate a column's mean and standard deviation in training, and its share of missing values in all rows."""
    finite = F.when(F.abs(column(name)) < float("inf"), column(name))
    in_training = F.when(is_training, finite)
    return F.struct(F.avg(in_training), F.stddev_pop(in_training), F.avg(finite.isNull().cast("double")))


def _encode(spec: SeriesSpec, columns: Columns) -> list[pa.Array]:
    """Return a row for each series and split, which holds all the series' steps up to the end of that split."""
    series = spec.series
    validation_steps = series.held_out["validation"]
    rows = []
    for one_series in split_series(spec, columns, min_length=min_length_to_train(series), ahead=False):
        validation_end = len(one_series.values) - series.test
        rows.append((one_series.name, "train", one_series.values[: validation_end - validation_steps]))
        if validation_steps:
            rows.append((one_series.name, "validation", one_series.values[:validation_end]))
    names, split_names, values = zip(*rows, strict=True)
    values_per_cell = pack(np.concatenate(values).ravel(), np.array([steps.size for steps in values]))
    sort_key = pa.array(hash_keys(pa.array(names), np.uint64(0)))
    return [values_per_cell, pa.array(split_names), sort_key, sort_key]
