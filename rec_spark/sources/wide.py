"""Files with one row for each time series, as the M4 competition publishes them."""

from dataclasses import replace

from pyspark.sql import functions as F

from rec_spark.config.series import Series
from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import column
from rec_spark.sources.parsing import FAULT
from rec_spark.sources.reader import Source


def wide_to_long(source: Source, series: Series) -> Source:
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
