"""Convert pandas and polars frames to Spark, and convert results back."""

import sys
from collections.abc import Mapping
from os import PathLike
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from pyspark.sql import DataFrame, SparkSession

from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import column, normalized_name, with_columns
from rec_spark.lake.names import is_numbered_from
from rec_spark.lake.spark_versions import from_arrow_table, spark_type_of, to_arrow_table
from rec_spark.lake.tables import is_storable

INPUT_POSITION = "_rec_spark_place"
"""A row's position in a pandas or polars frame, whose order Spark does not keep."""


def to_spark(spark: SparkSession, rows: Any, *, numbered: bool = False) -> "str | DataFrame":
    """Convert a pandas or polars frame to Spark. A source's name or a Spark frame is returned as it is."""
    if isinstance(rows, str | PathLike):
        return str(rows)
    if isinstance(rows, DataFrame):
        return rows
    rows = _as_frame(rows)
    names = list(map(str, rows.columns))
    if not names:
        raise RecSparkError("The DataFrame has no columns.")
    arrays = [_for_spark(values) for values in (rows if _is_polars(rows) else (each for _, each in rows.items()))]
    if numbered:
        arrays.append(pa.array(np.arange(len(rows))))
        names.append(INPUT_POSITION)
    # The frame's own names may repeat, which matters only if the config uses them.
    return from_arrow_table(spark, pa.table(arrays, [f"c{index}" for index in range(len(names))])).toDF(*names)


def to_input_library(rows: Any, result: DataFrame) -> Any:
    """Convert a result to the library that `rows` came from.

    A numbered result starts with the columns of `rows`. Those are taken from `rows` itself, with its order and index,
    since Spark has no type for much that a pandas or polars column can hold.
    """
    is_polars = _is_polars(rows)
    if not is_polars and not isinstance(rows, pd.DataFrame | pd.Series):
        return result
    if INPUT_POSITION not in result.columns:
        return _to_polars(result) if is_polars else _to_pandas(result)

    rows = _as_frame(rows)
    names = result.columns[: len(rows.columns)]
    added = result.select(*map(column, result.columns[len(names) :]))
    labels = [
        label if _is_same_column(name, str(label)) else name for label, name in zip(rows.columns, names, strict=True)
    ]
    if is_polars:
        new_columns = _to_polars(added).sort(INPUT_POSITION)
        kept = rows[new_columns[INPUT_POSITION]].rename(dict(zip(rows.columns, labels, strict=True)))
        return kept.hstack(new_columns.drop(INPUT_POSITION))
    new_columns = _to_pandas(added).sort_values(INPUT_POSITION)
    kept = rows.take(new_columns.pop(INPUT_POSITION))
    if labels != list(rows.columns):
        kept = kept.set_axis(labels, axis="columns")
    for name, values in new_columns.items():
        kept.insert(len(kept.columns), name, values.array)
    return kept


def is_in_memory(rows: object) -> bool:
    """Whether these rows are a pandas or a polars frame."""
    return isinstance(rows, pd.DataFrame) or (_is_polars(rows) and len(rows.shape) == 2)  # type: ignore[attr-defined]


def to_arrow(rows: Any, name: str) -> pa.Array:
    """Return a column of a pandas or polars frame in the type that Spark would get."""
    values = _for_spark(rows[name])
    return values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values


def with_arrow_columns(rows: Any, columns: Mapping[str, pa.Array]) -> Any:
    """Return a copy of a pandas or polars frame with more columns."""
    if _is_polars(rows):
        return rows.hstack(sys.modules["polars"].from_arrow(pa.table(dict(columns))))
    result = rows.copy()
    for name, values in columns.items():
        result.insert(len(result.columns), name, values.to_numpy(zero_copy_only=False))
    return result


def _is_same_column(name: str, label: str) -> bool:
    """Whether a column has kept its name, but for the config's spelling of it or a number that makes it distinct."""
    return normalized_name(name) == normalized_name(label) or is_numbered_from(name, label)


def _is_polars(rows: object) -> bool:
    polars = sys.modules.get("polars")
    return polars is not None and isinstance(rows, polars.DataFrame | polars.Series)


def _as_frame(rows: Any) -> Any:
    if not isinstance(rows, pd.DataFrame | pd.Series) and not _is_polars(rows):
        library = type(rows).__module__.rpartition(".")[0]
        type_name = f"{type(rows).__name__} from {library}" if library else type(rows).__name__
        raise RecSparkError(
            f"Rows come from a path, a table, or a Spark, pandas or polars DataFrame, and not {type_name}."
        )
    if len(rows.shape) == 2:
        return rows
    if rows.name is None or rows.name == "":
        raise RecSparkError("The Series has no name, so it is not known which column it is. Name it, or pass a frame.")
    return rows.to_frame()


def _for_spark(values: Any) -> "pa.Array | pa.ChunkedArray":
    """Convert a pandas or polars column to a type that Spark has. An unsupported or mixed type becomes text."""
    try:
        array = values.to_arrow() if _is_polars(values) else pa.array(values, from_pandas=True)
        if pa.types.is_dictionary(array.type):
            array = array.cast(array.type.value_type)
        if pa.types.is_unsigned_integer(array.type):
            array = array.cast(pa.int64())
        if array.type == pa.float16():
            array = pa.array(values.to_numpy().astype(np.float32), from_pandas=True)
        # This raises an error if Spark has no such type.
        if not is_storable(spark_type_of(array.type)) and array.type != pa.null():
            return _text_array(values)
    except (pa.ArrowException, OverflowError, TypeError, UnicodeError):
        return _text_array(values)
    return array


def _text_array(values: Any) -> pa.Array:
    texts = [_as_text(value) for value in values.to_list()]
    if not any(isinstance(text, list) for text in texts):
        return pa.array(texts, pa.string())
    # A single value among lists is a list of one.
    return pa.array([[text] if isinstance(text, str) else text for text in texts], pa.list_(pa.string()))


def _as_text(value: Any, *, in_list: bool = False) -> Any:
    """Return a value as the encoder spells an id, so that 7, 7.0 and "7" are equal."""
    if isinstance(value, list | tuple | np.ndarray):
        return str(value) if in_list else [_as_text(element, in_list=True) for element in value]
    if pd.api.types.is_scalar(value) and pd.isna(value):
        return None
    is_exact_integer = isinstance(value, float) and value.is_integer() and abs(value) < 2**53
    return str(int(value) if is_exact_integer else value)


def _to_polars(frame: DataFrame) -> Any:
    return sys.modules["polars"].from_arrow(to_arrow_table(frame))


def _to_pandas(frame: DataFrame) -> pd.DataFrame:
    # `toPandas` turns an integer column with a null into floats, which rounds long ids. Sent as text, they stay exact.
    integers = [field.name for field in frame.schema if field.dataType.simpleString() == "bigint"]
    table: Any = with_columns(frame, {name: column(name).cast("string") for name in integers}).toPandas()
    for name in integers:
        exact = pd.array([None if pd.isna(text) else int(text) for text in table[name]], dtype="Int64")
        table[name] = exact if exact.isna().any() else exact.to_numpy("int64")
    return table
