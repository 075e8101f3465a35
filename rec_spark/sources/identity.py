"""A row's identity is the hash of its key columns, plus its occurrence number among the rows with that key."""

from collections.abc import Collection, Sequence
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, Window, WindowSpec
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.config.columns import RequiredColumn
from rec_spark.features.fitted import Columns
from rec_spark.lake.columns import as_text, column, file_metadata, normalized_name, optimizer_barrier
from rec_spark.lake.tasks import named_columns
from rec_spark.lake.xxhash import xxhash64
from rec_spark.records import Record
from rec_spark.sources.parsing import POSITION
from rec_spark.sources.spark_values import parse_expression
from rec_spark.sources.values import ValueFormat, parse_column

KEY_HASH = "_rec_spark_key"
OCCURRENCE = "_rec_spark_occurrence"
SOURCE_ORDER = "_rec_spark_order"
"""A number that rises from row to row within a block of a file. Only a sequence model's raw table has it."""

VARIANT = "_rec_spark_variant"
"""In a pinned table, the number of a row's values among the different ones that the rows with its key have."""

_VALUES = "_rec_spark_other_values"
_SPELLED = "_rec_spark_spelled_"
_WHOLE_WITH_POINT = r"^(-?\d+)\.0$"


class KeyColumn(Record):
    name: str
    kind: Literal["id", "number", "time"]
    """How the values are compared, whatever their type in the source."""


class RowKey(Record):
    """The columns that identify a row. The first ingest chooses them, and later config edits do not change them."""

    columns: tuple[KeyColumn, ...]
    is_explicit: bool = False
    """Whether `split.key` names them. Rows with equal keys then share one identity, and are not numbered."""
    other_columns: tuple[KeyColumn, ...] = ()
    """The other columns that the config used when the key was chosen."""
    ties_in_source_order: bool = False
    """Whether a sequence model's `last_n` takes the rows of one instant in the order of `SOURCE_ORDER`."""

    @property
    def has_time(self) -> bool:
        return any(key_column.kind == "time" for key_column in self.columns)


def present_in(frame: DataFrame, columns: Sequence[KeyColumn]) -> list[KeyColumn]:
    """Return the key columns that a frame has, with their names as the frame spells them."""
    spellings = {normalized_name(name): name for name in frame.columns}
    return [
        key_column.model_copy(update={"name": spellings[normalized_name(key_column.name)]})
        for key_column in columns
        if normalized_name(key_column.name) in spellings
    ]


def values_hash(frame: DataFrame, columns: Sequence[KeyColumn], value_format: ValueFormat) -> Column:
    """Hash the frame's values in these columns, whatever their order and types."""
    ordered = _in_hashed_order(present_in(frame, columns))
    return optimizer_barrier(
        F.xxhash64(F.lit(0), *(_canonical(frame, key_column, value_format) for key_column in ordered))
    )


def canonical_id(frame: DataFrame, name: str) -> Column:
    """Return an id as text that is the same for `7`, `7.0` and `"7.0"`. A list's ids are joined by `|`."""
    text = as_text(frame, name)
    if isinstance(frame.schema[name].dataType, T.ArrayType):
        return F.array_join(text, "|")
    return F.when(text.endswith(".0"), F.regexp_replace(text, _WHOLE_WITH_POINT, "$1")).otherwise(text)


def hash_rows(
    raw: Columns, typed: Columns, columns: Sequence[KeyColumn], value_format: ValueFormat, zone: str
) -> np.ndarray:
    """Give a batch the hashes that `values_hash` gives. `typed` has those `raw` columns that are parsed already."""
    inputs: list[pa.Array | np.ndarray] = []
    for key_column in _in_hashed_order(columns):
        name, is_time = key_column.name, key_column.kind == "time"
        if key_column.kind == "id":
            text = raw.get(_SPELLED + name, raw[name]).cast(pa.string()).fill_null("")
            has_point = pc.any(pc.ends_with(text, ".0")).as_py() and _SPELLED + name not in raw
            inputs.append(pc.replace_substring_regex(text, _WHOLE_WITH_POINT, r"\1") if has_point else text)
            continue
        is_parsed = typed[name].type == (pa.timestamp("us", "UTC") if is_time else pa.float64())
        values = typed[name] if is_parsed else parse_column(raw[name], _required(key_column), value_format, zone)[0]
        if is_time:
            inputs.append(values.cast(pa.int64()).fill_null(-1).to_numpy())
        else:
            inputs.append(values.cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False))
    return xxhash64(0, *inputs)


def spelled_by_spark(frame: DataFrame, columns: Sequence[KeyColumn]) -> dict[str, Column]:
    """Return the columns that `hash_rows` needs besides the frame's: the ids that Arrow would spell in another way."""
    alike = T.StringType | T.IntegralType | T.BooleanType | T.DateType
    names = [
        each.name for each in columns if each.kind == "id" and not isinstance(frame.schema[each.name].dataType, alike)
    ]
    return {_SPELLED + name: canonical_id(frame, name) for name in names}


def narrowest_key(
    first_rows: Sequence[pa.RecordBatch],
    candidates: Sequence[Sequence[KeyColumn]],
    value_format: ValueFormat,
    zone: str,
) -> RowKey:
    """Choose the first candidate that has as many distinct values in the first rows as the last, widest one."""

    def distinct_count(columns: Sequence[KeyColumn]) -> int:
        hashes = [hash_rows(batch, batch, columns, value_format, zone) for batch in map(named_columns, first_rows)]
        return len(np.unique(np.concatenate([np.empty(0, np.int64), *hashes])))

    distinct_counts = list(map(distinct_count, candidates))
    columns = tuple(candidates[distinct_counts.index(distinct_counts[-1])])
    names = {key_column.name for key_column in columns}
    return RowKey(columns=columns, other_columns=tuple(each for each in candidates[-1] if each.name not in names))


def with_key(frame: DataFrame, key: RowKey, value_format: ValueFormat) -> DataFrame:
    """Add `KEY_HASH` to rows that need no numbers, and an `OCCURRENCE` of 0."""
    return frame.withColumns(
        {KEY_HASH: values_hash(frame, key.columns, value_format), OCCURRENCE: F.lit(0).cast("long")}
    )


def with_pinned_identity(table: DataFrame, key: RowKey, value_format: ValueFormat) -> DataFrame:
    """Add `KEY_HASH` and `OCCURRENCE` to a user's Delta table, whose rows change their order when it is compacted.

    Rows are numbered only among those that are equal in the key's other columns too, so it does not matter which gets
    which number. Rows that differ there share their numbers, and so their splits, and `VARIANT` tells them apart.
    """
    if not key.other_columns:
        return _numbered(_in_source_order(with_key(table, key, value_format)), Window.partitionBy(KEY_HASH))
    hashes = {KEY_HASH: key.columns, _VALUES: key.other_columns}
    keyed = table.withColumns({name: values_hash(table, columns, value_format) for name, columns in hashes.items()})
    # The second window needs no shuffle of its own after the first.
    variant = F.dense_rank().over(Window.partitionBy(KEY_HASH).orderBy(_VALUES)) - 1
    varied = _in_source_order(keyed).withColumn(VARIANT, variant)
    return _numbered(varied, Window.partitionBy(KEY_HASH, _VALUES)).drop(_VALUES)


def _in_source_order(keyed: DataFrame) -> DataFrame:
    # One task reads a block from start to end, so an increasing id orders the rows within it.
    block = [F.col(POSITION).alias("block")] if POSITION in keyed.columns else []
    return keyed.withColumn(POSITION, F.struct(*block, F.monotonically_increasing_id().alias("row")))


def _numbered(keyed: DataFrame, equal_rows: WindowSpec) -> DataFrame:
    occurrence = F.row_number().over(equal_rows.orderBy(POSITION)).cast("long") - 1
    return keyed.withColumn(OCCURRENCE, occurrence).drop(POSITION)


def row_id() -> Column:
    return F.xxhash64(KEY_HASH, OCCURRENCE)


def has_row_ids(table: DataFrame) -> bool:
    """Whether a Delta table that was just read tracks its rows, by ids that rise and that outlast a compaction."""
    return "row_id" in table.select(file_metadata(table)).schema[0].dataType.names  # type: ignore[attr-defined]


def with_delta_position(table: DataFrame) -> DataFrame:
    """Add `POSITION` to a Delta table that was just read. Its older rows come first."""
    by_file = ("file_modification_time", "file_path", "file_block_start")
    return _with_position(table, ("row_id",) if has_row_ids(table) else by_file)


def with_file_position(files: DataFrame) -> DataFrame:
    """Add `POSITION` to rows that were just read from files. It orders them by path, then by offset within the file."""
    return _with_position(files, ("file_path", "file_block_start"))


def _with_position(frame: DataFrame, fields: Sequence[str]) -> DataFrame:
    metadata = file_metadata(frame)
    return frame.withColumn(POSITION, F.struct(*(metadata.getField(field).alias(field) for field in fields)))


def content_hash(frame: DataFrame, *, numbers: Collection[str]) -> Column:
    """Hash all of a row's values. Stored models repeat their splits by it, so it must never change."""
    values = []
    for field in sorted(frame.schema, key=lambda field: field.name.casefold()):
        value = column(field.name)
        keeps_type = field.name in numbers or isinstance(field.dataType, T.TimestampType)
        values.append(value if keeps_type else value.cast("string"))
    return optimizer_barrier(F.xxhash64(*values))


def _canonical(frame: DataFrame, key_column: KeyColumn, value_format: ValueFormat) -> Column:
    """Return a value that is never null, since `xxhash64` skips a null and would confuse two columns."""
    if key_column.kind == "id":
        return F.coalesce(canonical_id(frame, key_column.name), F.lit(""))
    value, _ = parse_expression(frame, _required(key_column), value_format)
    if key_column.kind == "time":
        return F.coalesce(F.unix_micros(value), F.lit(-1))
    # Single precision makes a float column equal to the text or the double that it was converted from.
    return F.coalesce(value.cast("float"), F.lit(float("nan")).cast("float"))


def _required(key_column: KeyColumn) -> RequiredColumn:
    return RequiredColumn(key_column.name, "time" if key_column.kind == "time" else "label", "split.key")


def _in_hashed_order(columns: Sequence[KeyColumn]) -> list[KeyColumn]:
    return sorted(columns, key=lambda key_column: normalized_name(key_column.name))
