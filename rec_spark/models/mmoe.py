"""The multi-gate mixture of experts (Ma and others, 2018), with PLE's private experts (Tang and others, 2020)."""

import torch
from torch import Tensor, nn

from rec_spark.config.model import MmoeOptions
from rec_spark.features.fitted import FittedFeatures
from rec_spark.models.layers import Biases, ConcatenatedFeatures, Dropout, mlp, set_last_bias
from rec_spark.models.network import Embeddings, Network


class Mmoe(Network):
    """Each label's gate mixes the shared experts and that label's own, and its tower reads the mixture."""

    Options = MmoeOptions

    def __init__(self, options: MmoeOptions, features: FittedFeatures) -> None:
        super().__init__(options, features)
        self.inputs = ConcatenatedFeatures(self, self.id_features + self.numeric_features)
        width, labels = self.inputs.width, range(self.label_count)

        def experts(count: int) -> nn.ModuleList:
            networks = (mlp(width, options.layers, dropout=options.dropout) for _ in range(count))
            return nn.ModuleList(network.extend([nn.ReLU(), Dropout(options.dropout)]) for network in networks)

        self.shared = experts(options.experts)
        self.private = experts(options.private_experts * self.label_count)
        self.gates = nn.Linear(width, self.label_count * (options.experts + options.private_experts))
        self._towers = [mlp(options.layers[-1], [*options.tower_layers, 1]) for _ in labels]
        self.towers = nn.ModuleList(self._towers)
        self.biases = Biases(self, self.id_features)

    def initialize_output_bias(self, logit: float | list[float]) -> None:
        for tower, value in zip(self._towers, logit if isinstance(logit, list) else [logit], strict=True):
            set_last_bias(tower, value)

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """[B, D] for each table, and [B, N] -> logits [B], or [B, T] for T labels."""
        inputs = self.inputs(embeddings, numeric)
        shared = [expert(inputs) for expert in self.shared]
        private = [expert(inputs) for expert in self.private]
        gates = self.gates(inputs).unflatten(1, (self.label_count, -1)).softmax(dim=2)  # [B, T, E]
        outputs = []
        for label, tower in enumerate(self.towers):
            experts = torch.stack([*shared, *private[label :: self.label_count]], dim=1)  # [B, E, H]
            outputs.append(tower((gates[:, label, :, None] * experts).sum(dim=1)))
        return torch.cat(outputs, dim=1).squeeze(1) + self.biases(embeddings)
