"""Batches to tensors on the device, with the copy and the exchange of ids done ahead of the step that needs them."""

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
    """`ids` and `lengths` for all the tables in order, `numeric`, `labels`, and perhaps `weights` and `lists`."""
    ids_per_table: list[int]
    rows: int
    pairs: int = 0
    """The sum of the lists' squared lengths."""
    positives: int = 0
    """Under softmax, the rows that are not drawn negatives."""
    copied: Any = field(default=None, repr=False)
    context: Any = field(default=None, repr=False)
    exchange: Any = field(default=None, repr=False)


def drop_ids(batch: Batch, features: FittedFeatures, *, share: float, seed: Sequence[int]) -> Batch:
    """Make a share of the ids unknown, or null for half of them where training has no nulls to learn that row from."""
    names = [layout.ids_column(position) for position in range(len(features.ids))]
    if not names:
        return batch
    generator, ids = np.random.default_rng(seed), np.concatenate([batch.columns[name] for name in names])
    ends = np.cumsum([len(batch.columns[name]) for name in names])
    # Drawing the few places is much cheaper than a draw for every id.
    places = generator.choice(len(ids), generator.binomial(len(ids), share), replace=False, shuffle=False)
    lacks_nulls = np.array([not feature.null_share for feature in features.ids])[np.searchsorted(ends, places, "right")]
    ids[places] = np.where(lacks_nulls & (generator.random(len(places)) < 0.5), NULL_INDEX, UNKNOWN_INDEX)
    dropped = {name: ids[end - len(batch.columns[name]) : end] for name, end in zip(names, ends.tolist(), strict=True)}
    return Batch(batch.columns | dropped, batch.lengths)


def to_tensors(batch: Batch, features: FittedFeatures, tables: Sequence[Table], *, pin: bool) -> TensorBatch:
    columns = batch.columns
    rows = len(columns[LABEL])
    ids = [columns[layout.ids_column(table.position)] for table in tables]
    lengths = np.ones((len(tables), rows), np.int32)
    for number, table in enumerate(tables):
        if (counts := columns.get(layout.lengths_column(table.position))) is not None:
            lengths[number] = counts
    arrays = {
        "ids": np.concatenate(ids) if ids else np.empty(0, np.int32),
        "lengths": lengths,
        "numeric": layout.numeric_matrix(columns, features, rows),
        "labels": columns[LABEL].copy(),
    }
    if WEIGHT in columns:
        arrays["weights"] = columns[WEIGHT].copy()
    pairs = 0
    if LABEL in batch.lengths:
        arrays["lists"] = batch.lengths[LABEL].astype(np.int64)
        pairs = int(np.square(arrays["lists"]).sum())
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    if pin:
        tensors = {name: tensor.pin_memory() for name, tensor in tensors.items()}
    return TensorBatch(tensors, [len(values) for values in ids], rows, pairs)


class InputPipeline:
    """A pipeline three batches deep. While one trains, the next has its ids in flight between ranks, the one after
    has their counts in flight, and a third is being copied. On a CPU it is the same, less the streams.
    """

    def __init__(self, bags: Any, tables: list[str], device: torch.device) -> None:
        self._bags, self._tables, self._device = bags, tables, device
        on_gpu = device.type == "cuda"
        self._copying = torch.cuda.Stream(device) if on_gpu else None
        self._exchanging = torch.cuda.Stream(device, priority=-1) if on_gpu else None

    def __call__(self, batches: Iterable[TensorBatch]) -> Iterator[TensorBatch]:
        for stage in (self._copy, self._send_counts, self._send_ids):
            batches = _one_ahead(map(stage, batches))
        return iter(batches)

    def look_up(self, inputs: TensorBatch) -> dict[str, Tensor]:
        """Each table's summed rows, [B, D], for this rank's batch and in its order."""
        current = torch.cuda.current_stream(self._device) if self._copying else None
        if current:
            current.wait_event(inputs.copied)
            for tensor in inputs.tensors.values():
                tensor.record_stream(current)
        if not self._tables:
            return {}
        with _on(self._exchanging):
            ids = inputs.exchange.wait()
        if current and self._exchanging:
            current.wait_stream(self._exchanging)
            ids.record_stream(current)
            inputs.context.record_stream(current)
        # The order of the tables in the answer follows the plan, so they are taken by name.
        return self._bags.compute_and_output_dist(inputs.context, ids).wait().to_dict()

    def _copy(self, inputs: TensorBatch) -> TensorBatch:
        if self._copying:
            with _on(self._copying):
                moved = {name: tensor.to(self._device, non_blocking=True) for name, tensor in inputs.tensors.items()}
            inputs.tensors, inputs.copied = moved, self._copying.record_event()
        return inputs

    def _send_counts(self, inputs: TensorBatch) -> TensorBatch:
        if not self._tables:
            return inputs
        ids, lengths = inputs.tensors["ids"], inputs.tensors["lengths"]
        if self._exchanging:
            self._exchanging.wait_event(inputs.copied)
            ids.record_stream(self._exchanging)
            lengths.record_stream(self._exchanging)
        with _on(self._exchanging):
            jagged = KeyedJaggedTensor(
                self._tables, ids, lengths=lengths.flatten(), stride=inputs.rows, length_per_key=inputs.ids_per_table
            )
            inputs.context = self._bags.create_context()
            inputs.exchange = self._bags.input_dist(inputs.context, jagged)
        return inputs

    def _send_ids(self, inputs: TensorBatch) -> TensorBatch:
        if self._tables:
            with _on(self._exchanging):
                inputs.exchange = inputs.exchange.wait()
        return inputs


def _on(stream: torch.cuda.Stream | None) -> Any:
    return torch.cuda.stream(stream) if stream else nullcontext()


def _one_ahead(items: Iterable[Item]) -> Iterator[Item]:
    """The items, each given out only once the next has been made."""
    held: list[Item] = []
    for item in items:
        held.append(item)
        if len(held) == 2:
            yield held.pop(0)
    yield from held
