"""What the training loop needs of a model."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel

from rec_spark.config.train import ExportType
from rec_spark.metrics import Metrics
from rec_spark.readers.batches import Batch
from rec_spark.training.hosts import Hardware


class Learner(nn.Module, ABC):
    """A model with its loss and its files. The loop owns the schedule, the dense optimizer and the checkpoints."""

    column_types: dict[str, str]
    """The NumPy type of each encoded column."""
    batch_size: int
    """In rows of the encoded table."""
    metrics: Metrics
    network: nn.Module
    """The parameters that every rank has a copy of."""

    @abstractmethod
    def build(self, device: torch.device, hardware: Hardware) -> dict[str, str]:
        """Put fresh weights on the device, and return reports on the model by file name."""

    @abstractmethod
    def collate(self, batch: Batch, *, seed: Sequence[int] | None) -> Any:
        """A batch as tensors on the host. It runs in a thread, and has a seed only in training."""

    @abstractmethod
    def feed(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Collated batches, on the device."""

    @abstractmethod
    def summed_loss(self, inputs: Any) -> Tensor:
        """The loss, summed over the batch's rows of the encoded table."""

    @abstractmethod
    def measure(self, inputs: Any, totals: np.ndarray) -> None:
        """Add a validation batch to the totals of `metrics`."""

    @abstractmethod
    def save_own(self, folder: str, *, export: ExportType | None) -> None:
        """Write this rank's files of a checkpoint, or of an exported model."""

    @abstractmethod
    def seal(self, folder: str, *, step: int, export: ExportType | None) -> None:
        """On rank 0, once all ranks have saved: write the rest, and the manifest last."""

    @abstractmethod
    def load(self, folder: str) -> None:
        """Read a checkpoint, which any number of ranks may have written."""

    def scale_own_rates(self, factor: float) -> None:
        """Apply the schedule to any optimizer besides the loop's."""


def replicated(network: nn.Module, device: torch.device, ranks: int) -> nn.Module:
    """The network on its device, with its gradients averaged over the ranks."""
    network.to(device)
    if ranks == 1 or not any(parameter.requires_grad for parameter in network.parameters()):
        return network
    return DistributedDataParallel(network, gradient_as_bucket_view=True, broadcast_buffers=False)
