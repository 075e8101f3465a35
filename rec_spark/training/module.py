"""The Lightning module that trains any learner.

One Lightning epoch is the run of steps from one validation to the next, which may be more or less than a pass over the
data. The module tracks the position in the data itself, so that a run resumes mid-epoch and on any number of ranks.
"""

import math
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
from lightning.pytorch.utilities.types import OptimizerLRSchedulerConfig
from torch import Tensor
from torch.optim.lr_scheduler import LambdaLR

from rec_spark.errors import RecSparkError
from rec_spark.metrics.definitions import metric_named
from rec_spark.training.hosts import detect_hardware
from rec_spark.training.job import Job
from rec_spark.training.learner import Learner
from rec_spark.training.progress import Progress
from rec_spark.training.schedule import Schedule, Step

_OPTIMIZERS = {
    "adam": torch.optim.Adam,
    "adamw": torch.optim.AdamW,
    "adagrad": torch.optim.Adagrad,
    "sgd": torch.optim.SGD,
}


@dataclass(frozen=True)
class _SizedBatches:
    """Batches with a known length. Lightning would read ahead of an iterable that has none."""

    make_iterator: Callable[[], Iterator[Any]]
    count: int

    def __iter__(self) -> Iterator[Any]:
        return self.make_iterator()

    def __len__(self) -> int:
        return self.count


class TrainingModule(LightningModule):
    """Takes the steps and computes the validation metrics. Callbacks save, stop and report."""

    def __init__(self, job: Job, learner: Learner, resumed: Progress) -> None:
        super().__init__()
        self.job = job
        self.learner = learner
        self.resumed = resumed
        self.monitor = metric_named(job.monitor, learner.metrics.definitions)
        self.position = resumed.position
        self.validations = dict(resumed.validations)
        self.validation_metrics: dict[str, float] = {}
        """The metrics of the latest validation."""
        self.global_batch_size = 0
        """The number of rows of the encoded table that all the ranks had in the latest step."""
        self.seconds_waiting_for_data = 0.0
        self._prefetched: deque[Step] = deque()

    @property
    def progress(self) -> Progress:
        return Progress(step=self.global_step, position=self.position, validations=self.validations)

    @property
    def root_device(self) -> torch.device:
        return self.trainer.strategy.root_device

    def setup(self, stage: str) -> None:
        step = self.resumed.step
        hardware = detect_hardware(self.root_device)
        self.learner.configure(self.root_device, hardware)
        self.schedule = Schedule(
            self.job,
            self.learner,
            rank=self.global_rank,
            ranks=self.trainer.world_size,
            step=step,
            position=self.position,
            cores=hardware.cores,
        )
        # Lightning has no public way to start its counters anywhere but at zero.
        epoch_loop = self.trainer.fit_loop.epoch_loop
        epoch_loop.automatic_optimization.optim_progress.optimizer.step.total.completed = step
        epoch_loop._batches_that_stepped = step

    def configure_optimizers(self) -> OptimizerLRSchedulerConfig:
        train = self.job.train
        # PyTorch has no fused Adagrad on CUDA.
        options = {} if train.optimizer == "adagrad" else {"fused": True}
        # As a group the parameters may be empty, which they are in a network that has only embedding tables.
        group = {"params": list(self.learner.network.parameters())}
        optimizer = _OPTIMIZERS[train.optimizer]([group], train.learning_rate, **options)
        scheduler = LambdaLR(optimizer, lambda steps_taken: self.schedule.rate_factor(self.resumed.step + steps_taken))
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}

    def transfer_batch_to_device(self, batch: Any, device: torch.device, dataloader_idx: int) -> Any:
        # The learner has moved the batch already, ahead of its step.
        return batch

    def train_dataloader(self) -> _SizedBatches:
        count = 0 if self.trainer.should_stop else self.schedule.steps_to_validation(self.global_step, self.position)
        return _SizedBatches(lambda: self.learner.feed(self._take_steps(count)), count)

    def val_dataloader(self) -> _SizedBatches:
        schedule = self.schedule
        return _SizedBatches(lambda: self.learner.feed(schedule.validation_batches()), schedule.validation_steps)

    def on_train_epoch_start(self) -> None:
        self._allow_tf32(True)

    def on_train_batch_start(self, batch: Any, batch_idx: int) -> None:
        step, device = self.global_step, self.root_device
        self.learner.scale_table_learning_rate(self.schedule.rate_factor(step))
        # Each step is seeded, so that a checkpoint needs no generator's state.
        generator = torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        generator.manual_seed(zlib.crc32(f"{self.job.train.seed} {step} {self.global_rank}".encode()))

    def training_step(self, inputs: Any, batch_idx: int) -> Tensor:
        step = self._prefetched.popleft()
        self.position = step.position
        self.global_batch_size = step.global_size
        # Gradients are averaged over the ranks, so this makes them those of the mean over the global batch.
        return self.learner.summed_loss(inputs) * (self.trainer.world_size / step.global_size)

    def on_before_backward(self, loss: Tensor) -> None:
        self.learner.before_backward()

    def on_before_optimizer_step(self, optimizer: torch.optim.Optimizer) -> None:
        # Lightning's own clipping refuses a fused optimizer under mixed precision.
        if self.learner.clip_norm:
            torch.nn.utils.clip_grad_norm_(self.learner.network.parameters(), self.learner.clip_norm)

    def on_validation_epoch_start(self) -> None:
        self._allow_tf32(False)
        self._totals = np.zeros(self.learner.metrics.size)

    def validation_step(self, inputs: Any, batch_idx: int) -> None:
        # The model will be served in float32, so it is measured in float32.
        with torch.autocast(self.root_device.type, enabled=False):
            self.learner.measure(inputs, self._totals)

    def on_validation_epoch_end(self) -> None:
        totals = torch.from_numpy(self._totals).to(self.root_device)
        dist.all_reduce(totals)
        self.require_finite(float(totals.sum()), "A validation score")
        metrics = self.learner.metrics.summarize(totals.cpu().numpy())
        if self.monitor.name not in metrics:
            raise RecSparkError(
                f"The validation rows do not define {self.monitor.name}, as happens if their labels are all alike, "
                "their weights are all 0, or a series repeats exactly. Give validation more rows, or set train.monitor "
                "to another metric."
            )
        self.validation_metrics = {f"validation/{name}": value for name, value in metrics.items()}
        # This is for users' callbacks to monitor. Every rank has the same values, so `sync_dist` changes nothing.
        self.log_dict(self.validation_metrics, logger=False, sync_dist=True)
        if not self.trainer.sanity_checking:
            self.validations[self.global_step] = metrics

    def require_finite(self, value: float, subject: str) -> None:
        if not math.isfinite(value):
            raise RecSparkError(
                f"{subject} became NaN or infinite by step {self.global_step:,}, so training stopped. Lower "
                "train.learning_rate and train.embedding_learning_rate, and check that numeric features are normalized."
            )

    def _allow_tf32(self, is_allowed: bool) -> None:
        """Let a GPU's tensor cores multiply float32 matrices, with 10 bits of mantissa."""
        if self.root_device.type == "cuda":
            torch.set_float32_matmul_precision("high" if is_allowed else "highest")

    def _take_steps(self, count: int) -> Iterator[Any]:
        for _ in range(count):
            started = time.perf_counter()
            step = next(self.schedule.steps)
            self.seconds_waiting_for_data += time.perf_counter() - started
            self._prefetched.append(step)
            yield step.inputs
