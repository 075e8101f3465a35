"""The Deep Interest Network (Zhou and others, 2018)."""

import torch
from torch import Tensor

from rec_spark.config.model import DinOptions
from rec_spark.features.fitted import FittedFeatures
from rec_spark.models.layers import ConcatenatedFeatures, mlp, set_last_bias
from rec_spark.models.network import Embeddings, Network


class Din(Network):
    """An MLP over the features, and over the history's items summed with weights that depend on the row's own item."""

    Options = DinOptions

    def __init__(self, options: DinOptions, features: FittedFeatures) -> None:
        super().__init__(options, features)
        histories = [feature for feature in features.ids if feature.shares]
        # Attention compares embeddings, which it cannot learn to do while they are all nearly zero.
        self.item = [self.add_table(str(feature.shares), init_std=0.3) for feature in histories]
        self.history = [self.add_sequence(feature.name)[0] for feature in histories]
        others = set(self.id_features + self.numeric_features) - set(features.history_columns)
        self.inputs = ConcatenatedFeatures(self, others)
        width = sum(self.tables[table].width for table in self.item)
        self.attention = mlp(4 * width, [*options.attention_layers, 1])
        self.top = mlp(self.inputs.width + 2 * width, [*options.layers, self.label_count], dropout=options.dropout)

    def initialize_output_bias(self, logit: float | list[float]) -> None:
        set_last_bias(self.top, logit)

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """[B, L, D] for the history, [B, D] for each other table, and [B, N] -> logits [B], or [B, T]."""
        # An item is its id and its attributes, side by side.
        history = torch.cat([embeddings[table] for table in self.history], dim=2)
        item = torch.cat([embeddings[table] for table in self.item], dim=1)
        query = item[:, None].expand_as(history)
        # As in the paper there is no softmax, so the sum shows how strong the interest is. Padding is zero.
        weights = self.attention(torch.cat([history, query, history - query, history * query], dim=2))  # [B, L, 1]
        interest = (weights * history).sum(dim=1)
        return self.top(torch.cat([self.inputs(embeddings, numeric), interest, interest * item], dim=1)).squeeze(1)
