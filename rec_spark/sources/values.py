"""Give a batch's columns their types, and say why a row is unreadable. Every source's values pass through here."""

import json
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types as T

from rec_spark.config.columns import NUMBER_KINDS, OPTIONAL_KINDS, ORDER_BITS, RequiredColumn, VectorColumn
from rec_spark.config.data import ReadOptions
from rec_spark.features.fitted import MISSING_NUMBERS, Columns
from rec_spark.features.lists import is_text
from rec_spark.features.time_forms import DAY_AND_MONTH, TimeForm
from rec_spark.features.time_parsing import as_mask, parse_times, time_text
from rec_spark.features.time_patterns import patterns_like
from rec_spark.lake.tables import sql_name
from rec_spark.sources.numbers import parse_numbers
from rec_spark.sources.parsing import FAULT

_MOST_CHARACTERS_SHOWN = 100
_EACH_BY_ITSELF = TimeForm()
UNPARSED_KINDS = ("id", "ids", "text", "key")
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

Checks = list[tuple[np.ndarray, str]]
"""For each reason to reject a value, the values that it applies to."""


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


def parse_column(
    raw: pa.Array, required: RequiredColumn, value_format: ValueFormat, zone: str
) -> tuple[pa.Array, pa.Array | None]:
    """Return a column's typed values, and the first reason to reject each, or None if there is no reason for any."""
    kind, values = required.kind, raw
    checks: Checks = []
    if kind in NUMBER_KINDS:
        values, checks = _numbers(raw, required, value_format)
    elif kind == "time":
        values, checks = _times(raw, value_format.time, zone)
    elif isinstance(required, VectorColumn):
        values, checks = _vectors(raw, required.length)
    elif kind == "part":
        names = pc.ascii_lower(pc.utf8_trim_whitespace(raw.cast(pa.string())))
        values = pa.array(_SPLIT_BY_SPELLING.values()).take(pc.index_in(names, pa.array(_SPLIT_BY_SPELLING.keys())))
        checks = [(as_mask(values.is_null()), "is not train, validation or test")]
    may_be_null = kind in ("id", "ids", "text", "number", "vector", *OPTIONAL_KINDS)
    return values, _faults(raw, required, checks, may_be_null=may_be_null)


def parse_batch(
    columns: Columns, required_columns: Sequence[RequiredColumn], value_format: ValueFormat, zone: str
) -> tuple[dict[str, pa.Array], pa.Array]:
    """Return the columns with the required ones typed, and each row's first fault, starting with any in `FAULT`."""
    typed = dict(columns)
    faults = typed.pop(FAULT) if FAULT in typed else pa.nulls(len(next(iter(typed.values()))), pa.string())
    for required in required_columns:
        values, more_faults = parse_column(columns[required.name], required, value_format, zone)
        if required.kind not in UNPARSED_KINDS:
            typed[required.name] = values
        if more_faults is not None:
            faults = pc.coalesce(faults, more_faults)
    return typed, faults


def typed_as(required: RequiredColumn) -> T.DataType | None:
    """Return the type that parsing gives a column, or None if it stays as it is."""
    if required.kind in NUMBER_KINDS:
        return T.DoubleType()
    types = {"time": T.TimestampType(), "vector": T.ArrayType(T.FloatType()), "part": T.StringType()}
    return types.get(required.kind)


def vector_elements(raw: pa.Array) -> pa.Array:
    """Return vectors as lists of floats, with a null for an element that is no number."""
    if not is_text(raw):
        return raw.cast(pa.list_(pa.float32()), safe=False)
    # NumPy writes no commas.
    lists = pc.split_pattern_regex(pc.utf8_trim(raw, "[] \t\r\n"), r"[\s,]+")
    elements = parse_numbers(lists.flatten(), decimal=".").values.cast(pa.float32(), safe=False)
    return pa.ListArray.from_arrays(lists.offsets, elements, mask=lists.is_null())


def _faults(raw: pa.Array, required: RequiredColumn, checks: Checks, *, may_be_null: bool) -> pa.Array | None:
    name = required.name
    faults: dict[int, str] = {}
    is_null = as_mask(raw.is_null()) if raw.null_count else np.zeros(len(raw), bool)
    is_covariate = required.key in ("series.future", "series.past", "series.static")
    advice = "; name a category in series.categorical too" if is_covariate else ""
    for failed, reason in reversed(checks):
        if len(rows := np.flatnonzero(failed & ~is_null)):
            shown = (str(value)[:_MOST_CHARACTERS_SHOWN] for value in raw.take(rows).to_pylist())
            faults |= {row: f"{name} '{text}' {reason}{advice}" for row, text in zip(rows.tolist(), shown, strict=True)}
    if not may_be_null:
        faults |= dict.fromkeys(np.flatnonzero(is_null).tolist(), f"{name} is empty")
    return pa.array(map(faults.get, range(len(raw))), pa.string()) if faults else None


def _filter_of_negatives(required: RequiredColumn) -> str:
    """A weight of 0 counts for nothing, but a grade of 0 is an item that was not wanted."""
    condition = f"{sql_name(required.name)} {'>' if required.key == 'label.weight' else '>='} 0"
    return f"data.where: {json.dumps(condition, ensure_ascii=False) if '`' in condition else condition}"


def _numbers(raw: pa.Array, required: RequiredColumn, value_format: ValueFormat) -> tuple[pa.Array, Checks]:
    kind = required.kind
    checks: Checks = []
    is_missing = np.zeros(len(raw), bool)
    if is_text(raw):
        values, doubtful = parse_numbers(
            raw,
            decimal=value_format.decimal,
            is_point_in_doubt=value_format.is_point_in_doubt,
            is_label=kind != "number",
        )
        checks += [(rows, reason) for reason, rows in doubtful.items()]
        if values.null_count > raw.null_count:
            is_missing = as_mask(pc.is_in(pc.ascii_lower(pc.utf8_trim_whitespace(raw)), pa.array(MISSING_NUMBERS)))
    else:
        # A decimal goes through its text, since Arrow's own conversion is not the nearest double.
        values = (raw.cast(pa.string()) if pa.types.is_decimal(raw.type) else raw).cast(pa.float64(), safe=False)
    if kind == "number":
        if values.null_count > raw.null_count:
            checks.append((as_mask(values.is_null()) & ~is_missing, "is not a number"))
        return values, checks

    numbers = values.to_numpy(zero_copy_only=False)
    hint = "; for dates, set series.frequency to such as D" if kind == "step" else ""
    checks.append((~np.isfinite(numbers), f"is not a number{hint}"))
    if OPTIONAL_KINDS.get(kind, kind) == "binary":
        reason = "is not 0 or 1; set label.binarize to mean, or to a threshold, or label.task to regression"
        checks.append(((numbers != 0) & (numbers != 1), reason))
    if kind == "step":
        checks.append((numbers != np.rint(numbers), "is not a whole number"))
    if kind == "amount":
        checks.append((numbers < 0, f"is negative; to leave such rows out, set {_filter_of_negatives(required)}"))
    if kind == "order":
        is_unfit = (numbers != np.rint(numbers)) | (np.abs(numbers) >= 2**ORDER_BITS)
        checks.append((is_unfit, "is not a whole number of up to 12 digits, which data.order needs"))
    if kind in OPTIONAL_KINDS:
        is_missing = is_missing | as_mask(pc.is_nan(values))
        return pc.if_else(is_missing, None, values), [(failed & ~is_missing, reason) for failed, reason in checks]
    return values, checks


def _times(raw: pa.Array, form: TimeForm, zone: str) -> tuple[pa.Array, Checks]:
    times = parse_times(raw, form)
    values = pa.array(times.instants(form.zone or zone), pa.timestamp("us", "UTC"), mask=~times.is_valid)
    if values.null_count == raw.null_count:
        return values, []
    if form.pattern:
        return values, [(~times.is_valid, f"does not match data.time_format, {form.pattern}")]
    checks: Checks = []
    if is_text(raw) and not form.first:
        is_ambiguous = as_mask(pc.match_substring_regex(time_text(raw), DAY_AND_MONTH))
        if is_ambiguous.any():
            day_first, month_first = patterns_like(time_text(raw)[int(is_ambiguous.argmax())].as_py())
            advice = f"may have its day or its month first; set data.time_format to '{day_first}' or '{month_first}'"
            checks.append((is_ambiguous, advice))
    if form.unit or form.compact or form.first:
        reason = f"is not a time, in a column of {form.description}; set data.time_format or data.time_unit"
    else:
        reason = "is not a time; set data.time_format"
    return values, [*checks, (~times.is_valid, reason)]


def _vectors(raw: pa.Array, length: int | None) -> tuple[pa.Array, Checks]:
    vectors = vector_elements(raw)
    lengths = pc.list_value_length(vectors).fill_null(0).to_numpy()
    is_finite = np.isfinite(vectors.flatten().to_numpy(zero_copy_only=False))
    rows_with_other = np.repeat(np.arange(len(raw)), lengths)[~is_finite]
    return vectors, [
        (lengths != length, f"does not have {length} numbers, which features.vector needs"),
        (
            np.bincount(rows_with_other, minlength=len(raw)) > 0,
            "has NaN, an infinity, or something that is not a number",
        ),
    ]
