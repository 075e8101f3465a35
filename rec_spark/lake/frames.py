"""Frames of other libraries, on their way to Spark and back."""

import sys
from os import PathLike
from typing import Any

import numpy as np
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from rec_spark.errors import RecSparkError

PLACE = "_rec_spark_place"
"""A row's position in a pandas or polars frame, whose order Spark does not keep."""


def _library(rows: object) -> str:
    return type(rows).__module__.partition(".")[0]


def to_spark(spark: SparkSession, rows: Any, *, numbered: bool = False) -> "str | DataFrame":
    """A source's name or a Spark frame as it is, and a pandas or polars frame as one of Spark's."""
    if isinstance(rows, str | PathLike):
        return str(rows)
    if _library(rows) == "pyspark":
        return rows
    if _library(rows) not in ("pandas", "polars"):
        raise RecSparkError(
            f"Rows come from a path, a table, or a Spark, pandas or polars frame, and not {type(rows).__name__}."
        )
    table = rows.to_arrow() if _library(rows) == "polars" else pa.Table.from_pandas(rows, preserve_index=False)
    return spark.createDataFrame(table.append_column(PLACE, [np.arange(len(rows))]) if numbered else table)


def like(given: Any, frame: DataFrame) -> Any:
    """The frame, in the library that `given` is from. Numbered rows get back their order, and pandas's index."""
    numbered = PLACE in frame.columns
    if _library(given) == "polars":
        rows = sys.modules["polars"].from_arrow(frame.toArrow())
        return rows.sort(PLACE).drop(PLACE) if numbered else rows
    if _library(given) != "pandas":
        return frame
    table: Any = frame.toPandas()
    if numbered:
        table = table.sort_values(PLACE)
        table.index = given.index.take(table.pop(PLACE))
    return table
