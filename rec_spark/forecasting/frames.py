"""Series on Spark: from wide rows to long ones, and whole series for our Arrow code."""

from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.config.series import Series
from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted import Columns
from rec_spark.lake.arrow import sorted_by_key, whole_lists, with_positional_names
from rec_spark.lake.columns import as_text, column

STEPS_LEFT = "_rec_spark_steps_left"


def series_inputs(series: Series) -> dict[str, Column]:
    """Times go as the session's clock shows them, so that a day is a day across a change of the clocks."""
    time = column(series.time).cast("timestamp_ntz" if series.has_dates else "long")
    return {name: time if name == series.time else column(name) for name in series.columns}


def series_key(frame: DataFrame, series: Series) -> Column:
    return F.xxhash64(as_text(frame, series.id))


def with_steps_left(frame: DataFrame, series: Series) -> DataFrame:
    """Add `STEPS_LEFT`: 1 in a series' last row with a target, 2 in the one before, and 0 in the rows after it."""
    newest_first = Window.partitionBy(as_text(frame, series.id)).orderBy(column(series.time).desc())
    target = F.when(~F.isnan(column(series.target)), column(series.target))
    return frame.withColumn(STEPS_LEFT, F.count(target).over(newest_first.rowsBetween(Window.unboundedPreceding, 0)))


def map_series(
    frame: DataFrame, series: Series, apply: Callable[[Columns], list[pa.Array]], types: list[str]
) -> DataFrame:
    """`apply` gets the rows of some whole series at a time, and gives columns of these `types`."""
    inputs, results = series_inputs(series), [f"r{place}" for place in range(len(types))]
    names = list(inputs)

    def over_task(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch, _ in whole_lists(batches):
            yield pa.record_batch(apply(columns_of(batch, names)), results)

    rows = sorted_by_key(with_positional_names(frame, [*inputs.values(), series_key(frame, series)]))
    return rows.mapInArrow(over_task, ", ".join(f"{name} {kind}" for name, kind in zip(results, types, strict=True)))
