"""The Hierarchical Sequential Transduction Unit (Zhai and others, 2024)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import layer_norm, normalize, silu

from rec_spark.config.model import HstuOptions
from rec_spark.features.fitted import FittedFeatures
from rec_spark.models.layers import Dropout
from rec_spark.models.network import Embeddings
from rec_spark.models.sequential import SequenceRetriever

# Times between events fall into this many buckets, two for each doubling of the seconds.
_GAP_BUCKETS = 64


class _Unit(nn.Module):
    def __init__(self, options: HstuOptions, width: int, max_length: int, *, has_times: bool) -> None:
        super().__init__()
        self.heads = options.heads
        self.projections = nn.Linear(width, 4 * width, bias=False)
        self.distance_biases = nn.Parameter(torch.randn(max_length) * 0.02)
        self.gap_biases = nn.Parameter(torch.randn(_GAP_BUCKETS) * 0.02) if has_times else None
        self.output = nn.Linear(width, width)
        self.dropout = Dropout(options.dropout)

    def forward(self, states: Tensor, gaps: Tensor | None) -> Tensor:
        """[B, L, D], and the buckets of the times between events [B, L, L] -> [B, L, D]."""
        _, length, width = states.shape
        gates, *parts = silu(self.projections(layer_norm(states, [width]))).chunk(4, dim=2)
        queries, keys, values = (part.unflatten(2, (self.heads, width // self.heads)).transpose(1, 2) for part in parts)
        steps = torch.arange(length, device=states.device)
        distances = (steps[:, None] - steps).clamp(min=0).flatten()
        biases = self.distance_biases.index_select(0, distances).view(length, length)
        if self.gap_biases is not None and gaps is not None:
            biases = biases + self.gap_biases.index_select(0, gaps.flatten()).view(gaps.shape)[:, None]
        weights = silu(queries @ keys.mT + biases.to(queries.dtype)).tril()  # [B, H, L, L]
        attended = (weights @ values).transpose(1, 2).flatten(2) / len(self.distance_biases)
        return states + self.output(self.dropout(layer_norm(attended, [width], eps=1e-6) * gates))


class Hstu(SequenceRetriever):
    """Units of gated attention with no softmax. An item's logit is a cosine, divided by a temperature."""

    Options = HstuOptions
    options: HstuOptions

    def __init__(self, options: HstuOptions, features: FittedFeatures) -> None:
        super().__init__(options, features)
        self.times = self.add_times()
        units = [_Unit(options, self.width, self.max_length, has_times=bool(self.times)) for _ in range(options.blocks)]
        self.units = nn.ModuleList(units)

    def encode(self, inputs: Tensor, embeddings: Embeddings) -> Tensor:
        gaps = None
        if self.times:
            seconds = (embeddings[self.times][:, :, None] - embeddings[self.times][:, None]).abs().float()
            gaps = (2 * torch.log2(1 + seconds)).long().clamp(max=_GAP_BUCKETS - 1)
        for unit in self.units:
            inputs = unit(inputs, gaps)
        return normalize(inputs, dim=2) / self.options.temperature

    def candidate_vectors(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        return normalize(embeddings[self.item], dim=1)
