"""The base class of every recommender. A network knows nothing of ranks, devices or storage.

Shapes use B for the rows of a batch, N for the numeric features, F for the features with a table, and D for a width.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from rec_spark.config.model import ModelOptions, network_class
from rec_spark.features.fitted import FittedFeatures

# [B, D] for each table, by the name that `Network.add_table` gave it.
Embeddings = Mapping[str, Tensor]


@dataclass(frozen=True)
class Table:
    """An embedding table that a network asks for. Training shards it, and serving maps it from disk."""

    name: str
    feature: str
    position: int
    """The index of the feature in `FittedFeatures.ids`."""
    rows: int
    width: int
    init_std: float
    """The standard deviation of its first weights."""
    shares: str | None = None
    """The name of the table whose weights this one reads, if it has none of its own."""


def tables_with_weights(tables: Mapping[str, Table]) -> dict[str, Table]:
    """Return the tables that do not share another's weights."""
    return {name: table for name, table in tables.items() if not table.shares}


class Network(nn.Module):
    """The dense part of a model. A subclass asks for tables in its constructor, and gets their rows in `forward`."""

    Options: ClassVar[type[ModelOptions]] = ModelOptions

    def __init__(self, options: ModelOptions, features: FittedFeatures) -> None:
        super().__init__()
        self.options = options
        self.features = features
        self.tables: dict[str, Table] = {}
        self._main_tables: dict[str, str] = {}

    @property
    def id_features(self) -> list[str]:
        """The features that can have a table: categorical, crossed, multi-hot and bucketed."""
        return [feature.name for feature in self.features.ids]

    @property
    def numeric_features(self) -> list[str]:
        """The columns of `numeric`, in order."""
        return [feature.name for feature in self.features.numeric]

    def add_table(
        self, feature: str, *, width: int | None = None, init_std: float = 0.02, spread: float | None = None
    ) -> str:
        """Ask for an embedding table over a feature, and return the name under which `forward` gets its rows.

        With no `width`, this is the feature's main table, of width `dim`, which a history shares with its items.
        `init_std` is the standard deviation of the first weights, and `spread` is another name for it.
        """
        if spread is not None:
            init_std = spread
        position = self.id_features.index(feature)
        fitted = self.features.ids[position]
        shared = None
        if width is None:
            if feature in self._main_tables:
                return self._main_tables[feature]
            if fitted.shares:
                shared = self.tables[self.add_table(fitted.shares, init_std=init_std)]
        # Stored weights are found by this name, so a released network may only add tables after its existing ones.
        name = f"table{len(self.tables)}"
        if width is None:
            width = shared.width if shared else fitted.dim or self.options.dim
            self._main_tables[feature] = name
        if width % 4:
            raise ValueError(f"FBGEMM needs a width that is a multiple of 4, but the table of {feature} has {width}")
        self.tables[name] = Table(
            name, feature, position, fitted.rows, width, init_std, shared.name if shared else None
        )
        return name

    def initialize_output_bias(self, logit: float) -> None:
        """Make the untrained network predict about this logit, which is the prior's. By default this does nothing."""

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """Score each row: [B, D] for each table, and [B, N] -> logits [B]."""
        raise NotImplementedError


def build_network(
    options: Mapping[str, Any], features: FittedFeatures, *, network_type: type[Network] | None = None
) -> Network:
    """Build the network that a `model` section describes, with fresh weights."""
    network_type = network_type or network_class(options["type"])
    return network_type(network_type.Options.model_validate(dict(options)), features)
