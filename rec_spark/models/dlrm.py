"""DLRM (Naumov and others, 2019)."""

import torch
from torch import Tensor

from rec_spark.config.model import DlrmOptions
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import FittedFeatures
from rec_spark.models.layers import Biases, Bottom, mlp, set_last_bias
from rec_spark.models.network import Embeddings, Network


class Dlrm(Network):
    """An MLP over the numeric features' vector and the dot product of every pair of vectors."""

    Options = DlrmOptions
    pairs: Tensor

    def __init__(self, options: DlrmOptions, features: FittedFeatures) -> None:
        super().__init__(options, features)
        self.bottom = Bottom(self, options.bottom_layers)
        if len(set(self.bottom.widths)) > 1:
            raise RecSparkError("dlrm multiplies embeddings, so all need one width. Remove the features' own `dim`.")
        count = len(self.bottom.widths)
        first, second = torch.triu_indices(count, count, offset=1)
        self.register_buffer("pairs", first * count + second, persistent=False)
        self.top = mlp(self.bottom.widths[0] + len(first), [*options.layers, self.label_count], dropout=options.dropout)
        self.biases = Biases(self, self.id_features if options.biases else ())

    def initialize_output_bias(self, logit: float | list[float]) -> None:
        set_last_bias(self.top, logit)

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """[B, D] for each table, and [B, N] -> logits [B], or [B, T]."""
        vectors = torch.stack(self.bottom(embeddings, numeric), dim=1)  # [B, F, D]
        products = torch.bmm(vectors, vectors.transpose(1, 2)).flatten(1).index_select(1, self.pairs)
        # With no numeric features, the first table's embedding takes their vector's place.
        return self.top(torch.cat([vectors[:, 0], products], dim=1)).squeeze(1) + self.biases(embeddings)
