"""The rules of `values` as Spark expressions, for rows that stay in Spark: those of a pinned table, or of an input."""

import statistics
from collections.abc import Sequence
from dataclasses import replace

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.config.columns import NUMBER_KINDS, OPTIONAL_KINDS, RequiredColumn, VectorColumn
from rec_spark.features.time_forms import TimeForm
from rec_spark.lake.columns import column, try_cast
from rec_spark.lake.tasks import ArrowRows
from rec_spark.lake.zones import session_zone
from rec_spark.sources.times import TIME_TYPES, typed_time
from rec_spark.sources.values import UNPARSED_KINDS, ValueFormat, parse_column, typed_as, vector_elements

_ROWS_TO_SETTLE_LENGTH = 1000
_NO_FAULT = "CAST(NULL AS STRING)"


def parse_expression(frame: DataFrame, required: RequiredColumn, value_format: ValueFormat) -> tuple[Column, Column]:
    """Return a column's typed value, and the first reason to reject it. Only what needs parsing goes to Python."""
    raw, data_type, kind = column(required.name), frame.schema[required.name].dataType, required.kind
    if_empty = F.when(raw.isNull(), F.lit(f"{required.name} is empty"))
    if kind in UNPARSED_KINDS:
        return raw, if_empty if kind == "key" else F.expr(_NO_FAULT)
    if kind == "time" and isinstance(data_type, TIME_TYPES):
        return typed_time(raw, data_type, value_format.time), if_empty
    is_text = isinstance(data_type, T.StringType)
    if kind in NUMBER_KINDS and not is_text:
        value = try_cast(required.name, "double")
        if kind == "number":
            return value, F.expr(_NO_FAULT)
        _, fault = _in_arrow(value, pa.float64(), required, value_format, "UTC")
        return F.when(~F.isnan(value), value) if kind in OPTIONAL_KINDS else value, fault
    zone = session_zone(frame.sparkSession) if kind == "time" else "UTC"
    if kind == "vector" and not is_text:
        value = try_cast(required.name, "array<float>")
        return value, _in_arrow(value, pa.list_(pa.float32()), required, value_format, zone)[1]
    if isinstance(data_type, T.FloatType | T.DoubleType):
        # As text, a large one would have an exponent.
        return _in_arrow(raw.cast("double"), pa.float64(), required, value_format, zone)
    return _in_arrow(raw.cast("string"), pa.string(), required, value_format, zone)


def parsed_time(frame: DataFrame, name: str, form: TimeForm) -> Column:
    return parse_expression(frame, RequiredColumn(name, "time", "data.time"), ValueFormat(time=form))[0]


def with_vector_lengths(frame: DataFrame, required_columns: Sequence[RequiredColumn]) -> list[RequiredColumn]:
    """Give each vector that the config states no length for the most usual one of its first rows."""

    def settled(vector: VectorColumn) -> VectorColumn:
        given = ArrowRows.of_frame(frame.where(column(vector.name).isNotNull()), {"vector": vector.name})
        batches = given.head(_ROWS_TO_SETTLE_LENGTH)
        lengths = [size for batch in batches for size in pc.list_value_length(vector_elements(batch[0])).to_pylist()]
        return replace(vector, length=statistics.mode(lengths or [0]))

    return [
        settled(each) if isinstance(each, VectorColumn) and each.length is None else each for each in required_columns
    ]


def _in_arrow(
    raw: Column, arrow_type: pa.DataType, required: RequiredColumn, value_format: ValueFormat, zone: str
) -> tuple[Column, Column]:
    is_time = required.kind == "time"

    def parse(texts: pd.Series) -> pd.DataFrame:
        values, faults = parse_column(pa.array(texts, arrow_type, from_pandas=True), required, value_format, zone)
        # Pandas would take a time to another zone, or to nanoseconds.
        values = values.cast(pa.int64()) if is_time else values
        results = pa.table({"value": values, "fault": faults or pa.nulls(len(values), pa.string())})
        return results.to_pandas(types_mapper={pa.int64(): pd.Int64Dtype()}.get)

    result_type = (
        T.StructType().add("value", T.LongType() if is_time else typed_as(required) or "").add("fault", "string")
    )
    result = F.pandas_udf(parse, result_type)(raw)  # type: ignore[call-overload]
    return F.timestamp_micros(result["value"]) if is_time else result["value"], result["fault"]
