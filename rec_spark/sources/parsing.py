"""Check that a source has the columns that a pipeline requires, and word the faults of lines."""

from collections.abc import Sequence

from pyspark.sql import DataFrame
from pyspark.sql import types as T

from rec_spark.config.columns import NUMBER_KINDS, RequiredColumn
from rec_spark.errors import RecSparkError, listing, suggestion
from rec_spark.features.lists import VECTOR_ADVICE
from rec_spark.lake.columns import is_internal
from rec_spark.lake.names import field_paths

FAULT = "_rec_spark_fault"
"""The column in which a reader says why it could not parse a row. It is null for a good row.

A reason that starts with "it " may end in ": " and the line itself. Only the rejects table may hold that part.
"""
POSITION = "_rec_spark_position"
"""The column that says in which file a row is, and in which block of it."""
UNCLOSED_QUOTE = (
    "it has a quote mark that is never closed, or that takes in whole rows; mend it, set data.quote to '\"' if those "
    "are one field, or set data.quote to ''"
)
MAX_FIELD = 10_000_000
FIELD_TOO_LONG = f"a field has more than the limit of {MAX_FIELD:,} characters"


def wrong_field_count(expected: int) -> str:
    """Return the start of a line's fault, which the line itself follows."""
    return f"it does not have {expected} fields: "


def not_text_in(encoding: str) -> str:
    return f"it is not text in {encoding}; set data.encoding"


def require(
    frame: DataFrame, required_columns: Sequence[RequiredColumn], *, source: str, is_delimited: bool = False
) -> None:
    """Raise an error if a required column is missing, or has a type that it cannot be parsed from."""
    types = {field.name: field.dataType for field in frame.schema if not is_internal(field.name)}
    for required_column in required_columns:
        name, config_key = required_column.name, required_column.key
        if name not in types:
            names = [path for other, data_type in types.items() for path in field_paths(other, data_type)]
            hint = suggestion(name, names)
            if is_delimited and not any(other.name in types for other in required_columns):
                hint += (
                    " If it has no header, name its columns in data.columns. For another delimiter, set data.separator."
                )
            raise RecSparkError(f"{config_key} names {name!r}, but {source} has {listing(names)}.{hint}")
        if advice := _type_advice(required_column, types[name]):
            raise RecSparkError(
                f"{config_key} names {name!r}, which in {source} is {types[name].simpleString()}. {advice}"
            )


def _type_advice(required_column: RequiredColumn, data_type: T.DataType) -> str | None:
    """Say what to do with a column whose type does not suit its kind, or return None if it does."""
    kind, element_type = required_column.kind, data_type
    while isinstance(element_type, T.ArrayType):
        element_type = element_type.elementType
    if kind == "vector":
        is_array = isinstance(data_type, T.ArrayType) and isinstance(data_type.elementType, T.NumericType | T.NullType)
        is_usable = is_array or isinstance(data_type, T.StringType | T.NullType)
        return None if is_usable else "It must hold arrays of numbers, or text such as [0.1, 0.2]."
    if isinstance(element_type, T.StructType):
        return f"Name one of its fields: {listing(field_paths(required_column.name, element_type))}."
    if isinstance(element_type, T.MapType):
        return f"Name one of its keys, as {required_column.name}.KEY."
    if isinstance(data_type, T.ArrayType) and kind != "ids":
        if kind in NUMBER_KINDS or isinstance(element_type, T.FractionalType):
            return VECTOR_ADVICE
        return "It must have one value in each row. A list of ids belongs in features.multi_hot."
    if kind in NUMBER_KINDS and not isinstance(data_type, T.NumericType | T.StringType | T.BooleanType | T.NullType):
        return "It must hold numbers."
    return None if isinstance(element_type, T.AtomicType | T.NullType) else "It must hold text or numbers."
