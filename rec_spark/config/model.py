"""The `model` section. Each type of model has its own keys."""

import pkgutil
from typing import Annotated, Any, ClassVar, Literal

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rec_spark.config.features import Width
from rec_spark.config.section import Section
from rec_spark.errors import RecSparkError, listing, suggestion

Loss = Literal["bce", "listnet", "listmle", "pairwise", "softmax"]
Layers = tuple[PositiveInt, ...]
_RETRIEVAL_DEFAULTS = {"dim": 64, "layers": (), "l2": 0.06}
Names = Annotated[tuple[str, ...], Field(min_length=1)]


class ModelOptions(Section):
    """The keys that every model has. A model of your own adds keys in a subclass."""

    MIN_COUNT: ClassVar[int] = 2

    type: str
    """`two_tower`, `wide_deep`, `dlrm`, `dcn`, or the import path of your own class."""
    dim: Width = 16
    """The width of an embedding table, a multiple of 4."""
    layers: Layers = (256, 128)
    """The widths of the MLP's layers."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.0
    """The share of the MLP's activations that is dropped in training."""
    loss: Loss = "bce"
    """Binary cross-entropy, a ranking loss over the lists of `label.group`, or a two-tower model's `softmax`."""
    list_weight: Literal["rows", "equal"] = "rows"
    """In the mean of the lists' losses, a list counts by its number of rows, or all count alike."""

    def train_defaults(self) -> dict[str, Any]:
        """The keys of `train` whose defaults are different for this model."""
        return {}

    def named_features(self) -> dict[str, tuple[str, ...]]:
        """The features that these options name, by key, so that a misspelt one is refused before any work."""
        return {}

    def used_features(self, names: list[str]) -> list[str]:
        """Those of the config's features that the model reads."""
        return names


class TwoTowerOptions(ModelOptions):
    """`two_tower`: an MLP for the query, an MLP for the candidate, and their dot product."""

    # An item must be in the vocabulary to be told from any other.
    MIN_COUNT: ClassVar[int] = 1

    query: Names
    """The features of the query's side, such as the user's. The first is its id."""
    candidate: Names
    """The features of the candidate's side, such as the item's. The first is its id."""
    dim: Width = 32
    """The width of an embedding table, a multiple of 4."""
    layers: Layers = (64, 32)
    """The widths of each tower's layers, of which the last is linear. With none, as by default under `softmax`, a
    tower adds up its features' embeddings."""
    temperature: PositiveFloat = 1.0
    """The dot product is divided by this."""
    l2: Annotated[float, Field(ge=0)] = 0.0
    """Under `softmax`, this times the squared length of a row's two vectors is added to its loss, with less
    weight on a popular item's. By default 0.06."""
    negatives: Annotated[NonNegativeInt, Field(le=100_000)] = 0
    """Under `softmax`, items drawn evenly from the catalogue for each batch, besides the batch's own."""

    @model_validator(mode="before")
    @classmethod
    def _retrieval_defaults(cls, given: Any) -> Any:
        return _RETRIEVAL_DEFAULTS | given if isinstance(given, dict) and given.get("loss") == "softmax" else given

    def train_defaults(self) -> dict[str, Any]:
        return {"embedding_learning_rate": 0.15, "decay": "linear", "patience": 5} if self.loss == "softmax" else {}

    def named_features(self) -> dict[str, tuple[str, ...]]:
        return {"query": self.query, "candidate": self.candidate}

    def used_features(self, names: list[str]) -> list[str]:
        return [*self.query, *self.candidate]


class WideDeepOptions(ModelOptions):
    """`wide_deep`: a linear model plus an MLP."""

    wide: tuple[str, ...] | None = None
    """The features of the linear part. By default all."""
    deep: Names | None = None
    """The features of the MLP. By default all but the crosses."""

    def train_defaults(self) -> dict[str, Any]:
        return {"embedding_learning_rate": 0.05}

    def named_features(self) -> dict[str, tuple[str, ...]]:
        return {"wide": self.wide or (), "deep": self.deep or ()}

    def used_features(self, names: list[str]) -> list[str]:
        return names if self.wide is None or self.deep is None else [*self.wide, *self.deep]


class DlrmOptions(ModelOptions):
    """`dlrm`: the dot product of every pair of embeddings, then an MLP."""

    bottom_layers: Layers = (64,)
    """The hidden layers of the MLP that takes the numeric features to the width `dim`."""
    biases: bool = True
    """Add a learned number for each id to the score. The published networks have none, and learn an id's own effect
    more slowly."""

    def train_defaults(self) -> dict[str, Any]:
        return {"embedding_learning_rate": 0.02}


class DcnOptions(DlrmOptions):
    """`dcn`: low-rank cross layers (DCN-v2), then an MLP."""

    cross_layers: PositiveInt = 2
    """The number of cross layers."""
    cross_rank: PositiveInt = 32
    """The rank of each cross layer's matrix."""


# Each type's options and network. The options stand here so that a config is checked without importing torch.
BUILT_IN: dict[str, tuple[type[ModelOptions], str]] = {
    "two_tower": (TwoTowerOptions, "rec_spark.models.two_tower:TwoTower"),
    "wide_deep": (WideDeepOptions, "rec_spark.models.wide_deep:WideDeep"),
    "dlrm": (DlrmOptions, "rec_spark.models.dlrm:Dlrm"),
    "dcn": (DcnOptions, "rec_spark.models.dcn:Dcn"),
}
FORECASTERS, TEXT_MODELS = ("nhits", "lstm"), ("text_classifier",)


def network_class(model_type: str) -> Any:
    """The class that `model.type` names."""
    if model_type in BUILT_IN:
        return pkgutil.resolve_name(BUILT_IN[model_type][1])
    if "." not in model_type and ":" not in model_type:
        known = [*BUILT_IN, *FORECASTERS, *TEXT_MODELS]
        hint = suggestion(model_type, known) or f" Choose {listing(known)}, or the import path of a class."
        raise RecSparkError(f"there is no type {model_type!r}.{hint}")
    try:
        found = pkgutil.resolve_name(model_type)
    except (ImportError, AttributeError, ValueError) as error:
        raise RecSparkError(f"cannot import the type {model_type!r}: {error}. Is it on PYTHONPATH?") from error
    if not isinstance(found, type) or not hasattr(found, "Options"):
        raise RecSparkError(f"the type {model_type!r} is not a subclass of rec_spark.models.Network")
    if found.__module__ == "__main__":
        raise RecSparkError(f"the type {model_type!r} must be in a module of its own, so that ranks can import it")
    return found


def parse_options(given: Any) -> Any:
    """The `model` section, checked against its own type's keys."""
    if not isinstance(given, dict) or not isinstance(model_type := given.get("type"), str):
        return given
    options = BUILT_IN[model_type][0] if model_type in BUILT_IN else network_class(model_type).Options
    return options.model_validate(given)
