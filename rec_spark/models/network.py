"""The base class of every recommender. A network knows nothing of ranks, devices or storage.

Shapes use B for the rows of a batch, N for the numeric features, F for the features with a table, and D for a width.
"""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor, nn

from rec_spark.config.model import ModelOptions, network_class
from rec_spark.features.fitted import FittedFeatures

# [B, D] for each table, by the name that `Network.add_table` gave it, and what `Network.add_sequence` describes.
# In training the first read waits for them all, so layers that need none should come before it.
Embeddings = Mapping[str, Tensor]
# The places' effects are few and large. They must be learned before the ids' own weights take them on.
_POSITION_SCALE = 30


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
    lookup: Literal["pooled", "sequence", "words", "vector", "times"] = "pooled"
    """What the network gets: the mean of a row's ids' rows, each of those rows, or their sum weighted by the words'
    rarity. A frozen vector's projection and a history's times are inputs too, but have no rows."""

    @property
    def has_rows(self) -> bool:
        return self.lookup not in ("vector", "times")

    @property
    def mask_name(self) -> str:
        return f"{self.name}_mask"


def tables_with_weights(tables: Mapping[str, Table]) -> dict[str, Table]:
    """Return the tables that do not share another's weights."""
    return {name: table for name, table in tables.items() if table.has_rows and not table.shares}


class Network(nn.Module):
    """The dense part of a model. A subclass asks for tables in its constructor, and gets their rows in `forward`."""

    Options: ClassVar[type[ModelOptions]] = ModelOptions
    FREQUENT_IDS_INIT_STD: ClassVar[float | None] = None
    """The scale at which a main table starts if its ids are frequent, and so can soon unlearn that noise.

    The gradient of a product of two embeddings is as small as they are. A network that must find such products in its
    layers would otherwise learn the single ids' effects, and stop before it has found any.
    """

    def __init__(self, options: ModelOptions, features: FittedFeatures) -> None:
        super().__init__()
        self.options = options
        self.features = features
        self.tables: dict[str, Table] = {}
        self._main_tables: dict[str, str] = {}
        self.projections = nn.ModuleDict()
        if features.positions:
            self.raw_position_effects = nn.Parameter(torch.zeros(features.positions.count, self.label_count))

    @property
    def position_effects(self) -> Tensor:
        """With `label.position`, what each place adds to each label's logit in training, [places, T]."""
        return _POSITION_SCALE * (self.raw_position_effects - self.raw_position_effects[:1])

    @property
    def id_features(self) -> list[str]:
        """The features that can have a table: categorical, crossed, multi-hot, bucketed, texts and vectors."""
        return [feature.name for feature in self.features.ids if not feature.is_times]

    @property
    def numeric_features(self) -> list[str]:
        """The columns of `numeric`, in order."""
        return [feature.name for feature in self.features.numeric]

    @property
    def label_count(self) -> int:
        """T, the number of logits that each row needs."""
        return max(len(self.features.labels), 1)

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
        table = Table(name, feature, position, fitted.rows, width, init_std, shared.name if shared else None)
        if fitted.is_words:
            table = replace(table, lookup="words")
        if fitted.kind == "vector":
            table = replace(table, lookup="vector")
            self.projections[name] = projection = nn.Linear(fitted.length, width, bias=False)
            nn.init.normal_(projection.weight, std=init_std / fitted.length**0.5)
        self.tables[name] = table
        return name

    def main_table(self, feature: str) -> str | None:
        """Return the name of a feature's table of width `dim`, if the network has asked for one."""
        return self._main_tables.get(feature)

    def add_sequence(self, feature: str) -> tuple[str, str]:
        """Ask for a history or a multi-hot feature unpooled, from its main table. Return the names of two inputs.

        The first is [B, L, D], oldest first, with zeros after a row's last id. L is the longest row of the batch. The
        second is the mask [B, L], which is True at the ids. A row with no ids has the null id.
        """
        position = self.id_features.index(feature)
        fitted = self.features.ids[position]
        if fitted.kind != "multi_hot":
            raise ValueError(f"{feature} has one id in each row, so it is no sequence")
        main = self.tables[self.add_table(fitted.shares or feature)]
        name = f"table{len(self.tables)}"
        self.tables[name] = replace(
            main, name=name, feature=feature, position=position, shares=main.name, lookup="sequence"
        )
        return name, self.tables[name].mask_name

    def add_times(self) -> str | None:
        """Ask for the history's times, [B, L], in seconds since its first event. Return None if it has none."""
        position = len(self.features.ids) - 1
        if not self.features.ids[position].is_times:
            return None
        name = f"table{len(self.tables)}"
        self.tables[name] = Table(name, self.features.ids[position].name, position, 0, 1, 0, lookup="times")
        return name

    def initialize_output_bias(self, logit: Any) -> None:
        """Make the untrained network predict about the prior's logit. By default this does nothing.

        It is a float, or for several labels a list of floats.
        """

    def forward(self, embeddings: Embeddings, numeric: Tensor) -> Tensor:
        """Score each row: [B, D] for each table, and [B, N] -> logits [B], or [B, T] for several labels."""
        raise NotImplementedError


def build_network(
    options: Mapping[str, Any], features: FittedFeatures, *, network_type: type[Network] | None = None
) -> Network:
    """Build the network that a `model` section describes, with fresh weights."""
    network_type = network_type or network_class(options["type"])
    return network_type(network_type.Options.model_validate(dict(options)), features)
