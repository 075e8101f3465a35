"""The `model` section. Each type of model has its own keys."""

import pkgutil
from typing import Annotated, Any, ClassVar, Literal, NamedTuple

from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from rec_spark.config.data import seconds
from rec_spark.config.features import History, Width
from rec_spark.config.section import AdjustedToData, DefaultRule, Section, as_list
from rec_spark.errors import RecSparkError, listing, suggestion
from rec_spark.tasks import LossName, task_for

Layers = tuple[PositiveInt, ...]
Names = Annotated[tuple[str, ...], Field(min_length=1)]


class Sides(NamedTuple):
    """The features of a retriever's two sides. The first feature of each side is its id."""

    query: tuple[str, ...]
    candidate: tuple[str, ...]


class ModelOptions(Section):
    """Every recommender has these keys. A model of your own can add keys in a subclass of `ModelOptions`."""

    # The default of a feature's `min_count`.
    MIN_COUNT: ClassVar[int] = 2
    # Whether the model needs `features.history`, with the earlier events on a row's own item left in it.
    ATTENDS_TO_HISTORY: ClassVar[bool] = False
    # Whether the model's query is the history alone, and it learns from windows of each user's events.
    IS_SEQUENTIAL: ClassVar[bool] = False
    # Whether the network returns [B, T] when there are T > 1 labels.
    TAKES_SEVERAL_LABELS: ClassVar[bool] = False

    type: str
    """`auto`, which [tries several models and blends them](auto.md). Or a network: `two_tower`, `wide_deep`, `dlrm`,
    `dcn`, `din`, `mmoe`, `sasrec`, `hstu`, or the import path of your own class. Or one of the simple models that
    `members` lists."""
    dim: Width = 16
    """The width of the embedding tables, which must be a multiple of 4."""
    layers: Layers = (256, 128)
    """The widths of the MLP's layers."""
    dropout: Annotated[float, Field(ge=0, lt=1), AdjustedToData()] = 0.0
    """The dropout rate of the MLP in training."""
    loss: LossName = "bce"
    """The training loss. `bce` is binary cross-entropy. `listnet`, `listmle` and `pairwise` rank the lists of
    `label.group`. `softmax` trains a retriever on implicit feedback. With no label the default is `softmax`, or with
    `candidates` it is `listnet`."""
    list_weight: Literal["rows", "equal"] = "rows"
    """How lists are weighted in the mean loss. `rows` weights each list by its number of rows, and `equal` gives all
    lists the same weight."""

    def train_defaults(self) -> dict[str, Any]:
        """Return this model's defaults for the keys of `train`, where they differ from the general ones."""
        return {}

    def named_features(self) -> dict[str, tuple[str, ...]]:
        """Return the features that each option names, so that a misspelt one is refused before any work starts."""
        return {}

    def used_features(self, names: list[str]) -> list[str]:
        """Return the features that the model reads, given the `names` of all the config's features."""
        return names

    def retrieval_sides(self) -> Sides | None:
        """Return the features of the query and of the candidate, or None if the model cannot search a catalogue."""
        return None


class RetrieverOptions(ModelOptions):
    """A retriever, such as `two_tower`, gives a query vector and a candidate vector, and also has these keys."""

    # Items outside the vocabulary share the unknown embedding, so a retriever could not tell them apart.
    MIN_COUNT: ClassVar[int] = 1

    query: Names
    """The features of the query, which is usually the user. The first feature is the query's id."""
    candidate: Names
    """The features of the candidate, which is usually the item. The first feature is the candidate's id."""
    negatives: Annotated[NonNegativeInt, Field(le=100_000)] = 0
    """The number of negatives that are sampled uniformly from the catalogue for each batch, in addition to the in-batch
    negatives. It applies only to the `softmax` loss."""
    recency: str = "auto"
    """With implicit feedback and `data.time`, the half-life of the trend, such as `2d`. `auto` chooses it on
    validation, and `none` gives the model no trend."""

    @field_validator("recency", mode="before")
    @classmethod
    def _check_recency(cls, recency: Any) -> Any:
        # YAML reads `null` as None, and `off` as False.
        if recency is None or recency is False:
            return "none"
        if recency not in ("auto", "none") and not seconds(recency):
            raise ValueError("a half-life must be longer than zero. Write `none` for no trend")
        return recency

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
    """A two-tower model scores a row by the dot product of a query MLP's output and a candidate MLP's."""

    IMPLICIT_FEEDBACK_DEFAULTS: ClassVar[dict[str, Any]] = {"dim": 64, "layers": (), "l2": 0.06}
    # A sum of words' embeddings tells similar texts apart only if it is wide.
    CONTENT_DEFAULTS: ClassVar[dict[str, Any]] = {"dim": 256, "l2": 0.02}

    dim: Width = 32
    """The width of the embedding tables, which must be a multiple of 4. With implicit feedback and a candidate that has
    a text or a vector, the default is 256."""
    layers: Layers = (64, 32)
    """The widths of each tower's layers. The last layer is linear. A tower with no layers sums the embeddings of its
    features."""
    temperature: PositiveFloat = 1.0
    """The temperature, by which the dot product is divided."""
    l2: Annotated[float, Field(ge=0), AdjustedToData()] = 0.0
    """The weight of an L2 penalty on each row's query and candidate vectors. It applies only to the `softmax` loss. A
    popular item's vector is penalized less in each row, since it occurs in more rows."""
    numeric_knots: Annotated[
        Literal[0] | Annotated[int, Field(ge=2, le=256)], DefaultRule("`8`, or a warm start's parent's")
    ] = 0
    """A tower reads each numeric feature as an interpolation between this many knots, and so can prefer a range of
    values. With 0 it reads the number itself, and a dot product then favours the extremes."""

    @model_validator(mode="after")
    def _resolve_defaults_for_task(self) -> Self:
        if not task_for(self.loss).has_label:
            for key in self.IMPLICIT_FEEDBACK_DEFAULTS.keys() - self.model_fields_set:
                self._resolve(key, self.IMPLICIT_FEEDBACK_DEFAULTS[key])
        return self


class SequenceOptions(RetrieverOptions):
    """`sasrec` and `hstu` predict a user's next item from the earlier ones, in their order. They need
    `features.history`, and no label."""

    ATTENDS_TO_HISTORY = True
    IS_SEQUENTIAL = True

    query: Names = (History.NAME,)
    """The query is always the history."""
    candidate: Names
    """The item, which is `features.history.column`."""
    dim: Width = 64
    """The width of the items' table and of the blocks, which must be a multiple of 4."""
    layers: Layers = (64,)
    """The widths of the hidden layers in each block of `sasrec`."""
    dropout: Annotated[float, Field(ge=0, lt=1)] = 0.2
    """The dropout rate in training."""
    loss: LossName = "softmax"
    """The loss is always the softmax."""
    negatives: Annotated[NonNegativeInt, Field(le=100_000), DefaultRule("all the items up to 8,192, else `2048`")] = 0
    """The number of negatives that are sampled uniformly for each batch."""
    blocks: PositiveInt = 2
    """The number of attention blocks."""
    heads: PositiveInt = 2
    """The number of attention heads, which must divide `dim`."""

    @model_validator(mode="after")
    def _check_shape(self) -> Self:
        if self.query != (History.NAME,) or len(self.candidate) != 1 or task_for(self.loss).has_label:
            raise ValueError(f"{self.type} has the history as its query, one candidate column, and the softmax loss")
        if self.dim % self.heads:
            raise ValueError(f"heads is {self.heads}, which does not divide dim, {self.dim}")
        return self

    def train_defaults(self) -> dict[str, Any]:
        return {"learning_rate": 0.003, "warmup_steps": 0.02, "decay": "linear", "patience": 5}

    def used_features(self, names: list[str]) -> list[str]:
        return names


class HstuOptions(SequenceOptions):
    """HSTU has gated attention with no softmax and no MLP, and scores an item by a cosine."""

    layers: tuple[()] = ()
    """HSTU has no hidden layers."""
    temperature: PositiveFloat = 0.05
    """The temperature, by which the cosine is divided."""


class DinOptions(ModelOptions):
    """The Deep Interest Network weighs each item of `features.history` by its bearing on the row's own item."""

    ATTENDS_TO_HISTORY = True
    TAKES_SEVERAL_LABELS = True

    attention_layers: Layers = (64,)
    """The widths of the hidden layers of the MLP that gives each earlier item its weight."""

    def train_defaults(self) -> dict[str, Any]:
        return {"embedding_learning_rate": 0.05}


class WideDeepOptions(ModelOptions):
    """Wide & Deep adds the outputs of a linear model and an MLP."""

    TAKES_SEVERAL_LABELS = True

    wide: tuple[str, ...] | None = None
    """The features of the linear model. By default it uses all the features."""
    deep: Names | None = None
    """The features of the MLP. By default it uses all the features except the crosses."""

    def train_defaults(self) -> dict[str, Any]:
        return {"embedding_learning_rate": 0.05}

    def named_features(self) -> dict[str, tuple[str, ...]]:
        return {"wide": self.wide or (), "deep": self.deep or ()}

    def used_features(self, names: list[str]) -> list[str]:
        return names if self.wide is None or self.deep is None else [*self.wide, *self.deep]


class DlrmOptions(ModelOptions):
    """DLRM takes the dot product of every pair of embeddings, and then applies an MLP."""

    TAKES_SEVERAL_LABELS = True

    bottom_layers: Layers = (64,)
    """The widths of the hidden layers of the bottom MLP, which projects the numeric features to the width `dim`."""
    biases: bool = True
    """Whether to add a learned bias for each id to the score. The published networks have no such biases, and learn the
    effect of a single id more slowly."""

    def train_defaults(self) -> dict[str, Any]:
        return {"embedding_learning_rate": 0.02}


class DcnOptions(DlrmOptions):
    """DCN-v2 applies low-rank cross layers, and then an MLP."""

    cross_layers: PositiveInt = 2
    """The number of cross layers."""
    cross_rank: PositiveInt = 32
    """The rank of each cross layer's weight matrix."""


class MmoeOptions(ModelOptions):
    """In the multi-gate mixture of experts, each label has its own mixture of several MLPs, and its own tower."""

    TAKES_SEVERAL_LABELS = True

    layers: Annotated[Layers, Field(min_length=1)] = (128, 64)
    """The widths of each expert's layers."""
    experts: PositiveInt = 4
    """The number of experts that all the labels share."""
    private_experts: NonNegativeInt = 0
    """The number of further experts that each label has to itself, as in PLE."""
    tower_layers: Layers = (32,)
    """The widths of the hidden layers of each label's tower."""

    def train_defaults(self) -> dict[str, Any]:
        return {"embedding_learning_rate": 0.02}


class PortfolioOptions(Section):
    """`auto` and the simple models take this key. They also take those of their network, which is `two_tower` if there
    is a `query` or no label, and otherwise `wide_deep`."""

    NETWORK: ClassVar[str]

    type: str
    members: Annotated[tuple[str, ...], BeforeValidator(as_list), DefaultRule("those that suit the data")] = ()
    """The models that `auto` tries. For lists: `trending`, `repeats`, `neighbours`, `content`, `ease`, `als` and
    `two_tower`. For a label, or to rank `candidates`: `linear`, `lightgbm` and the network."""

    @property
    def named_members(self) -> tuple[str, ...]:
        """The members that the config asks for, or none if they are left to the data."""
        return self.members if self.type == AUTO else (self.type,)

    @property
    def may_have_network(self) -> bool:
        return self.NETWORK in (self.named_members or (self.NETWORK,))


class TwoTowerPortfolio(TwoTowerOptions, PortfolioOptions):
    NETWORK = "two_tower"


class WideDeepPortfolio(WideDeepOptions, PortfolioOptions):
    NETWORK = "wide_deep"


AUTO = "auto"
LIST_MEMBERS = ("trending", "repeats", "neighbours", "content", "ease", "als")
ROW_MEMBERS = ("linear", "lightgbm")
PORTFOLIO_TYPES = (AUTO, *LIST_MEMBERS, *ROW_MEMBERS)
# Each type's options and network. The options are defined here so that a config is checked without importing torch.
BUILT_IN: dict[str, tuple[type[ModelOptions], str]] = {
    "two_tower": (TwoTowerOptions, "rec_spark.models.two_tower:TwoTower"),
    "wide_deep": (WideDeepOptions, "rec_spark.models.wide_deep:WideDeep"),
    "dlrm": (DlrmOptions, "rec_spark.models.dlrm:Dlrm"),
    "dcn": (DcnOptions, "rec_spark.models.dcn:Dcn"),
    "din": (DinOptions, "rec_spark.models.din:Din"),
    "mmoe": (MmoeOptions, "rec_spark.models.mmoe:Mmoe"),
    "sasrec": (SequenceOptions, "rec_spark.models.sasrec:SasRec"),
    "hstu": (HstuOptions, "rec_spark.models.hstu:Hstu"),
}
UNTRAINED_FORECASTERS = ("seasonal_naive", "seasonal_quantiles", "chronos")
FORECASTERS = ("nhits", "lstm", *UNTRAINED_FORECASTERS)
TEXT_MODELS = ("text_classifier",)


def network_options(options: ModelOptions) -> dict[str, Any]:
    """Return the `model` section of the network that is to be trained."""
    if isinstance(options, PortfolioOptions):
        return options.model_dump(mode="json", exclude={"members"}) | {"type": options.NETWORK}
    return options.model_dump(mode="json")


def network_class(model_type: str) -> Any:
    """Import and return the class that `model.type` names."""
    if model_type in BUILT_IN:
        _, import_path = BUILT_IN[model_type]
        return pkgutil.resolve_name(import_path)
    if "." not in model_type and ":" not in model_type:
        known = [*PORTFOLIO_TYPES, *BUILT_IN, *FORECASTERS, *TEXT_MODELS]
        hint = f"{suggestion(model_type, known)} Choose {listing(known)}, or the import path of a class."
        raise RecSparkError(f"there is no type {model_type!r}.{hint}")
    try:
        network = pkgutil.resolve_name(model_type)
    except (ImportError, AttributeError, ValueError) as error:
        raise RecSparkError(f"cannot import the type {model_type!r}: {error}. Is it on PYTHONPATH?") from error
    if not isinstance(network, type) or not hasattr(network, "Options"):
        raise RecSparkError(f"the type {model_type!r} is not a subclass of rec_spark.models.Network")
    if network.__module__ == "__main__":
        raise RecSparkError(f"the type {model_type!r} must be in a module of its own, so that ranks can import it")
    return network


def parse_options(settings: Any) -> Any:
    """Validate the `model` section with the options class of its type."""
    if not isinstance(settings, dict) or not isinstance(model_type := settings.get("type"), str):
        return settings
    options_class: type[ModelOptions]
    if model_type in PORTFOLIO_TYPES:
        options_class = TwoTowerPortfolio if {"query", "candidate"} & settings.keys() else WideDeepPortfolio
    elif model_type in BUILT_IN:
        options_class, _ = BUILT_IN[model_type]
    else:
        options_class = network_class(model_type).Options
    return options_class.model_validate(settings)
