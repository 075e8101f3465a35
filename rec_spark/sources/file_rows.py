"""The rows of a source's files as tasks read them, with the columns of all the files and of their folders."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import pyarrow as pa
from pyspark.sql import types as T

from rec_spark.lake.columns import normalized_name
from rec_spark.lake.tasks import ArrowRows
from rec_spark.sources.parsing import POSITION

POSITION_FIELD = T.StructField(POSITION, T.StructType().add("file_path", "string").add("file_block_start", "long"))
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"


class FileRows(NamedTuple):
    rows: ArrowRows
    schema: T.StructType
    paths: dict[str, str]
    """Each file's path by the key that `POSITION` has for it."""


@dataclass(frozen=True)
class FilePiece:
    """Where a piece's rows come from, and the columns that they must be given."""

    number: int
    start: int
    partitions: Mapping[str, str]
    schema: pa.Schema

    def batch(self, columns: Mapping[str, pa.Array]) -> pa.RecordBatch:
        """Arrange the piece's columns by their names in any spelling. One that its file lacks is null."""
        count = len(next(iter(columns.values())))
        named = {normalized_name(name): values for name, values in columns.items()}
        for name, value in self.partitions.items():
            named[normalized_name(name)] = pa.nulls(count) if value == _NULL_PARTITION else pa.repeat(value, count)
        place = [pa.repeat(file_key(self.number), count), pa.repeat(self.start, count)]
        named[POSITION] = pa.StructArray.from_arrays(place, POSITION_FIELD.dataType.names)  # type: ignore[attr-defined]
        arrays = [named.get(normalized_name(field.name), pa.nulls(count)) for field in self.schema]
        return pa.record_batch(list(map(_as_type, arrays, self.schema.types)), schema=self.schema)


def file_key(number: int) -> str:
    """A row carries its file's number, which is far shorter than its path, and sorts alike."""
    return f"{number:07d}"


def united_names(names: Iterable[str]) -> list[str]:
    """Return each name once, in its first spelling."""
    spellings: dict[str, str] = {}
    for name in names:
        spellings.setdefault(normalized_name(name), name)
    return list(spellings.values())


def _as_type(values: pa.Array, data_type: pa.DataType) -> pa.Array:
    if values.type == pa.null():
        return pa.nulls(len(values), data_type)
    if values.type == pa.string() and data_type == pa.date32():
        values = values.cast(pa.timestamp("s"))
    return values if values.type == data_type else values.cast(data_type)
