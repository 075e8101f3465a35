"""Read one Parquet row group, with Arrow or with Petastorm. Both give the same columns."""

import os
import tempfile
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.readers.plan import RowGroup

# A block is columns by name. One with several numbers in a row is Arrow binary, since Petastorm refuses ragged lists.
Block = dict[str, np.ndarray | pa.BinaryArray]
# It takes a row group, the columns, and any seed by which to shuffle the rows.
Reader = Callable[[RowGroup, Sequence[str], int | None], Block]

# A file ends with the length of its footer, and `PAR1`.
_TRAILER_BYTES = 8


def row_groups(files: Sequence[str]) -> list[RowGroup]:
    """List the files' row groups that are not empty, from their footers."""

    def groups_of(path: str) -> list[RowGroup]:
        try:
            with open_parquet(path) as file:
                footer = pq.read_metadata(file)
        except FileNotFoundError:
            raise missing_file_error(path) from None
        return [RowGroup(path, number, footer.row_group(number).num_rows) for number in range(footer.num_row_groups)]

    with ThreadPoolExecutor(16) as pool:
        return [group for groups in pool.map(groups_of, files) for group in groups if group.rows]


def missing_file_error(path: str) -> RecSparkError:
    return RecSparkError(
        f"{path} belongs to the table version that training reads, but is gone. Was the table vacuumed? "
        "Run `rec-spark prepare --force`, then train again."
    )


def read_with_arrow(group: RowGroup, columns: Sequence[str], seed: int | None = None) -> Block:
    # This is the order that Petastorm gives for the seed.
    order = None if seed is None else pa.array(np.random.default_rng(seed).permutation(group.rows), pa.int32())
    is_on_disk = storage.is_on_disk(group.file)
    block: Block = {}
    with open_parquet(group.file) as file:
        parquet = pq.ParquetFile(file, pre_buffer=not is_on_disk)
        # One column at a time is shuffled while it is in the cache, and leaves its buffers to the next. An object
        # store is asked for all at once.
        for names in [[name] for name in columns] if is_on_disk else [list(columns)]:
            table = parquet.read_row_group(group.number, columns=names, use_threads=False).combine_chunks()
            for name in names:
                values = table[name].chunk(0)
                values = values if order is None else pc.take(values, order, boundscheck=False)
                block[name] = values if pa.types.is_binary(values.type) else values.to_numpy()
    return block


def read_with_petastorm(group: RowGroup, columns: Sequence[str], seed: int | None = None) -> Block:
    from petastorm import make_batch_reader
    from pyarrow.filesystem import LocalFileSystem

    # By default it reads through Python's own files, which is slower and needs the GIL.
    files = LocalFileSystem()
    files.open = pa.OSFile
    # Petastorm fails on object store URLs and on some characters in a path, so it is given a plain local name.
    with tempfile.TemporaryDirectory() as folder:
        local_path = os.path.join(folder, "rows.parquet")
        if storage.is_url(group.file):
            _download_row_group(group, local_path)
        else:
            os.symlink(group.file, local_path)
        # With as many shards as row groups, and no shuffling of them, shard k is row group k.
        reader = make_batch_reader(
            [f"file://{local_path}"],
            filesystem=files,
            schema_fields=list(columns),
            reader_pool_type="dummy",
            shuffle_row_groups=False,
            # Petastorm copies every row whether or not it shuffles them.
            shuffle_rows=seed is not None,
            seed=seed,
            cur_shard=group.number,
            shard_count=pq.read_metadata(local_path).num_row_groups,
        )
        try:
            arrays = next(reader)._asdict()
        finally:
            # As a context manager, it would also print a line.
            reader.stop()
    return {
        name: pa.array(arrays[name], pa.binary()) if arrays[name].dtype == object else arrays[name] for name in columns
    }


def open_parquet(path: str) -> Any:
    # Arrow asks for just the ranges that it needs, and fsspec would read 50 MB past each.
    return storage.open_file(path, cache_type="none") if storage.is_url(path) else pa.OSFile(path)


def _download_row_group(group: RowGroup, local_path: str) -> None:
    """Copy a file's footer and one of its row groups. The other row groups are holes."""
    with open_parquet(group.file) as source, open(local_path, "wb") as target:
        footer = pq.read_metadata(source)
        row_group = footer.row_group(group.number)
        chunks = [row_group.column(index) for index in range(row_group.num_columns)]
        starts = [chunk.dictionary_page_offset or chunk.data_page_offset for chunk in chunks]
        end = max(start + chunk.total_compressed_size for start, chunk in zip(starts, chunks, strict=True))
        file_size = source.seek(0, os.SEEK_END)
        for start, stop in ((min(starts), end), (file_size - footer.serialized_size - _TRAILER_BYTES, file_size)):
            source.seek(start)
            target.seek(start)
            target.write(source.read(stop - start))


def choose_reader(name: str) -> Reader:
    installed = find_spec("petastorm") is not None
    if name == "petastorm" and not installed:
        raise RecSparkError(
            "train.reader is petastorm, which is not installed. Install rec_spark's `petastorm` extra, or use arrow."
        )
    return read_with_petastorm if installed and name != "arrow" else read_with_arrow
