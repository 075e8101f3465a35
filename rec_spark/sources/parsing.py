"""Find the columns that a pipeline requires, give them types, and say why a row is unreadable."""

import statistics
from collections.abc import Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.config.columns import NUMBER_KINDS, OPTIONAL_KINDS, Kind, RequiredColumn, VectorColumn
from rec_spark.config.data import ReadOptions
from rec_spark.errors import RecSparkError, listing, suggestion
from rec_spark.features.fitted import MISSING_NUMBERS
from rec_spark.features.lists import VECTOR_ADVICE
from rec_spark.features.time_forms import TimeForm
from rec_spark.lake.columns import column, is_internal
from rec_spark.lake.names import field_paths
from rec_spark.sources.decimal_marks import GROUP_SPACES, SPACED_NUMBER, TWO_READINGS
from rec_spark.sources.times import parse_time

FAULT = "_rec_spark_fault"
"""The column in which a reader says why it could not parse a row. It is null for a good row.

A reason that starts with "it " may end in ": " and the line itself. Only the rejects table may hold that part.
"""
UNCLOSED_QUOTE = "it takes in the lines after it, since a quote is never closed; mend it, or set data.quote to ''"
MAX_FIELD = 10_000_000
FIELD_TOO_LONG = f"a field has more than the limit of {MAX_FIELD:,} characters"

_MOST_EXACT_DIGITS = 15
_MOST_CHARACTERS_SHOWN = 100
_ROWS_TO_SETTLE_LENGTH = 1000
_EACH_BY_ITSELF = TimeForm()
_SPLIT_BY_SPELLING = {
    "train": "train",
    "training": "train",
    "test": "test",
    "testing": "test",
    "validation": "validation",
    "valid": "validation",
    "val": "validation",
    "dev": "validation",
}


@dataclass(frozen=True)
class ValueFormat:
    """How a source writes its numbers and times."""

    decimal: str | None = None
    time: TimeForm = _EACH_BY_ITSELF
    is_point_in_doubt: bool = False
    """Whether `4.500` may be four and a half or 4,500, since no decimal mark is known."""

    @classmethod
    def declared_in(cls, options: ReadOptions, *, time: TimeForm | None = None) -> "ValueFormat":
        return cls(options.decimal, time or TimeForm.declared_in(options))


def wrong_field_count(expected: int) -> str:
    """Return the start of a line's fault, which the line itself follows."""
    return f"it does not have {expected} fields: "


def not_text_in(encoding: str) -> str:
    return f"it is not text in {encoding}; set data.encoding"


def as_number(frame: DataFrame, name: str, value_format: ValueFormat) -> Column:
    """Return a column as doubles, which are null where a value is not a number."""
    if isinstance(frame.schema[name].dataType, T.StringType):
        return _number(column(name), "label", value_format.decimal)
    return column(name).try_cast("double")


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
                hint += " If it has no header, name its columns in data.columns."
            raise RecSparkError(f"{config_key} names {name!r}, but {source} has {listing(names)}.{hint}")
        if advice := _type_advice(required_column, types[name]):
            raise RecSparkError(
                f"{config_key} names {name!r}, which in {source} is {types[name].simpleString()}. {advice}"
            )


def parse_columns(
    frame: DataFrame, required_columns: Sequence[RequiredColumn], value_format: ValueFormat
) -> tuple[dict[str, Column], Column]:
    """Return the typed value of each required column that needs typing, and the first reason to reject a row."""
    types = {field.name: field.dataType for field in frame.schema}
    values: dict[str, Column] = {}
    faults = [column(FAULT) if FAULT in types else F.lit(None).cast("string")]
    for required_column in required_columns:
        name, kind = required_column.name, required_column.kind
        if kind in ("id", "ids", "text"):
            continue
        raw = column(name)
        checks: list[tuple[Column, str]] = []
        if kind in NUMBER_KINDS:
            is_text = isinstance(types[name], T.StringType)
            values[name] = _number(raw, kind, value_format.decimal) if is_text else raw.cast("double")
            checks = _number_checks(raw, values[name], OPTIONAL_KINDS.get(kind, kind), is_text=is_text)
            if is_text and not value_format.decimal:
                checks = _decimal_mark_checks(raw, is_point_in_doubt=value_format.is_point_in_doubt) + checks
            if kind in OPTIONAL_KINDS:
                is_given = raw.isNotNull() & ~F.lower(F.trim(raw.cast("string"))).isin(*MISSING_NUMBERS)
                values[name] = F.when(is_given, values[name])
                checks = [(is_given & failed, reason) for failed, reason in checks]
        elif kind == "time":
            values[name], checks = parse_time(raw, types[name], value_format.time)
        elif isinstance(required_column, VectorColumn):
            values[name], checks = _vector(frame, required_column)
        elif kind == "part":
            values[name] = _split_name(raw)
            checks = [(values[name].isNull(), "is not train, validation or test")]
        if kind not in ("number", "vector", *OPTIONAL_KINDS):
            faults.append(F.when(raw.isNull(), F.lit(f"{name} is empty")))
        if required_column.key in ("series.future", "series.past", "series.static"):
            checks = [(failed, f"{reason}; name a category in series.categorical too") for failed, reason in checks]
        for failed, reason in checks:
            shown = F.substring(raw.cast("string"), 1, _MOST_CHARACTERS_SHOWN)
            faults.append(F.when(failed, F.concat(F.lit(f"{name} '"), shown, F.lit(f"' {reason}"))))
    return values, F.coalesce(*faults)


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


def _vector(frame: DataFrame, required_column: VectorColumn) -> tuple[Column, list[tuple[Column, str]]]:
    raw = column(required_column.name)
    elements = raw
    if isinstance(frame.schema[required_column.name].dataType, T.StringType):
        # NumPy writes no commas.
        elements = F.split(F.regexp_replace(raw, r"^[\[\s]+|[\]\s]+$", ""), r"[\s,]+")
    vector = elements.try_cast("array<float>")
    length = required_column.length
    if length is None:
        first_lengths = frame.where(raw.isNotNull()).select(F.size(vector)).take(_ROWS_TO_SETTLE_LENGTH)
        length = statistics.mode([size for (size,) in first_lengths] or [0])
    is_finite = F.forall(vector, lambda number: F.coalesce(F.abs(number) < float("inf"), F.lit(False)))
    return vector, [
        (raw.isNotNull() & (F.size(vector) != length), f"does not have {length} numbers, which features.vector needs"),
        (~is_finite, "has NaN, an infinity, or something that is not a number"),
    ]


def _split_name(raw: Column) -> Column:
    spellings = F.create_map(*(F.lit(word) for pair in _SPLIT_BY_SPELLING.items() for word in pair))
    return F.try_element_at(spellings, F.lower(F.trim(raw.cast("string"))))


def _number(text: Column, kind: Kind, decimal: str | None) -> Column:
    if decimal:
        # A thousands separator counts only between whole groups of three digits.
        thousands = "." if decimal == "," else ","
        grouped_digits = rf"^[-+]?[1-9]\d{{0,2}}([{thousands}]\d{{3}})+([{decimal}]\d*)?$"
        is_grouped = text.contains(thousands) & text.rlike(grouped_digits)
        text = F.when(is_grouped, F.translate(text, thousands, "")).otherwise(text)
    with_decimal_point = F.translate(text, ",.", ".,") if decimal == "," else text
    # Spark parses a whole number several times as fast as a double.
    could_be_whole = (F.octet_length(text) <= _MOST_EXACT_DIGITS) & ~with_decimal_point.contains(".")
    whole_number = F.when(could_be_whole, with_decimal_point.try_cast("long").cast("double"))
    # After groups that spaces part, either mark can only be the decimal one.
    unspaced = F.when(text.rlike(SPACED_NUMBER), F.translate(text, f",{GROUP_SPACES}", ".").try_cast("double"))
    number = F.coalesce(whole_number, with_decimal_point.try_cast("double"), unspaced)
    if kind == "number":
        return F.coalesce(number, F.when(F.lower(text) == "true", 1.0).when(F.lower(text) == "false", 0.0))
    return F.coalesce(number, text.try_cast("boolean").cast("double"))


def _decimal_mark_checks(text: Column, *, is_point_in_doubt: bool) -> list[tuple[Column, str]]:
    """Return the conditions under which a number cannot be read while no decimal mark is known."""
    has_comma = text.contains(",") & text.rlike(r"^[-+]?[\d.,]*\d$")
    checks = [(has_comma, "has a comma, which may mark decimals or thousands; set data.decimal")]
    if is_point_in_doubt:
        checks.append((text.rlike(TWO_READINGS), "has a point, which may mark decimals or thousands; set data.decimal"))
    return checks


def _number_checks(raw: Column, value: Column, kind: Kind, *, is_text: bool) -> list[tuple[Column, str]]:
    """Return each condition under which a number is rejected, with its reason."""
    if kind == "number":
        unreadable = raw.isNotNull() & value.isNull() & ~F.lower(F.trim(raw)).isin(*MISSING_NUMBERS)
        return [(unreadable, "is not a number")] if is_text else []
    hint = "; for dates, set series.frequency to such as D" if kind == "step" else ""
    checks = [(value.isNull() | ~(F.abs(value) < float("inf")), "is not a number" + hint)]
    if kind == "binary":
        checks.append(
            (
                ~value.isin(0, 1),
                "is not 0 or 1; set label.binarize to mean, or to a threshold, or label.task to regression",
            )
        )
    if kind == "step":
        checks.append((value != F.rint(value), "is not a whole number"))
    if kind == "amount":
        checks.append((value < 0, "is negative"))
    return checks
