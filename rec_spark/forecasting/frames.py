"""Spark transforms on series, including a map whose Arrow batches hold only whole series."""

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config.series import Series
from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted import Columns
from rec_spark.forecasting.spec import REJECTED_TARGET
from rec_spark.lake.arrow import sorted_by_key, whole_lists, with_positional_names
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.workers import ALL_WORKERS, Workers
from rec_spark.lake.zones import session_zone


def series_inputs(series: Series) -> dict[str, Column]:
    """Return the columns that a worker reads. Times arrive as instants, marked with the session's zone."""
    return {name: typed_time(series) if name == series.time else column(name) for name in series.columns}


def time_type(series: Series) -> str:
    return "timestamp" if series.has_dates else "long"


def typed_time(series: Series) -> Column:
    return column(series.time).cast(time_type(series))


def time_number(series: Series) -> Column:
    """Return the time as an integer: itself, or microseconds since 1970."""
    return F.unix_micros(typed_time(series)) if series.has_dates else typed_time(series)


def has_target(series: Series) -> Column:
    target = column(series.target)
    return target.isNotNull() & ~F.isnan(target) & (target != REJECTED_TARGET)


def series_key(frame: DataFrame, series: Series) -> Column:
    return F.xxhash64(as_text(frame, series.id))


def map_series(
    frame: DataFrame,
    series: Series,
    apply: Callable[[Columns], Iterable[list[pa.Array]]],
    types: list[str],
    *,
    workers: Workers = ALL_WORKERS,
) -> DataFrame:
    """Call `apply` on batches of whole series. It yields columns of the Spark `types`, which get generated names."""
    inputs = series_inputs(series)
    input_names = list(inputs)
    result_names = [f"r{position}" for position in range(len(types))]
    schema = ", ".join(f"{name} {spark_type}" for name, spark_type in zip(result_names, types, strict=True))
    # Spark marks the times with the zone that the session has when the frame is computed, which may be the caller's.
    marked = pa.timestamp("us", session_zone(frame.sparkSession)) if series.has_dates else pa.int64()

    def map_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch, _ in whole_lists(batches):
            columns = columns_of(batch, input_names)
            for arrays in apply({**columns, series.time: columns[series.time].cast(marked)}):
                yield pa.record_batch(arrays, result_names)

    rows = sorted_by_key(with_positional_names(frame, [*inputs.values(), series_key(frame, series)]))
    return workers.map(rows, map_partition, schema)
