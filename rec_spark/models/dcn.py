"""DCN-v2 (Wang and others, 2021), stacked, as MLPerf trains it."""

import torch
from torch import Tensor, nn

from rec_spark.config.model import DcnOptions
from rec_spark.features.fitted import FittedFeatures
from rec_spark.models.layers import Biases, Bottom, mlp, set_last_bias
from rec_spark.models.network import Embeddings, Network


class Dcn(Network):
    """Cross layers, each of which multiplies the inputs by a low-rank map of the last, then an MLP."""

    Options = DcnOptions
    FREQUENT_IDS_INIT_STD = 0.2

    def __init__(self, options: DcnOptions, features: FittedFeatures) -> None:
        super().__init__(options, features)
        self.bottom = Bottom(self, options.bottom_layers)
        width, rank = sum(self.bottom.widths), options.cross_rank
        self.crosses = nn.ModuleList(
            nn.Sequential(nn.Linear(width, rank, bias=False), nn.Linear(rank, width))
            for _ in range(options.cross_layers)
        )
        self.top = mlp(width, [*options.layers, self.label_count], dropout=options.dropout)
        self.biases = Biases(self, self.id_features if options.biases else ())

    def initialize_output_bias(self, logit: float | list[float]) -> None:
        set_last_bias(self.top, logit)

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """[B, D] for each table, and [B, N] -> logits [B], or [B, T]."""
        crossed = inputs = torch.cat(self.bottom(embeddings, numeric), dim=1)  # [B, F * D]
        for layer in self.crosses:
            crossed = inputs * layer(crossed) + crossed
        return self.top(crossed).squeeze(1) + self.biases(embeddings)
