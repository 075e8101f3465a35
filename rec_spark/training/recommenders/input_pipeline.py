"""Bringing batches to the device, and their ids to the ranks that hold the tables."""

from collections.abc import Iterable, Iterator
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from rec_spark.training.recommenders.tensor_batch import TensorBatch


class _Lookup(nn.Module):
    """The only part of a model that TorchRec's pipeline traces, so a network itself may be any Python."""

    def __init__(self, collection: nn.Module) -> None:
        super().__init__()
        self.collection = collection

    def forward(self, batch: TensorBatch) -> Any:
        return self.collection(batch.ids)


class InputPipeline:
    """Does each batch's work in its own step, on one stream."""

    def __init__(self, collection: nn.Module | None, device: torch.device) -> None:
        self._lookup = None if collection is None else _Lookup(collection)
        self._device = device

    def prefetch(self, batches: Iterable[TensorBatch]) -> Iterator[TensorBatch]:
        return map(self._copy, batches) if self._device.type == "cuda" else iter(batches)

    def look_up(self, batch: TensorBatch) -> dict[str, Tensor]:
        """Return each table's summed rows, [B, D], for this rank's batch and in its order."""
        if self._lookup is None:
            return {}
        # The order of the tables in the answer follows the plan, so they are taken by name.
        embeddings = self._lookup(batch).wait().to_dict()
        return embeddings if batch.row_count else {name: rows[:0] for name, rows in embeddings.items()}

    def _copy(self, batch: TensorBatch) -> TensorBatch:
        return batch.to(self._device, non_blocking=True)


class OverlappedInputPipeline(InputPipeline):
    """While one batch trains, TorchRec's staged pipeline exchanges the ids of the next, and copies the one after.

    Each has a CUDA stream of its own. So when the host reads back how many ids will arrive, it waits for no training.
    Every batch must be looked up exactly once.
    """

    def __init__(self, collection: nn.Module, device: torch.device) -> None:
        super().__init__(collection, device)
        self._copy_stream = torch.cuda.Stream(device, priority=-1)
        self._exchange_stream = torch.cuda.Stream(device, priority=-1)
        self._exchange: Any = None

    def prefetch(self, batches: Iterable[TensorBatch]) -> Iterator[TensorBatch]:
        # These take a second to import, which a CPU is spared.
        from torchrec.distributed.train_pipeline import StagedTrainPipeline
        from torchrec.distributed.train_pipeline.pipeline_stage import PipelineStage, SparseDataDistUtil

        remaining = iter(batches)
        first = next(remaining, None)
        if first is None:
            return
        remaining = chain([first], remaining)
        # Training and validation take turns, and Lightning does not run either's iterator to its end.
        if self._exchange is not None:
            self._exchange.detach()
        self._exchange = SparseDataDistUtil(self._lookup, self._exchange_stream)
        stages = [PipelineStage("copy", self._copy, self._copy_stream), self._exchange.start_sparse_data_dist_stage()]
        pipeline = StagedTrainPipeline(stages, compute_stream=torch.cuda.current_stream(self._device))
        while (batch := pipeline.progress(remaining)) is not None:
            yield batch
