"""The two-tower model."""

import torch
from torch import Tensor, nn

from rec_spark.config.model import TwoTowerOptions
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import FittedFeatures
from rec_spark.models.layers import Biases, ConcatenatedFeatures, mlp
from rec_spark.models.network import Embeddings
from rec_spark.models.retriever import Retriever
from rec_spark.tasks import task_for


class SummedFeatures(nn.Module):
    """A tower with no layers: the sum of its embeddings, and of a linear map of its numbers."""

    def __init__(self, tables: int, numbers: int, width: int) -> None:
        super().__init__()
        self.shape = (tables, width)
        self.numbers = nn.Linear(numbers, width, bias=False) if numbers else None

    def forward(self, concatenated: Tensor) -> Tensor:
        """[B, F * D + N] -> [B, D]."""
        embedding_width = self.shape[0] * self.shape[1]
        total = concatenated[:, :embedding_width].unflatten(1, self.shape).sum(dim=1)
        return total if self.numbers is None else total + self.numbers(concatenated[:, embedding_width:])


class Tower(nn.Module):
    def __init__(self, network: "TwoTower", features: tuple[str, ...], *, biased: bool) -> None:
        super().__init__()
        options = network.options
        self.inputs = ConcatenatedFeatures(network, features, knots=options.numeric_knots)
        if options.layers:
            self.layers: nn.Module = mlp(self.inputs.width, options.layers, dropout=options.dropout)
        elif any(network.tables[table].width != options.dim for table in self.inputs.tables):
            raise RecSparkError(
                "A tower with no layers adds its embeddings. Set model.layers, or remove each feature's own `dim`."
            )
        else:
            summed = SummedFeatures(len(self.inputs.tables), self.inputs.numeric_width, options.dim)
            self.layers = nn.Sequential(summed, nn.Dropout(options.dropout))
        self.biases = Biases(network, features if biased else ())

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> tuple[Tensor, Tensor]:
        """Return this side's vector [B, D], and its bias [B], which is added to the logit whatever the other side."""
        vector = self.layers(self.inputs(embeddings, numeric)).float()
        return vector, vector.new_zeros(len(vector)) + self.biases(embeddings)


class TwoTower(Retriever):
    """The dot product of the query's vector and the candidate's, plus a bias for each id."""

    Options = TwoTowerOptions
    options: TwoTowerOptions
    BIAS_COLUMNS = 2

    def __init__(self, options: TwoTowerOptions, features: FittedFeatures) -> None:
        super().__init__(options, features)
        # A bias that is the same for all of a query's candidates would cancel in a softmax.
        self.query = Tower(self, options.query, biased=not task_for(options.loss).logits_are_log_probabilities)
        self.candidate = Tower(self, options.candidate, biased=True)
        self.bias = nn.Parameter(torch.zeros(1))

    def initialize_output_bias(self, logit: float) -> None:
        nn.init.constant_(self.bias, logit)

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """[B, D] for each table, and [B, N] -> logits [B]."""
        query, query_bias = self.query(embeddings, numeric)
        candidate, candidate_bias = self.candidate(embeddings, numeric)
        return (query * candidate).sum(dim=1) / self.options.temperature + query_bias + candidate_bias + self.bias

    def query_vectors(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """Return vectors [B, D + 2] whose last two columns bring the biases into the dot product."""
        vector, bias = self.query(embeddings, numeric)
        return torch.column_stack([vector / self.options.temperature, torch.ones_like(bias), bias + self.bias])

    def candidate_vectors(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """Return vectors [B, D + 2] that match those of `query_vectors`."""
        vector, bias = self.candidate(embeddings, numeric)
        return torch.column_stack([vector, bias, torch.ones_like(bias)])

    def penalty(self, queries: Tensor, candidates: Tensor, item_rarity: Tensor) -> Tensor:
        """Return the L2 penalty [B] of the towers' outputs, which leaves out the biases and the temperature."""
        query_norms = queries[:, :-2].square().sum(dim=1) * self.options.temperature**2
        # A popular item is in many rows, and at full weight in each it would be shrunk too much.
        candidate_norms = candidates[:, :-2].square().sum(dim=1) * item_rarity
        return self.options.l2 * (query_norms + candidate_norms)
