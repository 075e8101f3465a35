"""Bringing batches to the device, and their ids to the ranks that hold the tables."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import cached_property
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn

from rec_spark.training.recommenders.tensor_batch import POOLED, TensorBatch


class _Lookup(nn.Module):
    """The only part of a model that TorchRec's pipeline traces, so a network itself may be any Python."""

    def __init__(self, collections: nn.ModuleDict) -> None:
        super().__init__()
        self.collections = collections

    def forward(self, batch: TensorBatch) -> Any:
        return {name: collection(batch.ids[name]) for name, collection in self.collections.items()}


class LazyEmbeddings(Mapping[str, Tensor]):
    """Awaits the embeddings when the first is read, so that whatever a network does before overlaps their exchange."""

    def __init__(self, wait: Callable[[], dict[str, Tensor]]) -> None:
        self._wait = wait
        self._needs_gradients = torch.is_grad_enabled()

    @cached_property
    def _rows(self) -> dict[str, Tensor]:
        # A first read under `no_grad` must not cut every table off from its gradients.
        with torch.set_grad_enabled(self._needs_gradients):
            return self._wait()

    def __getitem__(self, name: str) -> Tensor:
        return self._rows[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)


class InputPipeline:
    """Does each batch's work in its own step, on one stream."""

    def __init__(self, collections: nn.ModuleDict, device: torch.device) -> None:
        self._lookup = _Lookup(collections)
        self._device = device

    def prefetch(self, batches: Iterable[TensorBatch]) -> Iterator[TensorBatch]:
        return map(self._copy, batches) if self._device.type == "cuda" else iter(batches)

    def look_up(self, batch: TensorBatch) -> Mapping[str, Tensor]:
        """Start to fetch each table's summed rows, [B, D], for this rank's batch and in its order."""
        # Calling `forward` passes over the hook in which TorchRec would do `send_next_ids` before any dense layer.
        requests = self._lookup.forward(batch)

        def wait() -> dict[str, Tensor]:
            # The order of the tables in the answer follows the plan, so they are taken by name.
            embeddings = dict(requests[POOLED].wait().to_dict()) if POOLED in requests else {}
            for name, counts in batch.bag_counts.items():
                embeddings.update(zip(counts, requests[name].wait().values().split([*counts.values()]), strict=True))
            return embeddings if batch.row_count else {name: rows[:0] for name, rows in embeddings.items()}

        return LazyEmbeddings(wait)

    def send_next_ids(self) -> None:
        """Read back how many of the next batch's ids will arrive, and send them, if that is done ahead of its step."""

    def _copy(self, batch: TensorBatch) -> TensorBatch:
        return batch.to(self._device, non_blocking=True)


class OverlappedInputPipeline(InputPipeline):
    """While one batch trains, TorchRec's staged pipeline exchanges the ids of the next, and copies the one after.

    Each has a CUDA stream of its own. Every batch must be looked up exactly once.
    """

    def __init__(self, collections: nn.ModuleDict, device: torch.device) -> None:
        super().__init__(collections, device)
        self._copy_stream = torch.cuda.Stream(device, priority=-1)
        self._exchange_stream = torch.cuda.Stream(device, priority=-1)
        self._exchange: Any = None
        self._send_next_ids: Callable[[], None] | None = None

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
        exchange_stage = self._exchange.start_sparse_data_dist_stage()
        stages = [PipelineStage("copy", self._copy, self._copy_stream), exchange_stage]
        pipeline = StagedTrainPipeline(stages, compute_stream=torch.cuda.current_stream(self._device))
        while (batch := pipeline.progress(remaining)) is not None:
            self._send_next_ids = exchange_stage.fill_callback
            yield batch
            # In validation no backward pass has asked for it.
            self.send_next_ids()

    def send_next_ids(self) -> None:
        """The sizes queue behind the last step's gradients, so the host waits, and the GPU needs work for that time.

        Later than the backward pass is too late, since the ids would then queue behind this step's gradients.
        """
        if self._send_next_ids:
            self._send_next_ids()
            self._send_next_ids = None
