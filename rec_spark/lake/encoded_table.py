"""Write the encoded table that training reads. It is shuffled, and cut into files of a bounded size."""

import math
from collections.abc import Iterable, Iterator

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame, SparkSession
from pyspark.sql import functions as F

from rec_spark.config.data import SPLITS
from rec_spark.errors import RecSparkError
from rec_spark.lake import tables
from rec_spark.lake.arrow import ArrowMap, map_batches, whole_lists
from rec_spark.lake.block_shuffle import shuffled_in_blocks
from rec_spark.lake.session import with_settings
from rec_spark.lake.splits import ROW_HASH, SPLIT
from rec_spark.readers.packing import pack, unpack
from rec_spark.readers.parquet import row_groups
from rec_spark.readers.plan import RowGroup

PARTITION = "split"
SORT_SCHEMA = f"{PARTITION} string, order long, key long"
# Beside the three splits, the table of a model with implicit feedback has a row for each item, and the users and the
# items of the top-k problem on which it is validated.
QUERIES = "queries"
VALIDATION_ITEMS = "candidates"
CATALOGUE = "catalogue"
_PARTITIONS = (*SPLITS, QUERIES, VALIDATION_ITEMS, CATALOGUE)
# These bound a reader's memory, since it holds a few files at once.
_BYTES_PER_FILE = 48 * 2**20
_MOST_ROWS_PER_FILE = 500_000
_FILES_PER_TASK = 4
# Spark gives buckets to tasks by a hash, so small ones are shared out more evenly.
_BUCKETS_PER_FILE = 4
USUAL_BAG_SIZE = 16


def sort_columns(seed: int, list_key: Column | None = None) -> dict[str, Column]:
    """Return the last columns that `write_encoded` expects: the row's split, and the two keys to sort by."""
    order = F.xxhash64(F.col(ROW_HASH), F.lit(seed))
    return {
        PARTITION: F.col(SPLIT),
        "order": order,
        "key": order if list_key is None else F.xxhash64(list_key, F.lit(seed)),
    }


def write_encoded(
    encoded: DataFrame | ArrowMap,
    location: str,
    *,
    rows: int,
    list_length: float | None = None,
    values_per_cell: float = USUAL_BAG_SIZE,
) -> tables.Snapshot:
    """Shuffle and store the rows. With `list_length`, each list is stored as one row, so no reader can cut it.

    `rows` is the number of rows, and `values_per_cell` is roughly how many numbers a binary cell holds.
    """
    frame = encoded.frame() if isinstance(encoded, ArrowMap) else encoded
    types = [data_type for _, data_type in frame.dtypes]
    bytes_per_row = sum(4 * values_per_cell if data_type == "binary" else 4 for data_type in types)
    rows_per_file = min(math.ceil(_BYTES_PER_FILE / bytes_per_row), _MOST_ROWS_PER_FILE)
    file_count = math.ceil(rows / rows_per_file)
    tasks = math.ceil(file_count / _FILES_PER_TASK)
    # A bucket of blocks must fit in memory, so only rows of a known size are shuffled that way.
    if isinstance(encoded, ArrowMap) and tasks > 1 and not list_length and "binary" not in types:
        shuffled = shuffled_in_blocks(encoded, _PARTITIONS, buckets=_BUCKETS_PER_FILE * file_count, tasks=tasks)
    else:
        shuffled = frame.repartition(tasks, "key").sortWithinPartitions(PARTITION, "key", "order").drop("order")
    if list_length:
        *stored_names, _key = shuffled.columns
        schema = ", ".join(f"{name} {'string' if name == PARTITION else 'binary'}" for name in stored_names)
        shuffled = map_batches(shuffled, _pack_lists, schema)
    options = tables.PLAIN_FILES | {"maxRecordsPerFile": str(math.ceil(rows_per_file / (list_length or 1)))}
    # With a file open for each partition, Spark does not sort the rows again.
    with with_settings(frame.sparkSession, {"spark.sql.maxConcurrentOutputFileWriters": str(len(_PARTITIONS) + 1)}):
        return tables.overwrite(shuffled.drop("key"), location, partition_by=PARTITION, options=options)


def _pack_lists(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Turn each list into one row, whose binary cells hold the values of all its rows."""
    for batch, lengths in whole_lists(batches):
        *stored_names, _key = batch.schema.names
        starts = np.cumsum(lengths) - lengths
        arrays = []
        for name, values in zip(stored_names, batch.columns, strict=False):
            if name == PARTITION:
                arrays.append(values.take(starts))
            elif pa.types.is_binary(values.type):
                sizes = pc.binary_length(values).to_numpy()
                arrays.append(pack(unpack(values, "uint8"), np.add.reduceat(sizes, starts)))
            else:
                arrays.append(pack(values.to_numpy(), lengths))
        yield pa.record_batch(arrays, stored_names)


def partition_row_groups(spark: SparkSession, table: tables.Snapshot) -> dict[str, tuple[RowGroup, ...]]:
    """Return the row groups of each partition that has rows, after checking that they hold all the table's rows."""
    frame = table.read(spark)
    files = tables.partition_files(frame, table.location, PARTITION)
    groups = {partition: tuple(row_groups(paths)) for partition, paths in files.items()}
    listed_rows = sum(group.rows for partition_groups in groups.values() for group in partition_groups)
    # Delta answers this from its log.
    table_rows = frame.count()
    if listed_rows != table_rows:
        raise RecSparkError(
            f"The table {table.location} has {table_rows:,} rows, but the files that Spark lists for its splits have "
            f"{listed_rows:,}. Training reads those files, so nothing else may change the table. "
            "Remove it, and run `rec-spark prepare`."
        )
    return groups
