"""The two-tower model."""

import torch
from torch import Tensor, nn

from rec_spark.config.model import TwoTowerOptions
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import FittedFeatures
from rec_spark.models.layers import Biases, ConcatenatedFeatures, mlp
from rec_spark.models.network import Embeddings, Network


class Summed(nn.Module):
    """A tower with no layers: the sum of its embeddings, and of a linear map of its numbers."""

    def __init__(self, tables: int, numbers: int, width: int) -> None:
        super().__init__()
        self.shape = (tables, width)
        self.numbers = nn.Linear(numbers, width, bias=False) if numbers else None

    def forward(self, joined: Tensor) -> Tensor:
        """[B, F * D + N] -> [B, D]."""
        cut = self.shape[0] * self.shape[1]
        total = joined[:, :cut].unflatten(1, self.shape).sum(dim=1)
        return total if self.numbers is None else total + self.numbers(joined[:, cut:])


class Tower(nn.Module):
    def __init__(self, network: Network, features: tuple[str, ...], *, biased: bool) -> None:
        super().__init__()
        options, self.inputs = network.options, ConcatenatedFeatures(network, features)
        if options.layers:
            self.layers: nn.Module = mlp(self.inputs.width, options.layers, dropout=options.dropout)
        elif any(network.tables[table].width != options.dim for table in self.inputs.tables):
            raise RecSparkError(
                "A tower with no layers adds its embeddings. Set model.layers, or remove each own `dim`."
            )
        else:
            summed = Summed(len(self.inputs.tables), len(self.inputs.numeric), options.dim)
            self.layers = nn.Sequential(summed, nn.Dropout(options.dropout))
        self.biases = Biases(network, features if biased else ())

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> tuple[Tensor, Tensor]:
        """-> this side's vector [B, D], and its share of the logit whatever the other side is, [B]."""
        vector = self.layers(self.inputs(embeddings, numeric)).float()
        return vector, vector.new_zeros(len(vector)) + self.biases(embeddings)


class TwoTower(Network):
    """The dot product of the query's vector and the candidate's, plus a bias for each id."""

    Options = TwoTowerOptions
    options: TwoTowerOptions

    def __init__(self, options: TwoTowerOptions, features: FittedFeatures) -> None:
        super().__init__(options, features)
        # What is the same for all of a query's candidates cancels in a softmax.
        self.query = Tower(self, options.query, biased=options.loss != "softmax")
        self.candidate = Tower(self, options.candidate, biased=True)
        self.bias = nn.Parameter(torch.zeros(1))

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """[B, D] for each table, and [B, N] -> logits [B]."""
        query, query_bias = self.query(embeddings, numeric)
        candidate, candidate_bias = self.candidate(embeddings, numeric)
        return (query * candidate).sum(dim=1) / self.options.temperature + query_bias + candidate_bias + self.bias

    def query_vectors(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """-> [B, D + 2], whose dot product with a candidate's vector is the logit, biases included."""
        vector, bias = self.query(embeddings, numeric)
        return torch.column_stack([vector / self.options.temperature, torch.ones_like(bias), bias + self.bias])

    def candidate_vectors(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """-> [B, D + 2]."""
        vector, bias = self.candidate(embeddings, numeric)
        return torch.column_stack([vector, bias, torch.ones_like(bias)])
