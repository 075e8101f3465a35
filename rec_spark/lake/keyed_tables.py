"""Write side tables into a keyed store, in which any process can look their rows up without Spark."""

import math
from collections.abc import Iterable, Iterator, Sequence

import pyarrow as pa
from pyspark.sql import Column
from pyspark.sql import functions as F
from pyspark.sql import types as T

from rec_spark import storage
from rec_spark.features.encoder import columns_of
from rec_spark.features.keyed_store import TABLES_FILE, KeyedTable, KeyedTables, write_keyed_rows
from rec_spark.lake.arrow import map_batches, with_positional_names
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.joins import SideTable
from rec_spark.lake.parquet import materialized
from rec_spark.lake.session import get_session
from rec_spark.lake.shards import write_shards

# A task holds a whole shard while it writes it.
_ROWS_PER_SHARD = 100_000


def write_keyed_store(side_tables: Sequence[SideTable], folder: str, *, scratch: str) -> None:
    """Store every column of the tables that holds values or lists of values."""
    tables = [
        _write(table, f"table{number}", folder, f"{scratch}/keyed{number}") for number, table in enumerate(side_tables)
    ]
    time_zone = get_session().conf.get("spark.sql.session.timeZone")
    KeyedTables(tables=tuple(tables), time_zone=str(time_zone)).write(storage.join(folder, TABLES_FILE))


def _storable(field: T.StructField) -> Column | None:
    data_type, value = field.dataType, column(field.name)
    element_type = data_type.elementType if isinstance(data_type, T.ArrayType) else data_type
    if not isinstance(element_type, T.AtomicType) or isinstance(element_type, T.BinaryType):
        return None
    return value.cast("string") if isinstance(data_type, T.DateType | T.TimestampType | T.TimestampNTZType) else value


def _write(side_table: SideTable, name: str, folder: str, scratch: str) -> KeyedTable:
    frame, key = side_table.frame, list(side_table.key)
    values = {
        field.name: value for field in frame.schema if field.name not in key and (value := _storable(field)) is not None
    }
    rows = with_positional_names(frame, [*(as_text(frame, each) for each in key), *values.values()])
    rows = materialized(rows.dropna(subset=rows.columns[: len(key)]), scratch)
    table = KeyedTable(
        name=name,
        key=tuple(key),
        columns=tuple(values),
        verbatim=tuple(each for each in key if each not in side_table.any_spelling),
        holds_ids_of=dict(side_table.holds_ids_of),
        shard_count=max(math.ceil(rows.count() / _ROWS_PER_SHARD), 1),
    )
    schema = T.StructType().add("hash", "long").add("key", "string")
    for field in rows.schema.fields[len(key) :]:
        schema = schema.add(field)
    names = schema.names

    def with_hashes(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in batches:
            keys, hashes = table.keys_of(columns_of(batch, key))
            yield pa.record_batch([pa.array(hashes), keys, *batch.columns[len(key) :]], names)

    def write_shard(number: int, shard: pa.Table) -> None:
        write_keyed_rows(storage.join(folder, table.file_name(number)), shard.to_batches()[0])

    hashed = map_batches(rows, with_hashes, schema).withColumn("part", F.pmod("hash", F.lit(table.shard_count)))
    return table.model_copy(update={"parts": write_shards(hashed, write_shard, tasks=table.shard_count)})
