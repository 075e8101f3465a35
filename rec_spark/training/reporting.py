"""The callbacks and the logger that send a run's metrics and progress to the driver."""

import re
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from lightning.pytorch import Callback, Trainer
from lightning.pytorch.loggers import Logger
from torch import Tensor

from rec_spark.training.events import EventWriter
from rec_spark.training.hosts import device_statistics
from rec_spark.training.module import TrainingModule

# Reading the loss makes the host wait for the device, so it is done only this often.
_STEPS_BETWEEN_LOGS = 50


class MetricEvents(Callback):
    """Reports the model, the loss, the throughput and the validation metrics. It fails the run on a loss of NaN."""

    def __init__(self, events: EventWriter) -> None:
        self._events = events
        self._epoch = 0
        self._epoch_losses: list[tuple[float, int]] = []
        # The rest is counted from the last log on.
        self._losses: list[Tensor] = []
        self._row_count = 0
        self._seconds = 0.0

    def on_fit_start(self, trainer: Trainer, module: TrainingModule) -> None:  # type: ignore[override]
        self._epoch = module.position.epoch
        for name, text in module.learner.reports().items():
            self._events.report(name, text)

    def on_train_epoch_start(self, trainer: Trainer, module: TrainingModule) -> None:  # type: ignore[override]
        self._step_started = time.perf_counter()

    def on_train_batch_start(  # type: ignore[override]
        self, trainer: Trainer, module: TrainingModule, batch: Any, batch_idx: int
    ) -> None:
        # By the end of the batch, the scheduler has set the next step's rate.
        self._learning_rate = trainer.optimizers[0].param_groups[0]["lr"]

    def on_train_batch_end(  # type: ignore[override]
        self, trainer: Trainer, module: TrainingModule, outputs: Mapping[str, Tensor], batch: Any, batch_idx: int
    ) -> None:
        self._losses.append(outputs["loss"])
        self._row_count += module.global_batch_size
        step = trainer.global_step
        ends_epoch = module.position.epoch > self._epoch or step == module.schedule.last_step
        self._epoch = module.position.epoch
        precedes_checkpoint = trainer.is_last_batch or step % module.job.train.checkpoint_every == 0
        if ends_epoch or precedes_checkpoint or step % _STEPS_BETWEEN_LOGS == 0:
            self._log_losses(module, ends_epoch=ends_epoch)
        else:
            self._stop_clock()
        self._step_started = time.perf_counter()

    def on_validation_end(self, trainer: Trainer, module: TrainingModule) -> None:  # type: ignore[override]
        self._events.measure(trainer.global_step, module.validation_metrics)

    def _stop_clock(self) -> None:
        self._seconds += time.perf_counter() - self._step_started

    def _log_losses(self, module: TrainingModule, *, ends_epoch: bool) -> None:
        mean_loss = torch.stack(self._losses).mean() / module.trainer.world_size
        dist.all_reduce(mean_loss)
        loss = mean_loss.item()
        # Only now has the device finished the steps.
        self._stop_clock()
        module.require_finite(loss, "The loss")
        self._events.rows_per_second = self._row_count * module.job.label.rows_per_stored_row / self._seconds
        values = {
            "train/loss": loss,
            "train/learning_rate": self._learning_rate,
            "train/rows_per_second": self._events.rows_per_second,
            "train/data_wait_share": module.seconds_waiting_for_data / self._seconds,
        }
        self._epoch_losses.append((loss, len(self._losses)))
        if ends_epoch:
            losses, step_counts = zip(*self._epoch_losses, strict=True)
            values["train/epoch_loss"] = float(np.average(losses, weights=step_counts))
            values["train/epoch"] = module.position.epoch
            self._epoch_losses.clear()
        self._events.measure(module.global_step, values | device_statistics(module.root_device))

        self._losses.clear()
        self._row_count = 0
        self._seconds = 0.0
        module.seconds_waiting_for_data = 0.0


class ProgressEvents(Callback):
    """Moves the driver's progress bar."""

    def __init__(self, events: EventWriter) -> None:
        self._events = events

    def on_train_batch_end(  # type: ignore[override]
        self, trainer: Trainer, module: TrainingModule, outputs: Any, batch: Any, batch_idx: int
    ) -> None:
        self._events.advance(trainer.global_step, module.schedule.last_step)

    def on_train_epoch_end(self, trainer: Trainer, module: TrainingModule) -> None:  # type: ignore[override]
        self._events.flush()


class EventLogger(Logger):
    """Passes what a user's callback logs on to the driver, which records it in MLflow."""

    def __init__(self, events: EventWriter) -> None:
        self._events = events

    @property
    def name(self) -> str:
        return "callbacks"

    @property
    def version(self) -> str:
        return "output"

    def log_hyperparams(self, params: Any, *args: Any, **kwargs: Any) -> None:
        """The driver has recorded the config already."""

    def log_metrics(self, metrics: Mapping[str, float], step: int | None = None) -> None:
        # Lightning adds its own epoch, which is not a pass over the data. MLflow refuses most punctuation in a name.
        values = {re.sub(r"[^\w/ -]", "_", name): float(value) for name, value in metrics.items() if name != "epoch"}
        if values:
            self._events.measure(step or 0, values)
