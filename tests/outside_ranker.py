"""A model as a user would write it, outside the package."""

import torch

from rec_spark.models import ModelOptions, Network, mlp


class FactorizationOptions(ModelOptions):
    scale: float = 1.0


class Factorization(Network):
    """A factorization machine's pairwise term, plus an MLP."""

    Options = FactorizationOptions

    def __init__(self, options, features):
        super().__init__(options, features)
        self.names = [self.add_table(feature, width=options.dim) for feature in self.id_features]
        self.top = mlp(len(self.names) * options.dim + len(self.numeric_features), [*options.layers, 1])

    def forward(self, embeddings, numeric):
        vectors = [embeddings[name] for name in self.names]
        pairs = sum((first * second).sum(1) for i, first in enumerate(vectors) for second in vectors[:i])
        return self.options.scale * pairs + self.top(torch.cat([*vectors, numeric], dim=1))[:, 0]
