"""Write the encoded table that training reads. It is shuffled, and cut into files of a bounded size."""

import math
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import types as T
from pyspark.sql.types import StructField, StructType

from rec_spark import storage
from rec_spark.config.data import SPLITS
from rec_spark.errors import RecSparkError
from rec_spark.lake import delta_log, own_tables
from rec_spark.lake.arrow import whole_lists
from rec_spark.lake.block_shuffle import shuffled_in_blocks
from rec_spark.lake.data_files import DataFile, write_file
from rec_spark.lake.delta_log import TableFiles
from rec_spark.lake.tables import Snapshot
from rec_spark.lake.tasks import ArrowRows, batch_of, sorted_batches
from rec_spark.lake.xxhash import xxhash64
from rec_spark.readers.packing import pack, unpack
from rec_spark.readers.parquet import row_groups
from rec_spark.readers.plan import RowGroup

PARTITION = "split"
_SORT_SCHEMA = f"{PARTITION} string, order long, key long"
_SPARK_TYPES = {"int": T.IntegerType(), "float": T.FloatType(), "binary": T.BinaryType(), "string": T.StringType()}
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


def with_sort_keys(
    columns: Mapping[str, pa.Array],
    split_names: pa.Array,
    row_hashes: pa.Array,
    list_keys: pa.Array | None,
    *,
    seed: int,
) -> pa.RecordBatch:
    """Add the last columns that `write_encoded` expects: the row's split, and the two keys to sort by."""
    order = xxhash64(row_hashes.to_numpy(), seed)
    key = order if list_keys is None else xxhash64(list_keys.to_numpy(), seed)
    return batch_of({**columns, PARTITION: split_names, "order": order, "key": key})


def write_encoded(
    encoded: ArrowRows,
    types: Mapping[str, str],
    location: str,
    *,
    rows: int,
    list_length: float | None = None,
    values_per_cell: float = USUAL_BAG_SIZE,
) -> Snapshot:
    """Shuffle and store the rows. With `list_length`, each list is stored as one row, so no reader can cut it.

    `types` are the SQL types of the columns before the sort keys. `rows` is the number of rows, and `values_per_cell`
    is roughly how many numbers a binary cell holds.
    """
    bytes_per_row = sum(4 * values_per_cell if data_type == "binary" else 4 for data_type in types.values()) + 12
    rows_per_file = min(math.ceil(_BYTES_PER_FILE / bytes_per_row), _MOST_ROWS_PER_FILE)
    file_count = math.ceil(rows / rows_per_file)
    tasks = math.ceil(file_count / _FILES_PER_TASK)
    order = [PARTITION, "key", "order"]
    if encoded.is_small:
        shuffled = encoded.then(partial(sorted_batches, by=order))
    elif "binary" not in types.values():
        # A bucket of blocks must fit in memory, so only rows of a known size are shuffled that way.
        buckets = _BUCKETS_PER_FILE * file_count if file_count > 1 else 1
        shuffled = shuffled_in_blocks(
            encoded, types, PARTITION, _PARTITIONS, buckets=buckets, tasks=tasks, has_lists=bool(list_length)
        )
    else:
        frame = encoded.frame(", ".join([*(f"{name} {each}" for name, each in types.items()), _SORT_SCHEMA]))
        shuffled = ArrowRows.of_frame(frame.repartition(tasks, "key").sortWithinPartitions(*order))
    if list_length:
        shuffled = shuffled.each(lambda batch: batch.select([*types, PARTITION, "key"])).then(_pack_lists)
        types, rows_per_file = dict.fromkeys(types, "binary"), math.ceil(rows_per_file / list_length)

    fields = [StructField(name, _SPARK_TYPES[each]) for name, each in {**types, PARTITION: "string"}.items()]
    with own_tables.new_files(location) as folder:
        written = shuffled.results(partial(_write_partitions, folder, list(types), rows_per_file))
        files = [DataFile(*each) for task_files in written for each in task_files]
        return own_tables.commit(encoded.spark, location, TableFiles(StructType(fields), files, PARTITION))


def _write_partitions(
    folder: str, names: list[str], most_rows: int, batches: Iterable[pa.RecordBatch]
) -> list[DataFile]:
    files = []
    pending: dict[str, pa.Table] = {}

    def write(partition: str, rows: pa.Table) -> None:
        files.append(write_file(f"{folder}/{PARTITION}={partition}", rows, partition=partition, has_repeats=False))

    for batch in batches:
        partitions = batch[PARTITION].unique().to_pylist()
        for partition in partitions:
            part = batch.filter(pc.equal(batch[PARTITION], partition)) if len(partitions) > 1 else batch
            rows = pa.Table.from_batches([part.select(names)])
            rows = pa.concat_tables([pending[partition], rows]) if partition in pending else rows
            while rows.num_rows >= most_rows:
                write(partition, rows.slice(0, most_rows))
                rows = rows.slice(most_rows)
            pending[partition] = rows
    for partition, rows in pending.items():
        if rows.num_rows:
            write(partition, rows)
    return files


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


def partition_files(table: Snapshot) -> dict[str, list[DataFile]]:
    """Return the files of each partition that has rows. Each file is one row group."""
    listed = delta_log.table_files(table.location, table.version)
    if listed is None:
        raise RecSparkError(
            f"Version {table.version} of {storage.without_secrets(table.location)} is gone, or was not written by this "
            "release. Run `rec-spark prepare --force`."
        )
    files: dict[str, list[DataFile]] = {}
    for file in listed.files:
        files.setdefault(str(file.partition), []).append(file)
    return files


def partition_row_groups(table: Snapshot) -> dict[str, tuple[RowGroup, ...]]:
    planned = {
        name: tuple(RowGroup(file.path, 0, file.rows) for file in files)
        for name, files in partition_files(table).items()
    }
    # A compaction writes larger files, which this version does not list. A vacuum may then have removed its own.
    if delta_log.table_files(table.location, delta_log.versions(table.location)[-1]) is None:
        groups = [group for partition in planned.values() for group in partition]
        paths = [group.file for group in groups]
        if not all(map(storage.exists, paths)) or row_groups(paths) != groups:
            raise RecSparkError(
                f"Another program has compacted {storage.without_secrets(table.location)}, and the files that training "
                "reads are gone. Run `rec-spark prepare --force`, and leave the workspace out of OPTIMIZE and VACUUM."
            )
    return planned
