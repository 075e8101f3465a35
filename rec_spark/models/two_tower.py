"""The two-tower model."""

import torch
from torch import Tensor, nn

from rec_spark.config.model import TwoTowerOptions
from rec_spark.features.fitted import FittedFeatures
from rec_spark.models.layers import Biases, Joined, mlp
from rec_spark.models.network import Embeddings, Network


class Tower(nn.Module):
    def __init__(self, network: Network, features: tuple[str, ...]) -> None:
        super().__init__()
        self.inputs = Joined(network, features)
        self.layers = mlp(self.inputs.width, network.options.layers, dropout=network.options.dropout)
        self.biases = Biases(network, features)

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> tuple[Tensor, Tensor | float]:
        """-> this side's vector [B, D], and its share of the logit whatever the other side is, [B]."""
        return self.layers(self.inputs(embeddings, numeric)).float(), self.biases(embeddings)


class TwoTower(Network):
    """The dot product of the query's vector and the candidate's, plus a bias for each id."""

    Options = TwoTowerOptions

    def __init__(self, options: TwoTowerOptions, features: FittedFeatures) -> None:
        super().__init__(options, features)
        self.query = Tower(self, options.query)
        self.candidate = Tower(self, options.candidate)
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """[B, D] for each table, and [B, N] -> logits [B]."""
        query, query_bias = self.query(embeddings, numeric)
        candidate, candidate_bias = self.candidate(embeddings, numeric)
        return (query * candidate).sum(dim=1) + query_bias + candidate_bias + self.bias
