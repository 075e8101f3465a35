"""The steps of a run: their batches, their learning rates, and when to validate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rec_spark.readers.batches import in_background, read_batches
from rec_spark.readers.parquet import choose_reader
from rec_spark.readers.plan import EpochRemainder, Position, assign_in_order, remaining_epochs
from rec_spark.training.job import Job
from rec_spark.training.learner import Learner, Seed

_BATCHES_AHEAD = 4


@dataclass(frozen=True)
class Step:
    inputs: Any
    global_size: int
    """All the ranks' rows of the encoded table in this step."""
    position: Position
    """After this step."""


class Schedule:
    """The rest of a run that has taken `step` steps, and read up to `position`."""

    def __init__(self, job: Job, learner: Learner, *, rank: int, ranks: int, step: int, position: Position) -> None:
        self._job, self._learner, self._rank, self._ranks = job, learner, rank, ranks
        self._reader = choose_reader(job.train.reader)
        self._validation = learner.assign_validation(ranks)
        self.validation_steps = self._validation.steps

        train = job.train
        epochs = train.with_default_epochs().epochs or math.inf
        whole_epoch = assign_in_order(job.training_rows, ranks=ranks, batch_size=learner.batch_size).steps
        by_epochs = step + self._left_in_epoch(position) + (epochs - position.epoch - 1) * whole_epoch
        self.last_step = int(min(by_epochs, train.max_steps or math.inf))
        self.steps = in_background(self._read_steps(step, position), ahead=_BATCHES_AHEAD)

    def steps_to_validation(self, step: int, position: Position) -> int:
        every = self._job.train.eval_every
        return min(every - step % every if every else self._left_in_epoch(position), self.last_step - step)

    def rate_factor(self, step: int) -> float:
        """What the learning rates are multiplied by in the step that follows `step` others."""
        train = self._job.train
        warmup = train.warmup_steps if train.warmup_steps >= 1 else round(train.warmup_steps * self.last_step)
        if step < warmup:
            return (step + 1) / warmup
        done = (step - warmup) / max(self.last_step - warmup, 1)
        return {"none": 1.0, "linear": 1 - done, "cosine": (1 + math.cos(math.pi * done)) / 2}[train.decay]

    def validation_batches(self) -> Iterator[Any]:
        learner = self._learner
        batches = read_batches(self._validation, rank=self._rank, types=learner.column_types, reader=self._reader)
        return in_background((learner.collate(batch, seed=None) for batch in batches), ahead=_BATCHES_AHEAD)

    def _remaining_epochs(self, position: Position) -> Iterator[EpochRemainder]:
        job, batch_size = self._job, self._learner.batch_size
        return remaining_epochs(
            job.training_rows, position, ranks=self._ranks, batch_size=batch_size, seed=job.train.seed
        )

    def _left_in_epoch(self, position: Position) -> int:
        remainder = next(self._remaining_epochs(position))
        return remainder.assignment.steps - remainder.first_step

    def _read_steps(self, step: int, position: Position) -> Iterator[Step]:
        seed = self._job.train.seed
        for remainder in self._remaining_epochs(position):
            batches = read_batches(
                remainder.assignment,
                rank=self._rank,
                types=self._learner.column_types,
                reader=self._reader,
                first_step=remainder.first_step,
                shuffle=(seed, remainder.assigned_at.epoch),
            )
            for number, batch in enumerate(batches, remainder.first_step):
                inputs = self._learner.collate(batch, seed=Seed(seed, step, self._rank))
                yield Step(inputs, remainder.assignment.global_size(number), remainder.position_after(number))
                step += 1
                if step == self.last_step:
                    return
