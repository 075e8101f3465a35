"""From a rank's share of the plan to its batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np
import pyarrow as pa

from rec_spark.features.keys import offsets_of
from rec_spark.readers.packing import unpack
from rec_spark.readers.parquet import Block, Reader, vanished
from rec_spark.readers.plan import RankAssignment, Slice

Item = TypeVar("Item")

# The stored rows are in a random order already. So where batches and row groups are large, rows are shuffled in runs
# that fill a cache line, which is several times faster.
_RUN, _LARGE_BATCH, _LARGE_GROUP = 16, 1024, 2**17


@dataclass(frozen=True)
class Batch:
    columns: dict[str, np.ndarray]
    """Each column's numbers, flat."""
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
    """A rank's batch for each step from `first_step`. `shuffle` seeds the order of rows within a row group.

    At most three row groups are in memory: the one in use, the next, and the end of the last.
    """
    blocks = in_background(
        _read(piece, list(types), reader, shuffle, batch_size=assignment.batch_size)
        for piece in assignment.unread(rank, first_step)
    )
    block: Block = {}
    used = available = 0
    for step in range(first_step, assignment.steps):
        wanted, pieces = assignment.size(rank, step), []
        while wanted:
            if used == available:
                block = next(blocks)
                used, available = 0, len(next(iter(block.values())))
            taken = min(wanted, available - used)
            pieces.append({name: values[used : used + taken] for name, values in block.items()})
            used, wanted = used + taken, wanted - taken
        yield _join(pieces, types)


def _read(piece: Slice, columns: list[str], reader: Reader, shuffle: Sequence[int] | None, *, batch_size: int) -> Block:
    group, start, stop = piece
    try:
        block = reader(group, columns)
    except FileNotFoundError:
        raise vanished(group.file) from None
    if shuffle is None:
        return {name: values[start:stop] for name, values in block.items()}
    run = _RUN if batch_size >= _LARGE_BATCH and group.rows >= _LARGE_GROUP else 1
    order = np.random.default_rng([*shuffle, group.number, group.rows]).permutation(group.rows // run)
    return {name: _reordered(block.pop(name), order, run)[start:stop] for name in columns}


def _reordered(values: np.ndarray | pa.BinaryArray, order: np.ndarray, run: int) -> np.ndarray | pa.BinaryArray:
    """The runs of `run` values in that order, and then the values that fill no run."""
    if not isinstance(values, np.ndarray):
        return values.take(_reordered(np.arange(len(values)), order, run))
    # Arrow keeps the pages that it frees. NumPy's would have to be faulted in anew, which costs more than the copy.
    result, whole = np.frombuffer(pa.allocate_buffer(values.nbytes), values.dtype), len(order) * run
    values[:whole].reshape(-1, run).take(order, axis=0, out=result[:whole].reshape(-1, run), mode="wrap")
    result[whole:] = values[whole:]
    return result


def _join(pieces: list[Block], types: Mapping[str, str]) -> Batch:
    if len(pieces) == 1 and all(isinstance(values, np.ndarray) for values in pieces[0].values()):
        return Batch(pieces[0], {})
    columns, lengths = {}, {}
    for name, kind in types.items():
        parts = [piece[name] for piece in pieces]
        flat = [unpack(part, kind) for part in parts] or [np.empty(0, kind)]
        columns[name] = flat[0] if len(flat) == 1 else np.concatenate(flat)
        if not parts:
            lengths[name] = np.empty(0, np.int32)
        elif not isinstance(parts[0], np.ndarray):
            lengths[name] = np.concatenate([np.diff(offsets_of(part)) for part in parts]) // flat[0].itemsize
    return Batch(columns, lengths)


def in_background(items: Iterable[Item], *, ahead: int = 1) -> Iterator[Item]:
    """The items, of which a thread makes the next `ahead` while this one is used. Its errors are raised here."""
    iterator = iter(items)
    end: Any = object()
    pool = ThreadPoolExecutor(1)
    try:
        pending = [pool.submit(next, iterator, end) for _ in range(ahead)]
        while (item := pending.pop(0).result()) is not end:
            pending.append(pool.submit(next, iterator, end))
            yield item
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
