"""Series on Spark: from wide rows to long ones, and whole series for our Arrow code."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import Column, DataFrame, Window
from pyspark.sql import functions as F

from rec_spark.config.forecast import Series
from rec_spark.errors import RecSparkError
from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted import Columns
from rec_spark.lake.arrow import by_position, sorted_by_key, whole_lists
from rec_spark.lake.columns import FAULT, as_text, column
from rec_spark.lake.sources import Source

STEPS_LEFT = "_rec_spark_steps_left"


def lengthened(source: Source, series: Series) -> Source:
    """A wide source as long rows. Times count from 1, or where they are dates they are the columns' names."""
    names = [name for name in source.frame.columns if name != FAULT]
    if len(names) < 2 or series.future or series.past or series.static:
        raise RecSparkError(f"A wide source has an id, then the values, and no covariates. {source.name} does not fit.")
    values = F.array(*(column(name).cast("string") for name in names[1:]))
    fault = column(FAULT) if FAULT in source.frame.columns else F.lit(None).cast("string")
    rows = source.frame.select(
        column(names[0]).alias("id"), fault.alias(FAULT), F.posexplode(values).alias("place", "value")
    )
    rows = rows.where(F.when(column(FAULT).isNull(), F.col("value").isNotNull()).otherwise(F.col("place") == 0))
    time = F.get(F.lit(names[1:]), "place") if series.has_dates else (F.col("place") + 1) * series.frequency
    return replace(
        source,
        frame=rows.select(
            F.col("id").alias(series.id), time.alias(series.time), F.col("value").alias(series.target), FAULT
        ),
    )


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

    rows = sorted_by_key(by_position(frame, [*inputs.values(), series_key(frame, series)]))
    return rows.mapInArrow(over_task, ", ".join(f"{name} {kind}" for name, kind in zip(results, types, strict=True)))
