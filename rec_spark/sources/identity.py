"""A row's identity is the hash of its key columns, plus its occurrence number among the rows with that key."""

from collections.abc import Collection, Sequence
from typing import Literal

from pyspark.sql import Column, DataFrame, Window, WindowSpec
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.lake.columns import as_text, column, normalized_name, optimizer_barrier
from rec_spark.lake.parquet import stored
from rec_spark.records import Record
from rec_spark.sources.parsing import ValueFormat, as_number
from rec_spark.sources.times import parse_time

KEY_HASH = "_rec_spark_key"
OCCURRENCE = "_rec_spark_occurrence"
SOURCE_ORDER = "_rec_spark_order"
"""A number that rises from row to row within a block of a file. Only a sequence model's raw table has it."""
POSITION = "_rec_spark_position"
"""The column that orders the blocks of a source's files. The order stays the same when rows are appended."""

VARIANT = "_rec_spark_variant"
"""In a pinned table, the number of a row's values among the different ones that the rows with its key have."""

_VALUES = "_rec_spark_other_values"
_START = "_rec_spark_start"
_ROWS_TO_CHOOSE_KEY = 100_000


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
    ordered = sorted(present_in(frame, columns), key=lambda key_column: normalized_name(key_column.name))
    return optimizer_barrier(
        F.xxhash64(F.lit(0), *(_canonical(frame, key_column, value_format) for key_column in ordered))
    )


def canonical_id(frame: DataFrame, name: str) -> Column:
    """Return an id as text that is the same for `7`, `7.0` and `"7.0"`. A list's ids are joined by `|`."""
    text = as_text(frame, name)
    if isinstance(frame.schema[name].dataType, T.ArrayType):
        return F.array_join(text, "|")
    return F.when(text.endswith(".0"), F.regexp_replace(text, r"^(-?\d+)\.0$", "$1")).otherwise(text)


def narrowest_key(frame: DataFrame, candidates: Sequence[Sequence[KeyColumn]], value_format: ValueFormat) -> RowKey:
    """Choose the first candidate that has as many distinct values in the first rows as the last, widest one."""
    hashes = frame.select(*(values_hash(frame, columns, value_format) for columns in candidates))
    # `take` reads one partition after another until it has enough, while any other action would start on all of them.
    sample = hashes.take(_ROWS_TO_CHOOSE_KEY)
    distinct_counts = [len({row[index] for row in sample}) for index in range(len(candidates))]
    first_sufficient = distinct_counts.index(distinct_counts[-1])
    columns = tuple(candidates[first_sufficient])
    names = {key_column.name for key_column in columns}
    return RowKey(columns=columns, other_columns=tuple(each for each in candidates[-1] if each.name not in names))


def with_identity(
    frame: DataFrame, key: RowKey, value_format: ValueFormat, *, earlier: DataFrame | None = None
) -> DataFrame:
    """Add `KEY_HASH` and `OCCURRENCE`, and drop `POSITION`. Numbering continues after the rows of `earlier`."""
    keyed = frame.withColumn(KEY_HASH, values_hash(frame, key.columns, value_format))
    if key.is_explicit:
        return keyed.withColumn(OCCURRENCE, F.lit(0).cast("long")).drop(POSITION)
    numbered = _numbered(_in_source_order(keyed), Window.partitionBy(KEY_HASH))
    if earlier is None:
        return numbered
    continued = F.col(OCCURRENCE) + F.coalesce(F.col(_START), F.lit(0))
    joined = numbered.join(_next_occurrences(earlier), KEY_HASH, "left").withColumn(OCCURRENCE, continued)
    return joined.select(*map(column, numbered.columns))


def with_pinned_identity(table: DataFrame, key: RowKey, value_format: ValueFormat) -> DataFrame:
    """Do what `with_identity` does for a user's Delta table, whose rows change their order when it is compacted.

    Rows are numbered only among those that are equal in the key's other columns too, so it does not matter which gets
    which number. Rows that differ there share their numbers, and so their splits, and `VARIANT` tells them apart.
    """
    if not key.other_columns:
        return with_identity(table, key, value_format)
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


def has_line_numbers(frame: DataFrame) -> bool:
    """Whether `POSITION` tells each row apart, and is the same on every read."""
    return POSITION in frame.columns and "line" in frame.schema[POSITION].dataType.names  # type: ignore[attr-defined]


def with_identity_from_keys(
    frame: DataFrame,
    key: RowKey,
    value_format: ValueFormat,
    keys: DataFrame,
    *,
    earlier: DataFrame | None,
    scratch: str,
) -> DataFrame:
    """Do what `with_identity` does, given every row's `KEY_HASH` and `POSITION` in `keys`.

    Only the keys that repeat are sorted. They are usually few enough to broadcast, so the rows need no shuffle.
    """
    # Nearly all keys differ, so counting them before the shuffle would only cost time.
    by_key = keys.repartition(KEY_HASH).groupBy(KEY_HASH).count()
    repeated = by_key.where(F.col("count") > 1).select(KEY_HASH, F.lit(0).cast("long").alias(_START))
    if earlier is not None:
        continued = by_key.join(_next_occurrences(earlier), KEY_HASH, "left")
        continued = continued.where((F.col("count") > 1) | F.col(_START).isNotNull())
        repeated = continued.select(KEY_HASH, F.coalesce(F.col(_START), F.lit(0)).alias(_START))
    occurrence = F.row_number().over(Window.partitionBy(KEY_HASH).orderBy(POSITION)) - 1 + F.col(_START)
    numbered = keys.join(stored(repeated, f"{scratch}/repeated"), KEY_HASH).withColumn(OCCURRENCE, occurrence)
    later_occurrences = stored(numbered.where(F.col(OCCURRENCE) > 0).select(POSITION, OCCURRENCE), f"{scratch}/numbers")

    keyed = frame.withColumn(KEY_HASH, values_hash(frame, key.columns, value_format))
    if later_occurrences.isEmpty():
        return keyed.withColumn(OCCURRENCE, F.lit(0).cast("long")).drop(POSITION)
    joined = keyed.join(later_occurrences, POSITION, "left").withColumn(OCCURRENCE, F.coalesce(OCCURRENCE, F.lit(0)))
    return joined.select(*(column(name) for name in keyed.columns if name != POSITION), OCCURRENCE)


def _next_occurrences(earlier: DataFrame) -> DataFrame:
    return earlier.groupBy(KEY_HASH).agg((F.max(OCCURRENCE) + 1).alias(_START))


def row_id() -> Column:
    return F.xxhash64(KEY_HASH, OCCURRENCE)


def has_row_ids(table: DataFrame) -> bool:
    """Whether a Delta table that was just read tracks its rows, by ids that rise and that outlast a compaction."""
    return "row_id" in table.select(table.metadataColumn("_metadata")).schema[0].dataType.names  # type: ignore[attr-defined]


def with_delta_position(table: DataFrame) -> DataFrame:
    """Add `POSITION` to a Delta table that was just read. Its older rows come first."""
    by_file = ("file_modification_time", "file_path", "file_block_start")
    return _with_position(table, ("row_id",) if has_row_ids(table) else by_file)


def with_file_position(files: DataFrame) -> DataFrame:
    """Add `POSITION` to rows that were just read from files. It orders them by path, then by offset within the file."""
    return _with_position(files, ("file_path", "file_block_start"))


def _with_position(frame: DataFrame, fields: Sequence[str]) -> DataFrame:
    # The source may have a column of that name too.
    metadata = frame.metadataColumn("_metadata")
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
    name = key_column.name
    if key_column.kind == "number":
        # Single precision makes a float column equal to the text or the double that it was converted from.
        return F.coalesce(as_number(frame, name, value_format).cast("float"), F.lit(float("nan")).cast("float"))
    if key_column.kind == "time":
        time, _ = parse_time(column(name), frame.schema[name].dataType, value_format.time)
        return F.coalesce(F.unix_micros(time), F.lit(-1))
    return F.coalesce(canonical_id(frame, name), F.lit(""))
