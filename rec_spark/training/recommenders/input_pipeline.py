"""Turning batches into tensors on the device. The copy and the exchange of ids happen ahead of their step."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor

from rec_spark.features import layout
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.vocabulary import NULL_INDEX, UNKNOWN_INDEX
from rec_spark.models.network import Table
from rec_spark.readers.batches import Batch
from rec_spark.tasks.task import LABEL, WEIGHT

Item = TypeVar("Item")


@dataclass
class TensorBatch:
    """One batch, on its way from the reader to the model."""

    tensors: dict[str, Tensor]
    """`ids` and `lengths` of all the tables in order, `numeric`, `labels`, and perhaps `weights` and `list_lengths`."""
    ids_per_table: list[int]
    row_count: int
    pair_count: int = 0
    """The sum of the lists' squared lengths."""
    positive_count: int = 0
    """In retrieval, the number of rows that are not sampled negatives."""
    key_lists: dict[str, Any] = field(default_factory=dict)
    """In a retriever's validation, the keys of a candidate, or those that a query wants and excludes."""
    copy_event: Any = field(default=None, repr=False)
    """The CUDA event that marks the end of the copy to the device."""
    context: Any = field(default=None, repr=False)
    """TorchRec's state for this batch, which it needs again to send the embeddings back."""
    exchange: Any = field(default=None, repr=False)
    """The all-to-all exchange of this batch's ids, while it is in flight."""


def drop_ids(batch: Batch, features: FittedFeatures, *, share: float, seed: Sequence[int]) -> Batch:
    """Replace a share of the ids with the unknown id, so that its row is trained.

    If a feature has no nulls in training, half of its dropped ids become null, so that the null row is trained too.
    """
    names = [layout.ids_column(position) for position in range(len(features.ids))]
    if not names:
        return batch
    generator = np.random.default_rng(seed)
    ids = np.concatenate([batch.columns[name] for name in names])
    ends = np.cumsum([len(batch.columns[name]) for name in names])
    # Drawing the few positions is much cheaper than a draw for every id.
    positions = generator.choice(len(ids), generator.binomial(len(ids), share), replace=False, shuffle=False)
    feature_lacks_nulls = np.array([not feature.null_share for feature in features.ids])
    lacks_nulls = feature_lacks_nulls[np.searchsorted(ends, positions, "right")]
    ids[positions] = np.where(lacks_nulls & (generator.random(len(positions)) < 0.5), NULL_INDEX, UNKNOWN_INDEX)
    dropped = {name: ids[end - len(batch.columns[name]) : end] for name, end in zip(names, ends.tolist(), strict=True)}
    return Batch(batch.columns | dropped, batch.lengths)


def to_tensors(batch: Batch, features: FittedFeatures, tables: Sequence[Table], *, pin: bool) -> TensorBatch:
    columns = batch.columns
    row_count = len(columns[LABEL])
    ids = [columns[layout.ids_column(table.position)] for table in tables]
    lengths = np.ones((len(tables), row_count), np.int32)
    for index, table in enumerate(tables):
        if (counts := columns.get(layout.lengths_column(table.position))) is not None:
            lengths[index] = counts
    arrays = {
        "ids": np.concatenate(ids) if ids else np.empty(0, np.int32),
        "lengths": lengths,
        "numeric": layout.numeric_matrix(columns, features, row_count),
        "labels": columns[LABEL].copy(),
    }
    if WEIGHT in columns:
        arrays["weights"] = columns[WEIGHT].copy()
    pair_count = 0
    if LABEL in batch.lengths:
        arrays["list_lengths"] = batch.lengths[LABEL].astype(np.int64)
        pair_count = int(np.square(arrays["list_lengths"]).sum())
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if pin:
        tensors = {name: tensor.pin_memory() for name, tensor in tensors.items()}
    return TensorBatch(tensors, [len(values) for values in ids], row_count, pair_count)


class InputPipeline:
    """Prefetches three batches, as TorchRec's `TrainPipelineSparseDist` does.

    While one batch trains, the next has its ids in flight between the ranks, the one after has its lengths in flight,
    and a third is being copied to the device. On a CPU it works the same way, without CUDA streams.
    """

    def __init__(self, collection: Any, tables: list[str], device: torch.device) -> None:
        self._collection, self._tables, self._device = collection, tables, device
        on_gpu = device.type == "cuda"
        self._copy_stream = torch.cuda.Stream(device) if on_gpu else None
        self._exchange_stream = torch.cuda.Stream(device, priority=-1) if on_gpu else None

    def prefetch(self, batches: Iterable[TensorBatch]) -> Iterator[TensorBatch]:
        for stage in (self._copy, self._send_lengths, self._send_ids):
            batches = _one_ahead(map(stage, batches))
        return iter(batches)

    def look_up(self, inputs: TensorBatch) -> dict[str, Tensor]:
        """Return each table's summed rows, [B, D], for this rank's batch and in its order."""
        compute_stream = torch.cuda.current_stream(self._device) if self._copy_stream else None
        if compute_stream:
            compute_stream.wait_event(inputs.copy_event)
            for tensor in inputs.tensors.values():
                tensor.record_stream(compute_stream)
        if not self._tables:
            return {}
        with _on(self._exchange_stream):
            ids = inputs.exchange.wait()
        if compute_stream and self._exchange_stream:
            compute_stream.wait_stream(self._exchange_stream)
            ids.record_stream(compute_stream)
            inputs.context.record_stream(compute_stream)
        # The order of the tables in the answer follows the plan, so they are taken by name.
        return self._collection.compute_and_output_dist(inputs.context, ids).wait().to_dict()

    def _copy(self, inputs: TensorBatch) -> TensorBatch:
        if self._copy_stream:
            with _on(self._copy_stream):
                moved = {name: tensor.to(self._device, non_blocking=True) for name, tensor in inputs.tensors.items()}
            inputs.tensors, inputs.copy_event = moved, self._copy_stream.record_event()
        return inputs

    def _send_lengths(self, inputs: TensorBatch) -> TensorBatch:
        if not self._tables:
            return inputs
        ids, lengths = inputs.tensors["ids"], inputs.tensors["lengths"]
        if self._exchange_stream:
            self._exchange_stream.wait_event(inputs.copy_event)
            ids.record_stream(self._exchange_stream)
            lengths.record_stream(self._exchange_stream)
        with _on(self._exchange_stream):
            jagged = KeyedJaggedTensor(
                self._tables,
                ids,
                lengths=lengths.flatten(),
                stride=inputs.row_count,
                length_per_key=inputs.ids_per_table,
            )
            inputs.context = self._collection.create_context()
            inputs.exchange = self._collection.input_dist(inputs.context, jagged)
        return inputs

    def _send_ids(self, inputs: TensorBatch) -> TensorBatch:
        if self._tables:
            with _on(self._exchange_stream):
                inputs.exchange = inputs.exchange.wait()
        return inputs


def _on(stream: torch.cuda.Stream | None) -> Any:
    return torch.cuda.stream(stream) if stream else nullcontext()


def _one_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """Yield each item only once the next has been made."""
    held: list[Item] = []
    for item in items:
        held.append(item)
        if len(held) == 2:
            yield held.pop(0)
    yield from held
