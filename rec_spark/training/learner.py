"""What the Lightning module needs from a model of any family."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from rec_spark import storage
from rec_spark.bundle.manifest import DENSE, Weights
from rec_spark.bundle.tensors import read_tensors
from rec_spark.config.train import ExportType
from rec_spark.metrics import Metrics
from rec_spark.metrics.definitions import Metric
from rec_spark.readers.batches import Batch
from rec_spark.readers.plan import RankAssignment, assign_in_order
from rec_spark.terminal import table_text
from rec_spark.training.data_parallel import DataParallelStrategy
from rec_spark.training.hosts import Hardware
from rec_spark.training.job import Job

# It takes a function that writes tensors to a file, and those tensors. It may call the function later, on copies.
Submit = Callable[[Callable[[Any], None], Any], None]


class Seed(NamedTuple):
    run: int
    step: int
    rank: int


class ValidationPass(NamedTuple):
    """One rank's share of some rows, and how a batch of them is read and turned into the input of `measure`."""

    assignment: RankAssignment
    rank: int
    types: dict[str, str]
    collate: Callable[[Batch], Any]


class Learner(nn.Module, ABC):
    """A model with its loss, its batches and its files.

    By default every rank has a copy of the whole model, and a batch is a dict of tensors. Training calls `configure`,
    then lets the strategy move and shard the model, and then calls `initialize`.
    """

    column_types: dict[str, str]
    """The NumPy type of each encoded column."""
    metrics: Metrics
    network: nn.Module
    """The dense part, of which every rank has a copy."""
    clip_norm: float | None = None
    has_unused_parameters = False
    needs_float32_on_gpu = False

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.batch_size = job.train.batch_size
        """The number of rows of the encoded table in a batch. Such a row may be a whole list or a whole series."""
        torch.manual_seed(job.train.seed)

    def strategy(self, **ddp_options: Any) -> DataParallelStrategy:
        return DataParallelStrategy(**ddp_options)

    def configure(self, device: torch.device, hardware: Hardware) -> None:
        """Create whatever depends on the hardware."""
        self.device = device
        self.hardware = hardware

    def initialize(self) -> None:
        """Set the first weights of whatever the strategy has created."""

    def reports(self) -> dict[str, str]:
        """Return texts that describe the model, by file name."""
        count = sum(parameter.numel() for parameter in self.network.parameters())
        return {"model_summary.txt": table_text(("model", "parameters"), [(self.job.model["type"], count)])}

    def validation_passes(self, *, rank: int, ranks: int) -> list[ValidationPass]:
        """Return the rows that this rank validates on, in order. Every rank must get the same number of batches."""
        assignment = assign_in_order(self.job.validation_rows, ranks=ranks, batch_size=self.batch_size)
        return [ValidationPass(assignment, rank, self.column_types, partial(self.collate, seed=None))]

    @abstractmethod
    def collate(self, batch: Batch, *, seed: Seed | None) -> Any:
        """Turn a batch into tensors on the host. This runs in a thread, and has a seed only in training."""

    def feed(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Move collated batches to the device."""
        for tensors in batches:
            yield {name: tensor.to(self.device, non_blocking=True) for name, tensor in tensors.items()}

    @abstractmethod
    def summed_loss(self, inputs: Any) -> Tensor:
        """Return the loss, summed over the batch's rows of the encoded table."""

    def before_backward(self) -> None:
        """Do whatever makes the host wait, now that the device has a whole forward pass to compute."""

    @abstractmethod
    def measure(self, inputs: Any, totals: np.ndarray) -> None:
        """Add a validation batch to the totals of `metrics`."""

    def standard_error(self, metric: Metric, value: float) -> float:
        """Roughly how far a validation metric is from its true value. With 0, every gain counts."""
        return 0.0

    def may_be_on_plateau(self, metrics: Mapping[str, float]) -> bool:
        """Whether a run that has stalled at these validation metrics may yet find its interactions."""
        return True

    def scale_table_learning_rate(self, factor: float) -> None:
        """Apply the schedule to the embedding tables, which Lightning's optimizer does not update."""

    def save_shards(self, folder: str, *, export: ExportType | None, submit: Submit) -> None:
        """Write this rank's files of a checkpoint, or of an exported model."""

    def manifest(self, *, step: int, export: ExportType | None) -> Weights:
        return Weights(model=self.job.model, step=step)

    def load(self, folder: str) -> None:
        """Read a checkpoint, which any number of ranks may have written."""
        self.network.load_state_dict(read_tensors(storage.join(folder, DENSE)))


def write_now(write: Callable[[Any], None], values: Any) -> None:
    """This is the `Submit` that defers nothing."""
    write(values)
