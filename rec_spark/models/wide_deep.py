"""Wide & Deep (Cheng and others, 2016)."""

import torch
from torch import Tensor, nn

from rec_spark.config.model import WideDeepOptions
from rec_spark.features.fitted import FittedFeatures
from rec_spark.models.layers import Biases, ConcatenatedFeatures, mlp, set_last_bias
from rec_spark.models.network import Embeddings, Network


class WideDeep(Network):
    """A linear model over some features, plus an MLP over the embeddings and numbers of others."""

    Options = WideDeepOptions
    FREQUENT_IDS_INIT_STD = 0.2
    is_wide: Tensor

    def __init__(self, options: WideDeepOptions, features: FittedFeatures) -> None:
        super().__init__(options, features)
        everything = self.id_features + self.numeric_features
        wide = everything if options.wide is None else options.wide
        wide_crosses = {feature.name for feature in features.ids if feature.kind == "cross" and feature.name in wide}
        deep = options.deep or [name for name in everything if name not in wide_crosses] or everything

        self.inputs = ConcatenatedFeatures(self, deep)
        self.deep = mlp(self.inputs.width, [*options.layers, self.label_count], dropout=options.dropout)
        self.biases = Biases(self, wide)
        self.slopes = nn.Parameter(torch.zeros(self.label_count, len(features.numeric)).squeeze(0))
        is_wide = torch.tensor([float(name in wide) for name in self.numeric_features])
        self.register_buffer("is_wide", is_wide, persistent=False)

    def initialize_output_bias(self, logit: float | list[float]) -> None:
        set_last_bias(self.deep, logit)

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """[B, D] for each table, and [B, N] -> logits [B], or [B, T]."""
        slopes = torch.atleast_2d(self.slopes * self.is_wide)  # [T, N]
        wide = self.biases(embeddings) + (numeric[:, None] * slopes).sum(dim=2).squeeze(1)
        return wide + self.deep(self.inputs(embeddings, numeric)).squeeze(1)
