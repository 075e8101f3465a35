"""A network over plain, unsharded PyTorch tables. The trained and the served model must both equal it."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from rec_spark.features import layout
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.layout import Encoded
from rec_spark.models.network import Embeddings, build_network, tables_with_weights
from rec_spark.models.unpooled import arrange, assemble
from rec_spark.tasks.task import LABEL


class PlainModel(nn.Module):
    def __init__(
        self, model: Mapping[str, Any], features: FittedFeatures, weights: Mapping[str, Tensor] | None = None
    ) -> None:
        super().__init__()
        self.network = build_network(model, features)
        tables = tables_with_weights(self.network.tables)
        self.bags = nn.ModuleDict(
            {name: nn.EmbeddingBag(table.rows, table.width, mode="mean") for name, table in tables.items()}
        )
        if weights is not None:
            self.network.load_state_dict({name: value for name, value in weights.items() if name not in self.bags})
            self.bags.load_state_dict({f"{name}.weight": weights[name] for name in self.bags})

    def forward(self, encoded: Encoded) -> Tensor:
        return self.network(*self.inputs(encoded))

    def inputs(self, encoded: Encoded) -> tuple[Embeddings, Tensor]:
        row_count = len(encoded[LABEL])
        embeddings: dict[str, Tensor] = {}
        for name, table in self.network.tables.items():
            if table.lookup != "pooled":
                distinct_ids, arrays = arrange(table, encoded)
                weights = self.bags[table.shares or name].get_parameter("weight") if table.has_rows else None
                rows = None if weights is None else weights[torch.tensor(distinct_ids).long()]
                tensors = {key: torch.tensor(array) for key, array in arrays.items()}
                embeddings |= assemble(self.network, table, rows, tensors, row_count)
                continue
            lengths = encoded.get(layout.lengths_column(table.position), np.ones(row_count, int))
            ids = torch.tensor(encoded[layout.ids_column(table.position)]).long()
            offsets = torch.tensor(np.cumsum(lengths) - lengths).long()
            embeddings[name] = self.bags[table.shares or name](ids, offsets)
        return embeddings, torch.tensor(layout.numeric_matrix(encoded, self.network.features, row_count))

    def weights(self) -> dict[str, Tensor]:
        tables = {name: bag.get_parameter("weight").detach() for name, bag in self.bags.items()}
        return self.network.state_dict() | tables
