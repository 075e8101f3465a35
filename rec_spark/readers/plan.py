"""Which rank reads which rows in which step, as arithmetic that every rank does alike.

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
    """Rows `start` to `stop` of a row group, in the order that the epoch gives its rows."""

    group: RowGroup
    start: int
    stop: int


class Position(NamedTuple):
    """How far training has read: whole epochs, then (ranks, steps) for each number of ranks used within this one."""

    epoch: int = 0
    resume_history: tuple[tuple[int, int], ...] = ()


def cut(slices: Sequence[Slice], start: int, stop: int) -> list[Slice]:
    """Rows `start` to `stop` of the slices laid end to end."""
    chosen, passed = [], 0
    for group, first, last in slices:
        low, high = max(start - passed, 0), min(stop - passed, last - first)
        if low < high:
            chosen.append(Slice(group, first + low, first + high))
        passed += last - first
    return chosen


@dataclass(frozen=True)
class RankAssignment:
    """Rows shared evenly among ranks, and each rank's among the same number of steps."""

    slices: Sequence[Slice]
    ranks: int
    batch_size: int

    @cached_property
    def rows(self) -> int:
        return sum(stop - start for _, start, stop in self.slices)

    @cached_property
    def steps(self) -> int:
        return -(-self.rows // (self.ranks * self.batch_size))

    def size(self, rank: int, step: int) -> int:
        return self._offset(rank, step + 1) - self._offset(rank, step)

    def global_size(self, step: int) -> int:
        return sum(self.size(rank, step) for rank in range(self.ranks))

    def unread(self, rank: int, step: int) -> list[Slice]:
        """What a rank has yet to read as it starts `step`."""
        return cut(self.slices, self._offset(rank, step), self._offset(rank, self.steps))

    def _offset(self, rank: int, step: int) -> int:
        first, last = (self.rows * edge // self.ranks for edge in (rank, rank + 1))
        return first + (last - first) * step // max(self.steps, 1)


class WholeBatchAssignment(RankAssignment):
    """The batches that one rank would read, shared whole among the ranks. A rank that runs out gets an empty batch."""

    def _offset(self, rank: int, step: int) -> int:
        batches = -(-self.rows // self.batch_size)
        first, last = (batches * edge // self.ranks for edge in (rank, rank + 1))
        return self.rows * min(first + step, last) // max(batches, 1)


def assign_whole_batches(groups: Sequence[RowGroup], *, ranks: int, batch_size: int) -> RankAssignment:
    return WholeBatchAssignment([Slice(group, 0, group.rows) for group in groups], ranks, batch_size)


def assign_in_order(groups: Sequence[RowGroup], *, ranks: int, batch_size: int) -> RankAssignment:
    return RankAssignment([Slice(group, 0, group.rows) for group in groups], ranks, batch_size)


@dataclass(frozen=True)
class EpochRemainder:
    """The steps of one deal from `first_step` on. They finish an epoch."""

    assignment: RankAssignment
    first_step: int
    assigned_at: Position

    def position_after(self, step: int) -> Position:
        epoch, resume_history = self.assigned_at
        if step + 1 == self.assignment.steps:
            return Position(epoch + 1)
        return Position(epoch, (*resume_history, (self.assignment.ranks, step + 1)))


def remaining_epochs(
    groups: Sequence[RowGroup], start: Position, *, ranks: int, batch_size: int, seed: int
) -> Iterator[EpochRemainder]:
    """Every epoch from `start` on.

    With as many ranks as before, the steps are those of an undisturbed run. With another number, the rows that the
    epoch has left are dealt afresh, so each is still read once.
    """
    for epoch in count(start.epoch):
        order = np.random.default_rng([seed, epoch]).permutation(len(groups))
        slices = [Slice(groups[index], 0, groups[index].rows) for index in order]
        resume_history, first_step = (start.resume_history if epoch == start.epoch else ()), 0
        if resume_history and resume_history[-1][0] == ranks:
            resume_history, first_step = resume_history[:-1], resume_history[-1][1]
        for earlier_ranks, steps in resume_history:
            earlier = RankAssignment(slices, earlier_ranks, batch_size)
            slices = [piece for rank in range(earlier_ranks) for piece in earlier.unread(rank, steps)]
        yield EpochRemainder(RankAssignment(slices, ranks, batch_size), first_step, Position(epoch, resume_history))
