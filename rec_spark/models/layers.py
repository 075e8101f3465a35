"""Layers that several networks share."""

from collections.abc import Collection, Sequence

import torch
from torch import Tensor, nn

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


class ConcatenatedFeatures(nn.Module):
    """Concatenates the embeddings and the numbers of some features."""

    numeric: Tensor

    def __init__(self, network: Network, features: Collection[str], *, knots: int = 0) -> None:
        super().__init__()
        self.knots = knots
        self.tables = [network.add_table(name) for name in network.id_features if name in features]
        positions = [position for position, name in enumerate(network.numeric_features) if name in features]
        self.register_buffer("numeric", torch.tensor(positions, dtype=torch.long), persistent=False)
        self.numeric_width = len(positions) * (knots or 1)
        self.width = sum(network.tables[table].width for table in self.tables) + self.numeric_width

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """[B, D] for each table, and [B, N] -> [B, width]."""
        numbers = numeric.index_select(1, self.numeric)
        if self.knots:
            numbers = knot_weights(numbers, self.knots)
        return torch.cat([*(embeddings[table] for table in self.tables), numbers], dim=1)


class Biases(nn.Module):
    """The sum of one learned number for each id of some features: a linear model over their one-hot encoding."""

    def __init__(self, network: Network, features: Collection[str]) -> None:
        super().__init__()
        # FBGEMM has no table narrower than 4, so a row's number is the sum of four.
        self.tables = [network.add_table(name, width=4, init_std=0) for name in network.id_features if name in features]

    def forward(self, embeddings: Embeddings) -> Tensor | float:
        """[B, 4] for each table -> [B]."""
        return torch.cat([embeddings[table] for table in self.tables], dim=1).sum(dim=1) if self.tables else 0.0


class Bottom(nn.Module):
    """DLRM's first step: an MLP's vector for the numeric features, followed by every other feature's embedding."""

    def __init__(self, network: Network, hidden: Sequence[int]) -> None:
        super().__init__()
        self.tables = [network.add_table(name) for name in network.id_features]
        self.widths = [network.tables[table].width for table in self.tables]
        self.dense = None
        if network.numeric_features:
            self.dense = mlp(len(network.numeric_features), [*hidden, network.options.dim]).append(nn.ReLU())
            self.widths.insert(0, network.options.dim)

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> list[Tensor]:
        """Return one vector [B, D] for each of `widths`."""
        vectors = [embeddings[table] for table in self.tables]
        return vectors if self.dense is None else [self.dense(numeric), *vectors]


def knot_weights(numbers: Tensor, knots: int) -> Tensor:
    """Interpolate standardized numbers linearly between evenly spaced knots: [B, N] -> [B, N * knots].

    A value beyond the outer knots counts as the nearer one, so no extreme value stands out.
    """
    position = (numbers.clamp(-_KNOT_RANGE, _KNOT_RANGE) + _KNOT_RANGE) * ((knots - 1) / (2 * _KNOT_RANGE))
    distances = (position[:, :, None] - torch.arange(knots, device=numbers.device)).abs()
    return (1 - distances).clamp(min=0).flatten(1)


@torch.no_grad()
def set_last_bias(layers: nn.Sequential, value: float) -> None:
    """Set the bias of the last layer of an `mlp`."""
    layers.get_parameter(f"{len(layers) - 1}.bias").fill_(value)
