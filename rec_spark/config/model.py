"""The `model` section. Each type of model has its own keys."""

import pkgutil
from typing import Annotated, Any, ClassVar, Literal, NamedTuple, get_args

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from rec_spark.config.features import Width
from rec_spark.config.section import Section
from rec_spark.errors import RecSparkError, listing, suggestion
from rec_spark.tasks import LossName, task_for

Layers = tuple[PositiveInt, ...]
Names = Annotated[tuple[str, ...], Field(min_length=1)]


class Sides(NamedTuple):
    """The features of a retriever's two sides. The first feature of each side is its id."""

    query: tuple[str, ...]
    candidate: tuple[str, ...]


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
    loss: LossName = "bce"
    """Binary cross-entropy, a ranking loss over the lists of `label.group`, or a retriever's `softmax`."""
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

    def retrieval_sides(self) -> Sides | None:
        """Return the features of the query and of the candidate, or None if the model cannot search a catalogue."""
        return None


class RetrieverOptions(ModelOptions):
    """The keys that every retriever has. A retriever of your own adds keys in a subclass."""

    # An item must be in the vocabulary to be told from any other.
    MIN_COUNT: ClassVar[int] = 1

    query: Names
    """The features of the query's side, such as the user's. The first is its id."""
    candidate: Names
    """The features of the candidate's side, such as the item's. The first is its id."""
    negatives: Annotated[NonNegativeInt, Field(le=100_000)] = 0
    """Under `softmax`, how many items are sampled uniformly from the catalogue for each batch, besides the in-batch
    negatives."""

    def train_defaults(self) -> dict[str, Any]:
        if task_for(self.loss).has_label:
            return {}
        return {"embedding_learning_rate": 0.15, "decay": "linear", "patience": 5}

    def named_features(self) -> dict[str, tuple[str, ...]]:
        return {"query": self.query, "candidate": self.candidate}

    def used_features(self, names: list[str]) -> list[str]:
        return [*self.query, *self.candidate]

    def retrieval_sides(self) -> Sides:
        return Sides(self.query, self.candidate)


class TwoTowerOptions(RetrieverOptions):
    """`two_tower`: an MLP for the query, an MLP for the candidate, and their dot product."""

    IMPLICIT_FEEDBACK_DEFAULTS: ClassVar[dict[str, Any]] = {"dim": 64, "layers": (), "l2": 0.06}

    dim: Width = 32
    """The width of an embedding table, a multiple of 4."""
    layers: Layers = (64, 32)
    """The widths of each tower's layers, of which the last is linear. A tower with no layers adds up its features'
    embeddings."""
    temperature: PositiveFloat = 1.0
    """The dot product is divided by this."""
    l2: Annotated[float, Field(ge=0)] = 0.0
    """Under `softmax`, the weight of an L2 penalty on each row's two vectors. A popular item's vector is penalized
    less in each row, since it occurs in more."""

    @model_validator(mode="before")
    @classmethod
    def _defaults_for_task(cls, settings: Any) -> Any:
        if not isinstance(settings, dict) or settings.get("loss") not in get_args(LossName):
            return settings
        return settings if task_for(settings["loss"]).has_label else cls.IMPLICIT_FEEDBACK_DEFAULTS | settings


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
