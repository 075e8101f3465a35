"""What the training loop needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rec_spark import storage
from rec_spark.bundle.manifest import DENSE, MANIFEST, Weights
from rec_spark.bundle.tensors import read_tensors, write_tensors
from rec_spark.config.train import ExportType
from rec_spark.metrics import Metrics
from rec_spark.readers.batches import Batch
from rec_spark.readers.plan import RankAssignment, assign_in_order
from rec_spark.terminal import table_text
from rec_spark.training.hosts import Hardware
from rec_spark.training.job import Job


class Seed(NamedTuple):
    run: int
    step: int
    rank: int


class Learner(nn.Module, ABC):
    """A model with its loss and its files. The loop owns the schedule, the dense optimizer and the checkpoints.

    As it stands, every rank has a copy of the whole model, and a batch is a dict of tensors.
    """

    column_types: dict[str, str]
    """The NumPy type of each encoded column."""
    metrics: Metrics
    network: nn.Module
    """The parameters that every rank has a copy of."""
    clip_norm: float | None = None
    has_unused_parameters = False

    def __init__(self, job: Job) -> None:
        super().__init__()
        self.job = job
        self.batch_size = job.train.batch_size
        """In rows of the encoded table."""
        torch.manual_seed(job.train.seed)

    def build(self, device: torch.device, hardware: Hardware) -> dict[str, str]:
        """Put the first weights on the device, and return reports on the model by file name."""
        self.device, self.synchronized = device, self.replicated(self.network, device, hardware)
        count = sum(parameter.numel() for parameter in self.network.parameters())
        return {"model_summary.txt": table_text(("model", "parameters"), [(self.job.model["type"], count)])}

    def replicated(self, module: nn.Module, device: torch.device, hardware: Hardware) -> nn.Module:
        """The module on its device, with its gradients averaged over the ranks."""
        module.to(device)
        if hardware.ranks == 1 or not any(parameter.requires_grad for parameter in module.parameters()):
            return module
        return DistributedDataParallel(
            module,
            gradient_as_bucket_view=True,
            broadcast_buffers=False,
            find_unused_parameters=self.has_unused_parameters,
        )

    def assign_validation(self, ranks: int) -> RankAssignment:
        """Which rank validates on which rows in which step."""
        return assign_in_order(self.job.validation_rows, ranks=ranks, batch_size=self.batch_size)

    @abstractmethod
    def collate(self, batch: Batch, *, seed: Seed | None) -> Any:
        """A batch as tensors on the host. It runs in a thread, and has a seed only in training."""

    def feed(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Collated batches, on the device."""
        for tensors in batches:
            yield {name: tensor.to(self.device, non_blocking=True) for name, tensor in tensors.items()}

    @abstractmethod
    def summed_loss(self, inputs: Any) -> Tensor:
        """The loss, summed over the batch's rows of the encoded table."""

    @abstractmethod
    def measure(self, inputs: Any, totals: np.ndarray) -> None:
        """Add a validation batch to the totals of `metrics`."""

    def save_own(self, folder: str, *, export: ExportType | None) -> None:
        """Write this rank's own files of a checkpoint, or of an exported model."""

    def manifest(self, *, step: int, export: ExportType | None) -> Weights:
        return Weights(model=self.job.model, step=step)

    def write_manifest(self, folder: str, *, step: int, export: ExportType | None) -> None:
        """On rank 0, once all ranks have saved: write the rest, and the manifest last."""
        write_tensors(storage.join(folder, DENSE), self.network.state_dict())
        self.manifest(step=step, export=export).write(storage.join(folder, MANIFEST))

    def load(self, folder: str) -> None:
        """Read a checkpoint, which any number of ranks may have written."""
        self.network.load_state_dict(read_tensors(storage.join(folder, DENSE)))

    def scale_own_rates(self, factor: float) -> None:
        """Apply the schedule to any optimizer besides the loop's."""
