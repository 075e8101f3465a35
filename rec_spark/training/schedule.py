"""The steps of a run: their batches, their learning rates, and when to validate."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from rec_spark.readers.batches import prefetch_in_thread, read_batches
from rec_spark.readers.parquet import choose_reader
from rec_spark.readers.plan import EpochRemainder, Position, assign_in_order, remaining_epochs
from rec_spark.training.job import Job
from rec_spark.training.learner import Learner, Seed

_BATCHES_AHEAD = 4


@dataclass(frozen=True)
class Step:
    inputs: Any
    global_size: int
    """The number of rows of the encoded table that all the ranks have in this step."""
    position: Position
    """The position in the data after this step."""


class Schedule:
    """The remaining steps of a run that has taken `step` steps and has read up to `position`."""

    def __init__(
        self, job: Job, learner: Learner, *, rank: int, ranks: int, step: int, position: Position, cores: int = 1
    ) -> None:
        self._cores = cores
        self._job = job
        self._learner = learner
        self._rank = rank
        self._ranks = ranks
        self._reader = choose_reader(job.train.reader)
        self._validation = learner.validation_passes(rank=rank, ranks=ranks)
        self.validation_steps = sum(validation_pass.assignment.steps for validation_pass in self._validation)

        train = job.train
        epochs = train.with_default_epochs().epochs or math.inf
        steps_per_epoch = assign_in_order(job.training_rows, ranks=ranks, batch_size=learner.batch_size).steps
        end_of_last_epoch = step + self._left_in_epoch(position) + (epochs - position.epoch - 1) * steps_per_epoch
        self.length = int(min(end_of_last_epoch, train.max_steps or math.inf))
        """The number of steps over which the learning rates are scheduled."""
        self.last_step = max(round(self.length * (job.stop_at_share or 1)), 1)
        self._validation_interval = None
        if train.eval_every is not None:
            is_share = train.eval_every < 1
            self._validation_interval = math.ceil(train.eval_every * steps_per_epoch if is_share else train.eval_every)
        self.steps = prefetch_in_thread(self._read_steps(step, position), ahead=_BATCHES_AHEAD)

    def steps_to_validation(self, step: int, position: Position) -> int:
        interval = self._validation_interval
        steps = interval - step % interval if interval else self._left_in_epoch(position)
        return min(steps, self.last_step - step)

    def rate_factor(self, step: int) -> float:
        """Return the factor on the learning rates once `step` steps have been taken."""
        train = self._job.train
        warmup = train.warmup_steps if train.warmup_steps >= 1 else round(train.warmup_steps * self.length)
        if step < warmup:
            return (step + 1) / warmup
        share_done = (step - warmup) / max(self.length - warmup, 1)
        return {"none": 1.0, "linear": 1 - share_done, "cosine": (1 + math.cos(math.pi * share_done)) / 2}[train.decay]

    def validation_batches(self) -> Iterator[Any]:
        batches = (
            validation_pass.collate(batch)
            for validation_pass in self._validation
            for batch in read_batches(
                validation_pass.assignment,
                rank=validation_pass.rank,
                types=validation_pass.types,
                reader=self._reader,
                cores=self._cores,
            )
        )
        return prefetch_in_thread(batches, ahead=_BATCHES_AHEAD)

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
                cores=self._cores,
            )
            for step_in_epoch, batch in enumerate(batches, remainder.first_step):
                inputs = self._learner.collate(batch, seed=Seed(seed, step, self._rank))
                yield Step(
                    inputs, remainder.assignment.global_size(step_in_epoch), remainder.position_after(step_in_epoch)
                )
                step += 1
                if step == self.last_step:
                    return
