"""The Lightning module that trains any learner.

One of Lightning's epochs is the stretch from one validation to the next, which may be more or less than a pass over
the data. The position in the data is ours to keep, so that a run resumes mid-epoch and on any number of ranks.
"""

import math
import resource
import sys
import time
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import LightningModule
from torch import Tensor

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.training.checkpoints import Checkpoints
from rec_spark.training.events import EventWriter
from rec_spark.training.hosts import detect_hardware, device_statistics, gather
from rec_spark.training.job import OUTCOME, STOP, Job, Outcome
from rec_spark.training.learner import Learner
from rec_spark.training.schedule import Schedule, Step

# Reading the loss makes the host wait for the device, so it is done only this often.
_STEPS_BETWEEN_LOGS = 50
_OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
}


@dataclass(frozen=True)
class _Batches:
    """Lightning would read ahead of an iterable that has no length."""

    make: Callable[[], Iterator[Any]]
    count: int

    def __iter__(self) -> Iterator[Any]:
        return self.make()

    def __len__(self) -> int:
        return self.count


class TrainingModule(LightningModule):
    def __init__(self, job: Job, run: str, learner: Learner, events: EventWriter) -> None:
        super().__init__()
        self.job, self.run, self.learner, self.events = job, run, learner, events
        self.checkpoints = Checkpoints(run, learner, monitor=job.monitor, keep=job.train.keep)
        self._in_flight: deque[Step] = deque()
        self._losses: list[Tensor] = []
        self._epoch_losses: list[tuple[float, int]] = []
        self._told_to_stop = False
        # These three are since the last log.
        self._rows = self._seconds = self._waiting = 0.0
        self._rows_per_second = 0.0

    def configure_model(self) -> None:
        train, self._root = self.job.train, self.trainer.strategy.root_device
        for name, text in self.learner.build(self._root, detect_hardware(self._root)).items():
            self.events.report(name, text)
        # PyTorch has no fused Adagrad on CUDA.
        fused = {} if train.optimizer == "adagrad" else {"fused": True}
        self.optimizer = _OPTIMIZERS[train.optimizer](self.learner.network.parameters(), train.learning_rate, **fused)
        self.progress = self.checkpoints.resume(self.optimizer)
        self.step, self.position = self.progress.step, self.progress.position
        self.schedule = Schedule(
            self.job, self.learner, rank=self.global_rank, ranks=self._ranks, step=self.step, position=self.position
        )
        self.trainer.should_stop = self._is_finished()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return self.optimizer

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        return batch

    def train_dataloader(self) -> _Batches:
        count = 0 if self._is_finished() else self.schedule.steps_to_validation(self.step, self.position)
        return _Batches(lambda: self.learner.feed(self._take_steps(count)), count)

    def val_dataloader(self) -> _Batches:
        return _Batches(lambda: self.learner.feed(self.schedule.validation_batches()), self.schedule.validation_steps)

    def on_train_epoch_start(self) -> None:
        self._clock = time.perf_counter()

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        factor = self.schedule.rate_factor(self.step)
        self.optimizer.param_groups[0]["lr"] = self.job.train.learning_rate * factor
        self.learner.scale_own_rates(factor)
        # Seeding each step means that a checkpoint needs no generator's state.
        on_gpu = self._root.type == "cuda"
        generator = torch.cuda.default_generators[self._root.index] if on_gpu else torch.default_generator
        generator.manual_seed(zlib.crc32(f"{self.job.train.seed} {self.step} {self.global_rank}".encode()))

    def training_step(self, inputs: Any, batch_idx: int) -> Tensor:
        # Gradients are averaged over ranks, so this makes them those of the mean over the global batch.
        loss = self.learner.summed_loss(inputs) * (self._ranks / self._in_flight[0].global_size)
        self._losses.append(loss.detach())
        return loss

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        if self.learner.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.learner.network.parameters(), self.learner.clip_norm)

    def on_train_batch_end(self, outputs: Any, batch: Any, batch_idx: int) -> None:
        step = self._in_flight.popleft()
        ends_epoch = step.position.epoch > self.position.epoch
        self.step, self.position = self.step + 1, step.position
        self._rows += step.global_size
        self._seconds += time.perf_counter() - self._clock

        validates = self.trainer.is_last_batch
        saves = self.step % self.job.train.checkpoint_every == 0 and not validates
        if ends_epoch or validates or saves or self.step % _STEPS_BETWEEN_LOGS == 0:
            self._log_losses(ends_epoch=ends_epoch or self.step == self.schedule.last_step)
        if saves:
            self._save()
        self.events.advance(self.step, self.schedule.last_step, self._rows_per_second)
        self._clock = time.perf_counter()

    def on_validation_epoch_start(self) -> None:
        self._totals = np.zeros(self.learner.metrics.size)

    def validation_step(self, inputs: Any, batch_idx: int) -> None:
        # In float32, as the model will be served, so that the logged figures are the exported model's.
        with torch.autocast(self._root.type, enabled=False):
            self.learner.measure(inputs, self._totals)

    def on_validation_epoch_end(self) -> None:
        totals = torch.from_numpy(self._totals).to(self._root)
        dist.all_reduce(totals)
        self._require_finite(float(totals.sum()), "A validation score")
        metrics = self.learner.metrics.summarize(totals.cpu().numpy())
        if self.job.monitor not in metrics:
            raise RecSparkError(
                f"The validation rows do not define {self.job.monitor}, since their labels are all alike or their "
                "weights are all 0. Give validation more rows, or set train.monitor to another metric."
            )
        self.events.measure(self.step, {f"validation/{name}": value for name, value in metrics.items()})
        if not self.trainer.sanity_checking:
            validations = self.progress.validations | {self.step: metrics}
            self.progress = self.progress.model_copy(update={"validations": validations})

    def on_train_epoch_end(self) -> None:
        self._save()
        self.events.flush()
        asked = self.global_rank == 0 and storage.exists(storage.join(self.run, STOP))
        self._told_to_stop = bool(gather([asked], self._root)[0][0])
        self.trainer.should_stop = self._is_finished()

    def export(self) -> None:
        """Export the best checkpoint, or the last where nothing was validated, and tell the driver."""
        kind = self.job.train.export
        best = next(iter(self.progress.ranked(self.job.monitor)), self.step)
        self.checkpoints.export(best, storage.join(self.run, f"model-{kind}"), kind)
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        peaks = tuple(own for (own,) in gather([peak], self._root))
        if self.global_rank == 0:
            metrics = self.progress.validations.get(best, {})
            outcome = Outcome(
                weights=f"model-{kind}", steps=self.step, best_step=best, metrics=metrics, peak_memory=peaks
            )
            outcome.write(storage.join(self.run, OUTCOME))

    @property
    def _ranks(self) -> int:
        return self.trainer.world_size

    def _is_finished(self) -> bool:
        patience = self.job.train.patience or math.inf
        is_stuck = self.progress.validations_since_best(self.job.monitor) >= patience
        return self.step >= self.schedule.last_step or is_stuck or self._told_to_stop

    def _take_steps(self, count: int) -> Iterator[Any]:
        for _ in range(count):
            started = time.perf_counter()
            step = next(self.schedule.steps)
            self._waiting += time.perf_counter() - started
            self._in_flight.append(step)
            yield step.inputs

    def _log_losses(self, *, ends_epoch: bool) -> None:
        started = time.perf_counter()
        mean = torch.stack(self._losses).mean() / self._ranks
        dist.all_reduce(mean)
        loss = mean.item()
        self._seconds += time.perf_counter() - started
        self._require_finite(loss, "The loss")
        self._epoch_losses.append((loss, len(self._losses)))
        self._losses.clear()
        self._rows_per_second = self._rows * (self.job.label.list_length or 1) / self._seconds
        values = {
            "train/loss": loss,
            "train/learning_rate": self.optimizer.param_groups[0]["lr"],
            "train/rows_per_second": self._rows_per_second,
            "train/data_wait_share": self._waiting / self._seconds,
        }
        self._rows = self._seconds = self._waiting = 0.0
        if ends_epoch:
            losses, steps = zip(*self._epoch_losses, strict=True)
            values |= {"train/epoch_loss": float(np.average(losses, weights=steps)), "train/epoch": self.position.epoch}
            self._epoch_losses.clear()
        self.events.measure(self.step, values | device_statistics(self._root))

    def _save(self) -> None:
        # The last step's loss was computed before its update, so it vouches for nothing.
        parameters = self.learner.network.parameters()
        self._require_finite(float(sum(parameter.detach().sum() for parameter in parameters)), "A weight")
        self.progress = self.progress.model_copy(update={"step": self.step, "position": self.position})
        self.checkpoints.save(self.progress, self.optimizer)

    def _require_finite(self, value: float, what: str) -> None:
        if not math.isfinite(value):
            raise RecSparkError(
                f"{what} became NaN or infinite by step {self.step:,}, so training stopped. Lower train.learning_rate "
                "and train.embedding_learning_rate, and check that numeric features are normalized."
            )
