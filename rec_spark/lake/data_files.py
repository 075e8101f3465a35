"""The Parquet files of our own tables, which tasks write and read themselves."""

import math
import uuid
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql.types import StructType

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.lake.faults import PIN_AGAIN
from rec_spark.lake.parquet import path_to_read
from rec_spark.lake.tasks import ArrowRows, task_number
from rec_spark.readers.parquet import open_parquet

_ROWS_PER_BATCH = 131_072
# A task holds a file's rows until it writes them.
BYTES_PER_FILE = 128 * 2**20


class DataFile(NamedTuple):
    path: str
    rows: int
    size: int
    """The bytes that its rows take in memory."""
    stored_size: int
    partition: str | None = None
    oldest: int | None = None
    """The earliest of its rows' times in microseconds, if they have times."""
    newest: int | None = None


def write_file(
    folder: str, rows: pa.Table, *, time: str | None = None, partition: str | None = None, has_repeats: bool = True
) -> DataFile:
    """Write a file of one row group. Its name is new, so another attempt of the task cannot touch it."""
    path = storage.join(folder, f"part-{task_number():05d}-{uuid.uuid4().hex}.parquet")
    has_times = time in rows.column_names and pa.types.is_timestamp(rows[time].type)
    content = pa.BufferOutputStream()
    pq.write_table(
        rows,
        content,
        row_group_size=max(rows.num_rows, 1),
        use_dictionary=has_repeats,
        # Parquet fills this much of a dictionary before it gives up on a column of rare ids.
        dictionary_pagesize_limit=2**17,
        # Statistics are slow to keep and may hold ids. Those of the time let `data.window` skip files.
        write_statistics=[time] if has_times else False,
        store_schema=False,
    )
    buffer = content.getvalue()
    with storage.open_file(path, "wb") as file:
        file.write(memoryview(buffer))
    times = pc.min_max(rows[time].cast(pa.int64())).as_py() if has_times else {}
    return DataFile(path, rows.num_rows, rows.nbytes, buffer.size, partition, times.get("min"), times.get("max"))


def in_tables(batches: Iterable[pa.RecordBatch], *, most_rows: float = math.inf) -> Iterator[pa.Table]:
    """Gather batches into the tables of whole files. A file ends with the batch that fills it."""
    pending, size, row_count = [], 0, 0
    for batch in (batch for batch in batches if batch.num_rows):
        pending.append(batch)
        size, row_count = size + batch.nbytes, row_count + batch.num_rows
        if size >= BYTES_PER_FILE or row_count >= most_rows:
            yield pa.Table.from_batches(pending)
            pending, size, row_count = [], 0, 0
    if pending:
        yield pa.Table.from_batches(pending)


def write_files(
    rows: ArrowRows, folder: str, *, time: str | None = None, most_rows: float = math.inf
) -> list[DataFile]:
    """Write the rows, and return the files in their order. Any other file in `folder` is that of a failed attempt."""
    written = rows.results(
        lambda batches: [write_file(folder, table, time=time) for table in in_tables(batches, most_rows=most_rows)]
    )
    return [DataFile(*fields) for files in written for fields in files]


def read_file(
    path: str, columns: Sequence[str] | None = None, *, groups: Sequence[int] | None = None
) -> Iterator[pa.RecordBatch]:
    try:
        with open_parquet(path) as file:
            parquet = pq.ParquetFile(file, pre_buffer=not storage.is_on_disk(path), coerce_int96_timestamp_unit="us")
            # `iter_batches` would take a dot in a name for the path of a field.
            leaves = [
                index for index, (name, *_) in enumerate(parquet.reader.column_paths) if name in (columns or [name])
            ]
            groups = range(parquet.num_row_groups) if groups is None else groups
            for batch in parquet.reader.iter_batches(_ROWS_PER_BATCH, groups, leaves, use_threads=False):
                yield batch.select(list(columns)) if columns else batch
    except FileNotFoundError:
        raise RecSparkError(f"The file {path} is gone. {PIN_AGAIN}") from None


def rows_of_files(spark: SparkSession, files: Sequence[DataFile], columns: Sequence[str] | None) -> ArrowRows:
    return ArrowRows.of_pieces(spark, [(partial(read_file, file.path, columns), file.size) for file in files])


def frame_of_files(spark: SparkSession, files: Sequence[DataFile], schema: StructType) -> DataFrame:
    if not files:
        return spark.createDataFrame([], schema)
    reader = spark.read.schema(schema).option("datetimeRebaseMode", "CORRECTED")
    return reader.parquet(*(path_to_read(file.path) for file in files))
