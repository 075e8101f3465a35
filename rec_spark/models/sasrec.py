"""Self-attentive sequential recommendation (Kang and McAuley, 2018)."""

import torch
from torch import Tensor, nn
from torch.nn.functional import scaled_dot_product_attention

from rec_spark.config.model import SequenceOptions
from rec_spark.features.fitted import FittedFeatures
from rec_spark.models.layers import Dropout, mlp
from rec_spark.models.network import Embeddings
from rec_spark.models.sequential import SequenceRetriever


class _Block(nn.Module):
    def __init__(self, options: SequenceOptions, width: int) -> None:
        super().__init__()
        self.heads = options.heads
        self.attention_norm, self.feed_forward_norm = nn.LayerNorm(width), nn.LayerNorm(width)
        self.projections = nn.Linear(width, 3 * width)
        self.feed_forward = mlp(width, [*options.layers, width])
        self.dropout = Dropout(options.dropout)

    def forward(self, states: Tensor) -> Tensor:
        """[B, L, D] -> [B, L, D]."""
        projected = self.projections(self.attention_norm(states))
        queries, keys, values = projected.unflatten(2, (3, self.heads, states.shape[2] // self.heads)).permute(
            2, 0, 3, 1, 4
        )  # [B, H, L, D / H]
        # On a CPU, attention's backward pass is slower in bfloat16 than in float32.
        with torch.autocast("cpu", enabled=False):
            dtype = torch.float32 if states.device.type == "cpu" else queries.dtype
            attended = scaled_dot_product_attention(queries.to(dtype), keys.to(dtype), values.to(dtype), is_causal=True)
        states = states + self.dropout(attended.transpose(1, 2).flatten(2))
        return states + self.dropout(self.feed_forward(self.feed_forward_norm(states)))


class SasRec(SequenceRetriever):
    """Blocks of causal self-attention and an MLP. Items are scored with the embeddings that they are read with."""

    def __init__(self, options: SequenceOptions, features: FittedFeatures) -> None:
        super().__init__(options, features)
        blocks = [_Block(options, self.width) for _ in range(options.blocks)]
        self.blocks = nn.Sequential(*blocks, nn.LayerNorm(self.width))

    def encode(self, inputs: Tensor, embeddings: Embeddings) -> Tensor:
        return self.blocks(inputs)
