"""Which of a source's columns a config uses, and names that Spark can take for all of them."""

import re
from collections.abc import Collection, Mapping, Sequence
from fnmatch import fnmatchcase

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import column, normalized_name

_DERIVED = "rec_spark.derived"
# Spark and Delta give these names to columns of their own.
_RESERVED = ("_metadata", "_change_type", "_commit_version", "_commit_timestamp", "__is_cdc")


def matches(name: str, patterns: Collection[str]) -> bool:
    """Whether one of the names or globs means this column, or a field in it, whatever the letter case."""
    name = normalized_name(name)
    for pattern in map(normalized_name, patterns):
        # Only `*` and `?` are wildcards, so a bracket is escaped.
        if fnmatchcase(name, pattern.replace("[", "[[]")) or pattern.startswith(f"{name}."):
            return True
    return False


def distinct_names(names: Sequence[str], used: Collection[str], *, source: str) -> list[str]:
    """Number the later of two columns with one name, as `note_2`. If that name is `used`, refuse the source."""
    taken = set(map(normalized_name, names))
    seen: set[str] = set()
    distinct = []
    for name in names:
        is_repeated = normalized_name(name) in seen
        if is_repeated and matches(name, used):
            first = next(other for other in names if normalized_name(other) == normalized_name(name))
            raise RecSparkError(f"{source} has more than one column named {first!r}. Rename one.")
        seen.add(normalized_name(name))
        if is_repeated or not name or (name.lower() in _RESERVED and not matches(name, used)):
            numbered = (f"{name}_{number}" for number in range(2, len(names) + 3))
            name = next(other for other in numbered if normalized_name(other) not in taken)
            taken.add(normalized_name(name))
        distinct.append(name)
    return distinct


def is_numbered_from(name: str, original: str) -> bool:
    """Whether `distinct_names` could have given this name to that column."""
    return bool(re.fullmatch(rf"{re.escape(original)}_\d+", name))


def with_names_spelled_as(frame: DataFrame, wanted: Collection[str], *, source: str) -> DataFrame:
    """Give the frame each of the `wanted` names that it has in some way.

    A column may differ in letter case or spacing, and `device.kind` may be a field of the struct `device`.
    """
    spellings = {normalized_name(name): name for name in wanted}
    names = [
        spellings.get(normalized_name(name), name) for name in distinct_names(frame.columns, wanted, source=source)
    ]
    frame = frame.toDF(*names)
    fields = {name: _nested_field(frame, name) for name in wanted if "." in name and name not in names}
    return _with_derived(frame, {name: field for name, field in fields.items() if field is not None})


def with_implied_columns(frame: DataFrame, values: Mapping[str, str]) -> DataFrame:
    """Add each of these columns that the frame lacks, with one value in every row."""
    return _with_derived(frame, {name: F.lit(value) for name, value in values.items() if name not in frame.columns})


def own_columns(frame: DataFrame) -> list[str]:
    """Return the columns that the source itself has, without the nested fields and the implied columns."""
    return [field.name for field in frame.schema if _DERIVED not in field.metadata]


def field_paths(name: str, data_type: T.DataType) -> list[str]:
    """Return the names by which a config can mean the fields of a column, or just its own name if it has none."""
    if not isinstance(data_type, T.StructType):
        return [name]
    return [path for field in data_type for path in field_paths(f"{name}.{field.name}", field.dataType)]


def _with_derived(frame: DataFrame, columns: Mapping[str, Column]) -> DataFrame:
    if not columns:
        return frame
    return frame.select("*", *(value.alias(name, metadata={_DERIVED: True}) for name, value in columns.items()))


def _nested_field(frame: DataFrame, path: str) -> Column | None:
    for field in frame.schema:
        if path.casefold().startswith(f"{field.name.casefold()}."):
            value = _field_of(column(field.name), field.dataType, path[len(field.name) + 1 :])
            if value is not None:
                return value
    return None


def _field_of(value: Column, data_type: T.DataType, path: str) -> Column | None:
    if isinstance(data_type, T.MapType) and isinstance(data_type.keyType, T.StringType):
        return F.try_element_at(value, F.lit(path))
    # The field of a list of structs is a list.
    struct = data_type.elementType if isinstance(data_type, T.ArrayType) else data_type
    for field in struct if isinstance(struct, T.StructType) else ():
        if normalized_name(field.name) == normalized_name(path):
            return value.getField(field.name)
        if path.casefold().startswith(f"{field.name.casefold()}."):
            return _field_of(value.getField(field.name), field.dataType, path[len(field.name) + 1 :])
    return None
