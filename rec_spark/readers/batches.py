"""Read the rows that are assigned to a rank as batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from rec_spark.features.keys import offsets_of
from rec_spark.readers.packing import unpack
from rec_spark.readers.parquet import Block, Reader, missing_file_error
from rec_spark.readers.plan import RankAssignment, Slice

Item = TypeVar("Item")

# The stored rows are in a random order already. So where batches and row groups are large, rows are shuffled in runs
# that fill a cache line, which is several times faster.
_SHUFFLE_RUN_LENGTH = 16
_LARGE_BATCH = 1024
_LARGE_ROW_GROUP = 2**17


@dataclass(frozen=True)
class Batch:
    columns: dict[str, np.ndarray]
    """Each column's numbers, as a flat array."""
    lengths: dict[str, np.ndarray]
    """For each packed column, how many numbers each stored row has."""


def read_batches(
    assignment: RankAssignment,
    *,
    rank: int,
    types: Mapping[str, str],
    reader: Reader,
    first_step: int = 0,
    shuffle: Sequence[int] | None = None,
) -> Iterator[Batch]:
    """Yield a rank's batch for each step from `first_step`. `shuffle` seeds the order of rows within a row group.

    At most three row groups are in memory: the current one, the next one, and the remainder of the previous one.
    """
    blocks = prefetch_in_thread(
        _read_slice(row_slice, list(types), reader, shuffle, batch_size=assignment.batch_size)
        for row_slice in assignment.unread(rank, first_step)
    )
    block: Block = {}
    block_size = 0
    offset = 0
    for step in range(first_step, assignment.steps):
        rows_needed = assignment.size(rank, step)
        pieces = []
        while rows_needed:
            if offset == block_size:
                block = next(blocks)
                block_size = len(next(iter(block.values())))
                offset = 0
            rows_taken = min(rows_needed, block_size - offset)
            pieces.append({name: values[offset : offset + rows_taken] for name, values in block.items()})
            offset += rows_taken
            rows_needed -= rows_taken
        yield _concatenate(pieces, types)


def _read_slice(
    row_slice: Slice, columns: list[str], reader: Reader, shuffle: Sequence[int] | None, *, batch_size: int
) -> Block:
    group, start, stop = row_slice
    try:
        block = reader(group, columns)
    except FileNotFoundError:
        raise missing_file_error(group.file) from None
    if shuffle is None:
        return {name: values[start:stop] for name, values in block.items()}
    run_length = _SHUFFLE_RUN_LENGTH if batch_size >= _LARGE_BATCH and group.rows >= _LARGE_ROW_GROUP else 1
    order = np.random.default_rng([*shuffle, group.number, group.rows]).permutation(group.rows // run_length)
    return {name: _reorder_runs(block.pop(name), order, run_length)[start:stop] for name in columns}


def _reorder_runs(
    values: np.ndarray | pa.BinaryArray, order: np.ndarray, run_length: int
) -> np.ndarray | pa.BinaryArray:
    """Permute the runs of `run_length` consecutive values by `order`. Values after the last whole run stay last."""
    if not isinstance(values, np.ndarray):
        return values.take(_reorder_runs(np.arange(len(values)), order, run_length))
    # Arrow reuses the pages that it frees. NumPy's would have to be faulted in again, which costs more than the copy.
    result = np.frombuffer(pa.allocate_buffer(values.nbytes), values.dtype)
    end_of_runs = len(order) * run_length
    runs = values[:end_of_runs].reshape(-1, run_length)
    runs.take(order, axis=0, out=result[:end_of_runs].reshape(-1, run_length), mode="wrap")
    result[end_of_runs:] = values[end_of_runs:]
    return result


def _concatenate(pieces: list[Block], types: Mapping[str, str]) -> Batch:
    """Join pieces of row groups into one batch, and unpack its binary columns. No pieces give an empty batch."""
    if len(pieces) == 1 and all(isinstance(values, np.ndarray) for values in pieces[0].values()):
        return Batch(pieces[0], {})
    columns, lengths = {}, {}
    for name, dtype in types.items():
        if not pieces:
            columns[name] = np.empty(0, dtype)
            lengths[name] = np.empty(0, np.int32)
            continue
        chunks = [piece[name] for piece in pieces]
        flat_chunks = [unpack(chunk, dtype) for chunk in chunks]
        columns[name] = flat_chunks[0] if len(flat_chunks) == 1 else np.concatenate(flat_chunks)
        if not isinstance(chunks[0], np.ndarray):
            byte_lengths = np.concatenate([np.diff(offsets_of(chunk)) for chunk in chunks])
            lengths[name] = byte_lengths // flat_chunks[0].itemsize
    return Batch(columns, lengths)


def prefetch_in_thread(items: Iterable[Item], *, ahead: int = 1) -> Iterator[Item]:
    """Yield the items while a thread prefetches the next `ahead` of them. The thread's errors are raised here."""
    iterator = iter(items)
    sentinel: Any = object()
    pool = ThreadPoolExecutor(1)
    try:
        pending = [pool.submit(next, iterator, sentinel) for _ in range(ahead)]
        while (item := pending.pop(0).result()) is not sentinel:
            pending.append(pool.submit(next, iterator, sentinel))
            yield item
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
