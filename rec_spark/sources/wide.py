"""Reshape files that have one row for each time series, as the M4 competition publishes them."""

from pyspark.sql import functions as F

from rec_spark.config.series import Series
from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import column, is_internal
from rec_spark.sources.parsing import FAULT, POSITION
from rec_spark.sources.reader import Source


def wide_to_long(source: Source, series: Series) -> Source:
    """Return one row for each value. Times count from 1, or are the columns' names if the series have dates."""
    names = [name for name in source.frame.columns if not is_internal(name)]
    if len(names) < 2 or series.future or series.past or series.static:
        raise RecSparkError(f"A wide source has an id, then the values, and no covariates. {source.name} does not fit.")
    id_name, *value_names = names
    values = F.array(*(column(name).cast("string") for name in value_names))
    fault = column(FAULT) if FAULT in source.frame.columns else F.lit(None).cast("string")
    position = [POSITION] if POSITION in source.frame.columns else []
    rows = source.frame.select(
        column(id_name).alias("id"), fault.alias(FAULT), *position, F.posexplode(values).alias("position", "value")
    )
    # Empty cells are dropped. A malformed line keeps only its first cell, so that it is rejected once.
    rows = rows.where(F.when(column(FAULT).isNull(), F.col("value").isNotNull()).otherwise(F.col("position") == 0))
    time = F.get(F.lit(value_names), "position") if series.has_dates else (F.col("position") + 1) * series.frequency
    long_rows = rows.select(
        F.col("id").alias(series.id), time.alias(series.time), F.col("value").alias(series.target), FAULT, *position
    )
    return source.with_frame(long_rows)
