"""From a rank's share of the plan to its batches."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, TypeVar

import numpy as np

from rec_spark.features.keys import offsets_of
from rec_spark.readers.packing import unpack
from rec_spark.readers.parquet import Block, Reader, vanished
from rec_spark.readers.plan import Deal, Slice

Item = TypeVar("Item")


@dataclass(frozen=True)
class Batch:
    columns: dict[str, np.ndarray]
    """Each column's numbers, flat."""
    lengths: dict[str, np.ndarray]
    """For each packed column, how many numbers each stored row has."""


def read_batches(
    deal: Deal,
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
    blocks = in_background(_read(piece, list(types), reader, shuffle) for piece in deal.unread(rank, first_step))
    block: Block = {}
    used = available = 0
    for step in range(first_step, deal.steps):
        wanted, pieces = deal.size(rank, step), []
        while wanted:
            if used == available:
                block = next(blocks)
                used, available = 0, len(next(iter(block.values())))
            taken = min(wanted, available - used)
            pieces.append({name: values[used : used + taken] for name, values in block.items()})
            used, wanted = used + taken, wanted - taken
        yield _join(pieces, types)


def _read(piece: Slice, columns: list[str], reader: Reader, shuffle: Sequence[int] | None) -> Block:
    group, start, stop = piece
    try:
        block = reader(group, columns)
    except FileNotFoundError:
        raise vanished(group.file) from None
    if shuffle is None:
        return {name: values[start:stop] for name, values in block.items()}
    chosen = np.random.default_rng([*shuffle, group.number, group.rows]).permutation(group.rows)[start:stop]
    return {name: values.take(chosen) for name, values in block.items()}


def _join(pieces: list[Block], types: Mapping[str, str]) -> Batch:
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
