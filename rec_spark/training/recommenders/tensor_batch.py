"""Turning the reader's batches into tensors."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable

from rec_spark.features import layout
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.vocabulary import NULL_INDEX, UNKNOWN_INDEX
from rec_spark.models.network import Table
from rec_spark.readers.batches import Batch
from rec_spark.tasks.task import LABEL, WEIGHT


@dataclass
class TensorBatch(Pipelineable):
    """One batch, on its way from the reader to the model."""

    tensors: dict[str, Tensor]
    """`numeric` and `labels`, and perhaps `weights` and `list_lengths`."""
    ids: KeyedJaggedTensor | None
    """None for a network that has no tables."""
    row_count: int
    pair_count: int = 0
    """The sum of the lists' squared lengths."""
    positive_count: int = 0
    """In retrieval, the number of rows that are not sampled negatives."""
    key_lists: dict[str, Any] = field(default_factory=dict)
    """In a retriever's validation, the keys of a candidate, or those that a query wants and excludes."""

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        tensors = {name: tensor.to(device, non_blocking=non_blocking) for name, tensor in self.tensors.items()}
        ids = None if self.ids is None else self.ids.to(device, non_blocking=non_blocking)
        return replace(self, tensors=tensors, ids=ids)

    def record_stream(self, stream: torch.Stream) -> None:
        for tensor in self.tensors.values():
            tensor.record_stream(stream)
        if self.ids is not None:
            self.ids.record_stream(stream)

    def lengths(self, table_index: int) -> Tensor:
        """Return the number of ids that each row has for a table: [B]."""
        assert self.ids is not None
        return self.ids.lengths().view(len(self.ids.keys()), -1)[table_index, : self.row_count]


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


def to_tensors(
    batch: Batch,
    features: FittedFeatures,
    tables: Sequence[Table],
    *,
    pin: Callable[[Mapping[str, np.ndarray]], dict[str, Tensor]],
) -> TensorBatch:
    columns = batch.columns
    row_count = len(columns[LABEL])
    arrays = {"numeric": layout.numeric_matrix(columns, features, row_count), "labels": columns[LABEL]}
    if WEIGHT in columns:
        arrays["weights"] = columns[WEIGHT]
    pair_count = 0
    if LABEL in batch.lengths:
        arrays["list_lengths"] = batch.lengths[LABEL].astype(np.int64)
        pair_count = int(np.square(arrays["list_lengths"]).sum())
    if not tables:
        return TensorBatch(pin(arrays), None, row_count, pair_count)

    # FBGEMM's CUDA kernels cannot be launched on no rows, so an empty batch looks up one row that is then dropped.
    lengths = np.ones((len(tables), max(row_count, 1)), np.int32)
    ids = [np.full(1, NULL_INDEX, np.int32)] * len(tables)
    if row_count:
        ids = [columns[layout.ids_column(table.position)] for table in tables]
        for index, table in enumerate(tables):
            if (counts := columns.get(layout.lengths_column(table.position))) is not None:
                lengths[index] = counts
    id_tensors = pin({"values": np.concatenate(ids), "lengths": lengths.ravel()})
    jagged = KeyedJaggedTensor(
        [table.name for table in tables],
        id_tensors["values"],
        lengths=id_tensors["lengths"],
        stride=lengths.shape[1],
        length_per_key=[len(table_ids) for table_ids in ids],
    )
    return TensorBatch(pin(arrays), jagged, row_count, pair_count)
