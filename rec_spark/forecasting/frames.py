"""Spark transforms on series, including a map whose Arrow batches hold only whole series."""

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.config.series import Series
from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted import Columns
from rec_spark.lake.arrow import in_at_most, map_batches, sorted_by_key, whole_lists, with_positional_names
from rec_spark.lake.columns import as_text, column

STEPS_LEFT = "_rec_spark_steps_left"


def series_inputs(series: Series) -> dict[str, Column]:
    """Return the columns that a worker reads. Times arrive as instants, marked with the session's zone."""
    time = column(series.time).cast("timestamp" if series.has_dates else "long")
    return {name: time if name == series.time else column(name) for name in series.columns}


def series_key(frame: DataFrame, series: Series) -> Column:
    return F.xxhash64(as_text(frame, series.id))


def with_steps_left(frame: DataFrame, series: Series) -> DataFrame:
    """Add `STEPS_LEFT`, which is 1 in a series' last row with a target, 2 in the row before, and 0 in later rows."""
    newest_first = Window.partitionBy(as_text(frame, series.id)).orderBy(column(series.time).desc())
    target = F.when(~F.isnan(column(series.target)), column(series.target))
    return frame.withColumn(STEPS_LEFT, F.count(target).over(newest_first.rowsBetween(Window.unboundedPreceding, 0)))


def map_series(
    frame: DataFrame,
    series: Series,
    apply: Callable[[Columns], list[pa.Array]],
    types: list[str],
    *,
    max_tasks: int | None = None,
) -> DataFrame:
    """Call `apply` on batches of whole series. It returns columns of the Spark `types`, which get generated names."""
    inputs = series_inputs(series)
    input_names = list(inputs)
    result_names = [f"r{position}" for position in range(len(types))]
    schema = ", ".join(f"{name} {spark_type}" for name, spark_type in zip(result_names, types, strict=True))

    def map_partition(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch, _ in whole_lists(batches):
            yield pa.record_batch(apply(columns_of(batch, input_names)), result_names)

    rows = sorted_by_key(with_positional_names(frame, [*inputs.values(), series_key(frame, series)]))
    return map_batches(in_at_most(max_tasks, rows), map_partition, schema)
