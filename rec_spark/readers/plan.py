"""Decide which rank reads which rows in which step. Every rank computes the same plan, with no communication.

A "row" here is a row of the encoded table, which with `label.group` is a whole list.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import count
from typing import NamedTuple

import numpy as np


class RowGroup(NamedTuple):
    file: str
    number: int
    rows: int


class Slice(NamedTuple):
    """Rows `start` to `stop` of a row group, counted after the epoch has shuffled the group's rows."""

    group: RowGroup
    start: int
    stop: int


class Position(NamedTuple):
    """How far training has read."""

    epoch: int = 0
    """The number of finished epochs."""
    resume_history: tuple[tuple[int, int], ...] = ()
    """The progress in the current epoch: a pair (ranks, steps done) for each number of ranks that has run it."""


def cut(slices: Sequence[Slice], start: int, stop: int) -> list[Slice]:
    """Return rows `start` to `stop` of the concatenation of the slices."""
    selected = []
    rows_before = 0
    for group, slice_start, slice_stop in slices:
        size = slice_stop - slice_start
        low = max(start - rows_before, 0)
        high = min(stop - rows_before, size)
        if low < high:
            selected.append(Slice(group, slice_start + low, slice_start + high))
        rows_before += size
    return selected


def _divide_rounding_up(dividend: int, divisor: int) -> int:
    return (dividend + divisor - 1) // divisor


@dataclass(frozen=True)
class RankAssignment:
    """Divides rows evenly among ranks, and each rank's rows evenly among the same number of steps."""

    slices: Sequence[Slice]
    ranks: int
    batch_size: int

    @cached_property
    def rows(self) -> int:
        return sum(stop - start for _, start, stop in self.slices)

    @cached_property
    def steps(self) -> int:
        return _divide_rounding_up(self.rows, self.ranks * self.batch_size)

    def size(self, rank: int, step: int) -> int:
        return self._offset(rank, step + 1) - self._offset(rank, step)

    def global_size(self, step: int) -> int:
        return sum(self.size(rank, step) for rank in range(self.ranks))

    def unread(self, rank: int, step: int) -> list[Slice]:
        """Return the rows that a rank has yet to read as it starts `step`."""
        return cut(self.slices, self._offset(rank, step), self._offset(rank, self.steps))

    def _offset(self, rank: int, step: int) -> int:
        """Return the index, among all the rows, of the first row that a rank reads in `step`."""
        rank_start = self.rows * rank // self.ranks
        rank_stop = self.rows * (rank + 1) // self.ranks
        # A rank that has one row less misses it in the last step. Equal batches take TorchRec's faster path.
        most_rows = _divide_rounding_up(self.rows, self.ranks)
        return min(rank_start + most_rows * step // max(self.steps, 1), rank_stop)


class WholeBatchAssignment(RankAssignment):
    """Gives each rank some of the batches that a single rank would read. A rank that runs out gets an empty batch."""

    def _offset(self, rank: int, step: int) -> int:
        batch_count = _divide_rounding_up(self.rows, self.batch_size)
        start_batch = batch_count * rank // self.ranks
        stop_batch = batch_count * (rank + 1) // self.ranks
        return self.rows * min(start_batch + step, stop_batch) // max(batch_count, 1)


def assign_whole_batches(groups: Sequence[RowGroup], *, ranks: int, batch_size: int) -> RankAssignment:
    return WholeBatchAssignment([Slice(group, 0, group.rows) for group in groups], ranks, batch_size)


def assign_in_order(groups: Sequence[RowGroup], *, ranks: int, batch_size: int) -> RankAssignment:
    return RankAssignment([Slice(group, 0, group.rows) for group in groups], ranks, batch_size)


@dataclass(frozen=True)
class EpochRemainder:
    """The steps that finish an epoch: those of `assignment` from `first_step` on."""

    assignment: RankAssignment
    first_step: int
    assigned_at: Position
    """The position at which the assignment's step 0 starts."""

    def position_after(self, step: int) -> Position:
        epoch, resume_history = self.assigned_at
        if step + 1 == self.assignment.steps:
            return Position(epoch + 1)
        return Position(epoch, (*resume_history, (self.assignment.ranks, step + 1)))


def remaining_epochs(
    groups: Sequence[RowGroup], start: Position, *, ranks: int, batch_size: int, seed: int
) -> Iterator[EpochRemainder]:
    """Yield what is left of the epoch at `start`, and then every later epoch.

    With as many ranks as before, the steps are those of an uninterrupted run. With another number, the epoch's unread
    rows are assigned again, so each is still read once.
    """
    for epoch in count(start.epoch):
        order = np.random.default_rng([seed, epoch]).permutation(len(groups))
        slices = [Slice(groups[index], 0, groups[index].rows) for index in order]
        resume_history = start.resume_history if epoch == start.epoch else ()
        first_step = 0
        if resume_history:
            latest_ranks, latest_steps = resume_history[-1]
            if latest_ranks == ranks:
                # The latest assignment still holds, so it continues from where it stopped.
                resume_history = resume_history[:-1]
                first_step = latest_steps
        for earlier_ranks, steps in resume_history:
            earlier = RankAssignment(slices, earlier_ranks, batch_size)
            slices = [row_slice for rank in range(earlier_ranks) for row_slice in earlier.unread(rank, steps)]
        yield EpochRemainder(RankAssignment(slices, ranks, batch_size), first_step, Position(epoch, resume_history))
