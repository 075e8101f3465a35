"""Finding the columns that a pipeline requires, giving them types, and saying why a row is unreadable."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.config.columns import NUMBER_KINDS, Kind, RequiredColumn
from rec_spark.errors import RecSparkError, listing, suggestion
from rec_spark.lake.columns import column, is_internal, normalized_name, refuse_repeated_names
from rec_spark.sources.times import parse_time

FAULT = "_rec_spark_fault"


UNCLOSED_QUOTE = "a quote is never closed, so this row takes in the lines after it; mend it, or set data.quote to ''"


_MISSING = ("", "na", "n/a", "#n/a", "nan", "null", "none", "\\n", "-", "?")


_PARTS = {"train": "train", "training": "train", "test": "test", "testing": "test"} | dict.fromkeys(
    ("validation", "valid", "val", "dev"), "validation"
)


@dataclass(frozen=True)
class ValueFormat:
    """How a source writes its numbers and times."""

    decimal: str | None = None
    time_format: str | None = None


def as_number(frame: DataFrame, name: str, value_format: ValueFormat) -> Column:
    """Return a column as doubles, which are null where a value is not a number."""
    if isinstance(frame.schema[name].dataType, T.StringType):
        return _number(column(name), "label", value_format.decimal)
    return column(name).try_cast("double")


def with_names_spelled_as(frame: DataFrame, wanted: Collection[str], *, source: str) -> DataFrame:
    """The frame, with `wanted`'s spelling for each column whose name differs from it only in case or spaces."""
    refuse_repeated_names(frame.columns, source)
    value_format = {normalized_name(name): name for name in wanted}
    return frame.toDF(*(value_format.get(normalized_name(name), name) for name in frame.columns))


def require(frame: DataFrame, required_columns: Sequence[RequiredColumn], *, source: str) -> None:
    types = {field.name: field.dataType for field in frame.schema if not is_internal(field.name)}
    for required in required_columns:
        if required.name not in types:
            hint = suggestion(required.name, types) or " If it has no header, name its columns in data.columns."
            raise RecSparkError(f"{required.key} names {required.name!r}, but {source} has {listing(types)}.{hint}")
        if not isinstance(types[required.name], _allowed_types(required.kind)):
            raise RecSparkError(
                f"{required.key} names {required.name!r}, which in {source} is {types[required.name].simpleString()}."
            )


def parsed(
    frame: DataFrame, required_columns: Sequence[RequiredColumn], value_format: ValueFormat
) -> tuple[dict[str, Column], Column]:
    """The typed value of each needed column that takes a type, and the first reason why a row cannot be used."""
    types = {field.name: field.dataType for field in frame.schema}
    values: dict[str, Column] = {}
    faults = [column(FAULT) if FAULT in types else F.lit(None).cast("string")]
    for required in required_columns:
        raw, is_text = column(required.name), isinstance(types[required.name], T.StringType)
        if required.kind in ("id", "ids", "text"):
            continue
        if required.kind in NUMBER_KINDS:
            value = values[required.name] = (
                _number(raw, required.kind, value_format.decimal) if is_text else raw.cast("double")
            )
            checks = _number_checks(raw, value, required.kind, is_text=is_text)
        elif required.kind == "time":
            values[required.name], checks = parse_time(raw, types[required.name], value_format.time_format)
        elif required.kind == "part":
            spellings = F.create_map(*(F.lit(word) for pair in _PARTS.items() for word in pair))
            values[required.name] = F.try_element_at(spellings, F.lower(F.trim(raw.cast("string"))))
            checks = [(values[required.name].isNull(), "is not train, validation or test")]
        else:
            checks = []
        if required.kind != "number":
            faults.append(F.when(raw.isNull(), F.lit(f"{required.name} is empty")))
        for failed, why in checks:
            faults.append(F.when(failed, F.concat(F.lit(f"{required.name} '"), raw.cast("string"), F.lit(f"' {why}"))))
    return values, F.coalesce(*faults)


def _allowed_types(kind: Kind) -> tuple[type, ...]:
    if kind in NUMBER_KINDS:
        return (T.NumericType, T.StringType, T.BooleanType, T.NullType)
    return (T.AtomicType, T.NullType, T.ArrayType) if kind == "ids" else (T.AtomicType, T.NullType)


def _number(text: Column, kind: Kind, decimal: str | None) -> Column:
    if decimal:
        # A thousands mark counts only where it parts whole groups of three digits.
        mark = "." if decimal == "," else ","
        grouped = text.contains(mark) & text.rlike(rf"^[-+]?[1-9]\d{{0,2}}([{mark}]\d{{3}})+([{decimal}]\d*)?$")
        text = F.when(grouped, F.translate(text, mark, "")).otherwise(text)
    number = (F.translate(text, ",.", ".,") if decimal == "," else text).try_cast("double")
    return number if kind == "number" else F.coalesce(number, text.try_cast("boolean").cast("double"))


def _number_checks(raw: Column, value: Column, kind: Kind, *, is_text: bool) -> list[tuple[Column, str]]:
    if kind == "number":
        unreadable = raw.isNotNull() & value.isNull() & ~F.lower(F.trim(raw)).isin(*_MISSING)
        return [(unreadable, "is not a number")] if is_text else []
    hint = "; for dates, set series.frequency to such as D" if kind == "step" else ""
    checks = [(value.isNull() | ~(F.abs(value) < float("inf")), "is not a number" + hint)]
    if kind == "binary":
        checks.append((~value.isin(0, 1), "is not 0 or 1; set label.binarize to mean, or to a threshold"))
    if kind == "step":
        checks.append((value != F.rint(value), "is not a whole number"))
    if kind == "amount":
        checks.append((value < 0, "is negative"))
    return checks
