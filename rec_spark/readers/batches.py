"""Read the rows that are assigned to a rank as batches."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from itertools import islice
from typing import Any, TypeVar

import numpy as np

from rec_spark.features.keys import offsets_of
from rec_spark.readers.packing import unpack
from rec_spark.readers.parquet import Block, Reader, missing_file_error
from rec_spark.readers.plan import RankAssignment, Slice

Item = TypeVar("Item")

_MOST_READING_THREADS = 4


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
    cores: int = 1,
) -> Iterator[Batch]:
    """Yield a rank's batch for each step from `first_step`. `shuffle` seeds the order of rows within a row group.

    Up to four row groups are read at once, one on each of `cores`. Those, the current one and the remainder of the
    previous one are in memory. The threads are our own, since `OMP_NUM_THREADS=1` leaves Arrow's pool just one.
    """
    read = partial(_read_slice, columns=list(types), reader=reader, shuffle=shuffle)
    blocks = _map_in_threads(read, assignment.unread(rank, first_step), threads=min(cores, _MOST_READING_THREADS))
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


def _read_slice(row_slice: Slice, *, columns: list[str], reader: Reader, shuffle: Sequence[int] | None) -> Block:
    group, start, stop = row_slice
    # Petastorm takes one integer, and NumPy reads that as these 32-bit words. It is never 0, which would mean no seed.
    words = () if shuffle is None else (*shuffle, group.number, group.rows)
    try:
        block = reader(group, columns, sum(word << 32 * place for place, word in enumerate(words)) or None)
    except FileNotFoundError:
        raise missing_file_error(group.file) from None
    return {name: values[start:stop] for name, values in block.items()}


def _map_in_threads(function: Callable[[Slice], Block], slices: Iterable[Slice], *, threads: int) -> Iterator[Block]:
    """Yield the results in order, while the next `threads` of them are being computed."""
    pool = ThreadPoolExecutor(threads)
    try:
        futures = (pool.submit(function, row_slice) for row_slice in slices)
        pending = deque(islice(futures, threads))
        while pending:
            block = pending.popleft().result()
            pending.extend(islice(futures, 1))
            yield block
    finally:
        pool.shutdown(wait=False, cancel_futures=True)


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
