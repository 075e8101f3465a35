"""Layers that several networks share."""

from collections.abc import Collection, Sequence
from itertools import pairwise

import torch
from torch import Tensor, nn

from rec_spark.features.fitted import NumericFeature
from rec_spark.models.network import Embeddings, Network

# The outer knots lie this many standard deviations from the mean.
_KNOT_RANGE = 2.5


class Dropout(nn.Dropout):
    """On a CPU, PyTorch draws a double for each activation, which costs as much as a layer. Here four share a draw."""

    def forward(self, values: Tensor) -> Tensor:
        if not self.training or not self.p or values.device.type != "cpu":
            return super().forward(values)
        draws = torch.empty(-(-values.numel() // 4), dtype=torch.int64).random_(-(2**63), None).view(torch.int16)
        kept = draws[: values.numel()].view(values.shape) >= int(self.p * 2**16) - 2**15
        return values * kept.to(values.dtype).mul_(1 / (1 - self.p))


def mlp(inputs: int, widths: Sequence[int], *, dropout: float = 0.0) -> nn.Sequential:
    """Build linear layers with a ReLU between them. The last stays linear, so that its output can be negative."""
    layers: list[nn.Module] = []
    for width in widths[:-1]:
        layers += [nn.Linear(inputs, width), nn.ReLU(inplace=True), Dropout(dropout)]
        inputs = width
    return nn.Sequential(*layers, nn.Linear(inputs, widths[-1]))


class PiecewiseLinear(nn.Module):
    """Gives the numbers, and how far each has passed through each of its quantile bins (Gorishniy and others, 2022).

    A layer on top can then learn any curve of a number, as a tree can. Without quantiles this changes nothing.
    """

    sources: Tensor
    starts: Tensor
    lengths: Tensor

    def __init__(self, features: Sequence[NumericFeature]) -> None:
        super().__init__()
        bins = [(index, *edges) for index, feature in enumerate(features) for edges in pairwise(feature.quantiles)]
        sources, starts, ends = torch.tensor(bins, dtype=torch.float32).view(-1, 3).T
        self.register_buffer("sources", sources.long(), persistent=False)
        self.register_buffer("starts", starts.contiguous(), persistent=False)
        self.register_buffer("lengths", ends - starts, persistent=False)
        self.width = len(features) + len(bins)

    def forward(self, numbers: Tensor) -> Tensor:
        """[B, N] -> [B, width]."""
        if not len(self.sources):
            return numbers
        shares = numbers.index_select(1, self.sources).sub_(self.starts).div_(self.lengths).clamp_(0, 1)
        return torch.cat([numbers, shares.sub_(0.5)], dim=1)


class ConcatenatedFeatures(nn.Module):
    """Concatenates the embeddings and the numbers of some features."""

    numeric: Tensor

    def __init__(self, network: Network, features: Collection[str], *, knots: int = 0) -> None:
        super().__init__()
        self.knots = knots
        self.tables = [network.add_table(name) for name in network.id_features if name in features]
        positions = [position for position, name in enumerate(network.numeric_features) if name in features]
        self.register_buffer("numeric", torch.tensor(positions, dtype=torch.long), persistent=False)
        self.binned = PiecewiseLinear([network.features.numeric[position] for position in positions])
        self.numeric_width = len(positions) * knots or self.binned.width
        self.width = sum(network.tables[table].width for table in self.tables) + self.numeric_width

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """[B, D] for each table, and [B, N] -> [B, width]."""
        numbers = numeric.index_select(1, self.numeric)
        numbers = knot_weights(numbers, self.knots) if self.knots else self.binned(numbers)
        return torch.cat([*(embeddings[table] for table in self.tables), numbers], dim=1)


class Biases(nn.Module):
    """The sum of one learned number for each id of some features: a linear model over their one-hot encoding."""

    def __init__(self, network: Network, features: Collection[str]) -> None:
        super().__init__()
        # FBGEMM has no table narrower than 4, so a row's number is the sum of four.
        self.label_count = network.label_count
        names = [name for name in network.id_features if name in features]
        self.tables = [network.add_table(name, width=4 * self.label_count, init_std=0) for name in names]

    def forward(self, embeddings: Embeddings) -> Tensor | float:
        """[B, 4 * T] for each table -> [B], or [B, T] for several labels."""
        if not self.tables:
            return 0.0
        rows = torch.cat([embeddings[table] for table in self.tables], dim=1)
        return rows.sum(dim=1) if self.label_count == 1 else rows.unflatten(1, (-1, self.label_count)).sum(dim=1)


class Bottom(nn.Module):
    """DLRM's first step: an MLP's vector for the numeric features, followed by every other feature's embedding."""

    def __init__(self, network: Network, hidden: Sequence[int]) -> None:
        super().__init__()
        self.tables = [network.add_table(name) for name in network.id_features]
        self.widths = [network.tables[table].width for table in self.tables]
        self.dense = None
        self.binned = PiecewiseLinear(network.features.numeric)
        if network.numeric_features:
            self.dense = mlp(self.binned.width, [*hidden, network.options.dim]).append(nn.ReLU())
            self.widths.insert(0, network.options.dim)

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> list[Tensor]:
        """Return one vector [B, D] for each of `widths`."""
        # The MLP comes first, so that it runs while the embeddings are on their way.
        vectors = [] if self.dense is None else [self.dense(self.binned(numeric))]
        return vectors + [embeddings[table] for table in self.tables]


def knot_weights(numbers: Tensor, knots: int) -> Tensor:
    """Interpolate standardized numbers linearly between evenly spaced knots: [B, N] -> [B, N * knots].

    A value beyond the outer knots counts as the nearer one, so no extreme value stands out.
    """
    position = (numbers.clamp(-_KNOT_RANGE, _KNOT_RANGE) + _KNOT_RANGE) * ((knots - 1) / (2 * _KNOT_RANGE))
    distances = (position[:, :, None] - torch.arange(knots, device=numbers.device)).abs()
    return (1 - distances).clamp(min=0).flatten(1)


@torch.no_grad()
def set_last_bias(layers: nn.Sequential, value: float | list[float]) -> None:
    """Set the bias of the last layer of an `mlp`."""
    layers.get_parameter(f"{len(layers) - 1}.bias").copy_(torch.tensor(value))
