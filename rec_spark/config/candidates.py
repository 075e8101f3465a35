"""The `candidates` section: which sources propose the items that a ranker orders."""

from typing import Annotated, Any

from pydantic import BeforeValidator, ConfigDict, Field, JsonValue, field_validator, model_validator
from typing_extensions import Self

from rec_spark.config.data import Versioned, seconds
from rec_spark.config.model import BUILT_IN, RetrieverOptions
from rec_spark.config.section import Section, as_list
from rec_spark.errors import listing, suggestion

COUNTED_TYPES = ("repeats", "trending", "neighbours")
FITTED_TYPES = ("ease", "als", "content")
TABLE_TYPE = "table"
_RETRIEVERS = tuple(name for name, (options, _) in BUILT_IN.items() if issubclass(options, RetrieverOptions))


class CandidateSource(Versioned):
    """An entry of `from` is a type, the location of a table, or a mapping with these keys."""

    type: str = TABLE_TYPE
    """`repeats`, `trending`, `neighbours`, `ease`, `als`, `content`, `table`, a retriever such as `two_tower` or
    `sasrec`, or the import path of a retriever of your own."""
    name: Annotated[str, Field(pattern=r"^[A-Za-z]\w*$")] | None = None
    """The name in the features and the metrics. The default is the type."""
    top: Annotated[int, Field(gt=0, le=2000)] = 100
    """The number of items that it proposes for each query."""
    source: str | None = None
    """For a table, its file, folder, Delta path or name. It has the query's and the item's column, and may have
    `score`."""
    features: dict[str, JsonValue] = {}
    """For a retriever, keys of its own `features` section. By default it has the two ids, or the item's history."""
    model: dict[str, JsonValue] = {}
    """For a retriever, keys of its own `model` section."""
    train: dict[str, JsonValue] = {}
    """For a retriever, keys of its own `train` section."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, settings: Any) -> Any:
        if not isinstance(settings, str):
            return settings
        is_location = "/" in settings or ("." in settings and ":" not in settings)
        return {"source": settings} if is_location else {"type": settings}

    @model_validator(mode="after")
    def _check_keys_suit_type(self) -> Self:
        known = [*COUNTED_TYPES, *FITTED_TYPES, *_RETRIEVERS]
        if self.type not in (*known, TABLE_TYPE) and not set(self.type) & set(".:"):
            hint = f"{suggestion(self.type, known)} Choose {listing(known)}, or {{source: TABLE}}."
            raise ValueError(f"there is no source of candidates {self.type!r}.{hint}")
        if (self.type == TABLE_TYPE) != bool(self.source):
            raise ValueError("give either `type`, or `source` for a table of your own")
        if (self.time or self.static) and not self.source:
            raise ValueError("`time` and `static` are for a table of your own")
        if not self.is_retriever and (self.features or self.model or self.train):
            raise ValueError(f"{self.type} is no network, so it takes no `features`, `model` or `train`")
        return self

    @property
    def is_retriever(self) -> bool:
        return self.type not in (*COUNTED_TYPES, *FITTED_TYPES, TABLE_TYPE)

    @property
    def label(self) -> str:
        return self.name or self.type.replace(":", ".").rpartition(".")[2].lower()


class Candidates(Section):
    """With this section the rows are events, and the model ranks the items that some sources propose for a query."""

    model_config = ConfigDict(serialize_by_alias=True)

    query: str
    """The column that identifies who is given a list, which is usually the user."""
    item: str
    """The column that identifies the item."""
    horizon: str
    """A proposed item is a positive if the query takes it within this long after the cut-off, such as `7d`."""
    sources: Annotated[tuple[CandidateSource, ...], BeforeValidator(as_list), Field(min_length=1, alias="from")]
    """The sources that propose items."""
    cutoffs: Annotated[int, Field(gt=0, le=50)] = 2
    """The number of past cut-offs, a horizon apart, whose lists the ranker trains on. Each has its own retrievers."""

    @field_validator("horizon")
    @classmethod
    def _check_horizon(cls, horizon: str) -> str:
        if not seconds(horizon):
            raise ValueError("a horizon must be longer than zero")
        return horizon

    @model_validator(mode="after")
    def _check_names_differ(self) -> Self:
        if self.query == self.item:
            raise ValueError("`query` and `item` must be different columns")
        labels = [source.label.lower() for source in self.sources]
        if repeated := sorted({label for label in labels if labels.count(label) > 1}):
            raise ValueError(f"`from` has {listing(repeated)} more than once. Give each its own `name`")
        return self

    def retriever_sections(self, source: CandidateSource) -> dict[str, Any]:
        """Return the `features` and `model` sections of a retriever."""
        features: dict[str, Any] = {"categorical": [self.query, self.item]}
        model: dict[str, Any] = {"query": [self.query], "candidate": [self.item]}
        if source.type in BUILT_IN and BUILT_IN[source.type][0].IS_SEQUENTIAL:
            features, model = {"categorical": [self.item], "history": {}}, {}
        features |= source.features
        if isinstance(features.get("history"), dict):
            features["history"] = {"column": self.item, "by": self.query} | features["history"]
        return {"features": features, "model": model | source.model | {"type": source.type}}
