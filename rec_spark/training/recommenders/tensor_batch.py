"""Turning the reader's batches into tensors."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torchrec import KeyedJaggedTensor
from torchrec.streamable import Pipelineable
from typing_extensions import Self

from rec_spark.features import layout
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.layout import Encoded
from rec_spark.features.vocabulary import NULL_INDEX, UNKNOWN_INDEX
from rec_spark.models.network import Table
from rec_spark.models.unpooled import arrange
from rec_spark.readers.batches import Batch
from rec_spark.tasks.task import LABEL, POSITION_COLUMN, WEIGHT
from rec_spark.training.pinning import host_tensor, pinned

POOLED = "pooled"


def collections_of(tables: Iterable[Table]) -> dict[str, list[str]]:
    """Return the names of the tables that each of TorchRec's collections looks up.

    A collection exchanges the same number of bags for each of its keys, and an unpooled feature needs one for each
    distinct id. So its weights get a collection of their name, whose one key has the bags of all who share them.
    """
    owners = {table: table.shares or table.name for table in tables if table.has_rows}
    unpooled = {owner for table, owner in owners.items() if table.lookup != "pooled"}
    collections: dict[str, list[str]] = {}
    for table, owner in owners.items():
        collections.setdefault(owner if owner in unpooled else POOLED, []).append(table.name)
    return collections


@dataclass
class TensorBatch(Pipelineable):
    """One batch, on its way from the reader to the model."""

    tensors: dict[str, Tensor]
    """`numeric` and `labels`, and perhaps `weights`, `list_lengths`, and `id_counts`, which is [T, B]."""
    ids: dict[str, KeyedJaggedTensor]
    """The ids for each collection."""
    row_count: int
    bag_counts: dict[str, dict[str, int]] = field(default_factory=dict)
    """For each collection but the pooled one, how many of its bags belong to each table."""
    pair_count: int = 0
    """The sum of the lists' squared lengths."""
    positive_count: int = 0
    """In retrieval, the number of rows that are not sampled negatives."""
    key_lists: dict[str, Any] = field(default_factory=dict)
    """In a retriever's validation, the keys of a candidate, or those that a query wants and excludes."""

    def to(self, device: torch.device, non_blocking: bool = False) -> Self:
        tensors = {name: tensor.to(device, non_blocking=non_blocking) for name, tensor in self.tensors.items()}
        ids = {name: jagged.to(device, non_blocking=non_blocking) for name, jagged in self.ids.items()}
        return replace(self, tensors=tensors, ids=ids)

    def record_stream(self, stream: torch.Stream) -> None:
        for values in (*self.tensors.values(), *self.ids.values()):
            values.record_stream(stream)


class IdDropout(NamedTuple):
    """Replaces a share of the ids with the unknown id, so that its row is trained."""

    share: float
    seed: Sequence[int]
    item_table: str | None = None
    item_share: float = 0.0
    """A further share that is replaced in the items' main table. An item keeps its bias, or else its rare words would
    learn its popularity, and pass that on to new items."""


class _Bags(NamedTuple):
    ids: np.ndarray
    lengths: np.ndarray

    @classmethod
    def of_single(cls, ids: np.ndarray | None) -> Self:
        """Give each id a bag of its own, so that the pooled lookup returns its row. FBGEMM needs at least one."""
        ids = ids if ids is not None and len(ids) else np.array([NULL_INDEX])
        return cls(ids, np.ones(len(ids), np.int32))


class Collator:
    """Copies a batch's columns straight into the tensors that the device will get."""

    def __init__(
        self,
        features: FittedFeatures,
        tables: Sequence[Table],
        *,
        device: torch.device,
        label_columns: Sequence[str] = (LABEL,),
    ) -> None:
        self._label_columns = label_columns
        self._features = features
        self._without_rows = [table for table in tables if not table.has_rows]
        tables = [table for table in tables if table.has_rows]
        self._device = device
        self._table_names = [table.name for table in tables]
        self._collections = collections_of(tables)
        self._positions = np.array([table.position for table in tables], int)
        self._id_columns = [layout.ids_column(position) for position in range(len(features.ids))]
        self._bags = {
            index: layout.lengths_column(table.position)
            for index, table in enumerate(tables)
            if features.ids[table.position].kind == "multi_hot"
        }
        self._unpooled = {index: table for index, table in enumerate(tables) if table.lookup != "pooled"}
        self._lacks_nulls = np.array([not feature.null_share for feature in features.ids])
        self._ones = torch.empty(0, dtype=torch.int32)

    def collate(self, batch: Batch, dropout: IdDropout | None) -> TensorBatch:
        columns = batch.columns
        row_count = len(columns[LABEL])
        arrays = {
            name: columns[column]
            for name, column in (("labels", LABEL), ("weights", WEIGHT), ("positions", POSITION_COLUMN))
            if column in columns
        }
        if len(self._label_columns) > 1:
            arrays["labels"] = np.column_stack([columns[name] for name in self._label_columns])
        pair_count = 0
        if LABEL in batch.lengths:
            arrays["list_lengths"] = batch.lengths[LABEL].astype(np.int64)
            pair_count = int(np.square(arrays["list_lengths"]).sum())
        tensors = pinned(arrays, self._device)
        tensors["numeric"] = host_tensor((row_count, len(self._features.numeric)), torch.float32, self._device)
        if self._features.numeric:
            numbers = [columns[layout.number_column(position)] for position in range(len(self._features.numeric))]
            tensors["numeric"].numpy()[:] = np.stack(numbers).T
        for table in self._without_rows:
            tensors |= pinned(arrange(table, columns)[1], self._device)
        if not self._table_names:
            return TensorBatch(tensors, {}, row_count, pair_count=pair_count)
        pooled = self._jagged_ids(columns, row_count, dropout)
        id_counts = pooled.lengths().view(len(self._table_names), -1)
        if self._bags.keys() - self._unpooled.keys():
            tensors["id_counts"] = id_counts
        if not self._unpooled:
            return TensorBatch(tensors, {POOLED: pooled}, row_count, pair_count=pair_count)
        values = np.split(pooled.values().numpy(), np.cumsum(pooled.length_per_key())[:-1])
        bags = dict(zip(self._table_names, map(_Bags, values, id_counts.numpy()), strict=True))
        for index, table in self._unpooled.items():
            distinct_ids, arranged = arrange(table, columns, values[index] if row_count else None)
            bags[table.name] = _Bags.of_single(distinct_ids)
            tensors |= pinned(arranged, self._device)
        return self._with_bags(TensorBatch(tensors, {}, row_count, pair_count=pair_count), bags)

    def with_single_ids(self, batch: TensorBatch, ids_by_table: Mapping[str, np.ndarray]) -> TensorBatch:
        """Ask these tables for the row of each id, and the other tables for the null row."""
        return self._with_bags(batch, {name: _Bags.of_single(ids_by_table.get(name)) for name in self._table_names})

    def _with_bags(self, batch: TensorBatch, bags: Mapping[str, _Bags]) -> TensorBatch:
        for collection, names in self._collections.items():
            values, lengths = zip(*(bags[name] for name in names), strict=True)
            arrays = {"values": np.concatenate(values, dtype=np.int32), "lengths": np.concatenate(lengths)}
            keys, sizes = names, list(map(len, values))
            if collection != POOLED:
                keys, sizes = [collection], [sum(sizes)]
                batch.bag_counts[collection] = dict(zip(names, map(len, lengths), strict=True))
            batch.ids[collection] = KeyedJaggedTensor(
                keys, **pinned(arrays, self._device), stride=len(arrays["lengths"]) // len(keys), length_per_key=sizes
            )
        return batch

    def _jagged_ids(self, columns: Encoded, row_count: int, dropout: IdDropout | None) -> KeyedJaggedTensor:
        ids_of_features = [columns[name] for name in self._id_columns]
        if not row_count:
            # FBGEMM's CUDA kernels cannot be launched on no rows, so one is looked up and then dropped.
            ids_of_features = [np.full(1, NULL_INDEX, np.int32)] * len(ids_of_features)
        feature_sizes = np.array([len(ids) for ids in ids_of_features])
        table_sizes = feature_sizes[self._positions]
        values = host_tensor((int(table_sizes.sum()),), torch.int32, self._device)
        np.concatenate([ids_of_features[position] for position in self._positions], out=values.numpy())
        if dropout and row_count:
            self._drop_ids(values.numpy(), feature_sizes, dropout)
        return KeyedJaggedTensor(
            self._table_names,
            values,
            lengths=self._lengths(columns, row_count),
            stride=max(row_count, 1),
            length_per_key=table_sizes.tolist(),
        )

    def _lengths(self, columns: Encoded, row_count: int) -> Tensor:
        """Return how many ids each row has in each table: [T * B]."""
        size = len(self._table_names) * max(row_count, 1)
        if not (self._bags and row_count):
            # Batches share these, since nothing writes to them.
            if len(self._ones) < size:
                self._ones = host_tensor((size,), torch.int32, self._device).fill_(1)
            return self._ones[:size]
        lengths = host_tensor((size,), torch.int32, self._device)
        by_table = lengths.numpy().reshape(-1, row_count)
        by_table[:] = 1
        for index, name in self._bags.items():
            by_table[index] = columns[name]
        return lengths

    def _drop_ids(self, values: np.ndarray, feature_sizes: np.ndarray, dropout: IdDropout) -> None:
        """Drop an id from every table of its feature at once.

        If a feature has no nulls in training, half of its dropped ids become null, so that the null row is trained too.
        """
        generator = np.random.default_rng(dropout.seed)
        feature_ends = np.cumsum(feature_sizes)
        id_count = int(feature_ends[-1])
        # Drawing the few positions is much cheaper than a draw for every id.
        dropped = generator.choice(id_count, generator.binomial(id_count, dropout.share), replace=False, shuffle=False)
        features = np.searchsorted(feature_ends, dropped, "right")
        becomes_null = self._lacks_nulls[features] & (generator.random(len(dropped)) < 0.5)
        replacements = np.where(becomes_null, NULL_INDEX, UNKNOWN_INDEX)
        offsets = dropped - (feature_ends - feature_sizes)[features]
        table_sizes = feature_sizes[self._positions]
        table_starts = np.cumsum(table_sizes) - table_sizes
        # A feature has a table in each part of a network that reads it, such as the wide and the deep one.
        remaining = np.arange(len(self._positions))
        while len(remaining):
            positions, firsts = np.unique(self._positions[remaining], return_index=True)
            start_of_feature = np.full(len(feature_sizes), -1)
            start_of_feature[positions] = table_starts[remaining[firsts]]
            starts = start_of_feature[features]
            values[(starts + offsets)[starts >= 0]] = replacements[starts >= 0]
            remaining = np.delete(remaining, firsts)
        if dropout.item_table and dropout.item_share:
            index = self._table_names.index(dropout.item_table)
            items = values[table_starts[index] :][: table_sizes[index]]
            items[generator.random(len(items)) < dropout.item_share] = UNKNOWN_INDEX
