"""The `features` section: which columns the model sees, and how each is encoded."""

from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Literal, TypeVar

from pydantic import BeforeValidator, Field, PositiveInt, model_validator
from typing_extensions import Self

from rec_spark.config.columns import is_glob
from rec_spark.config.data import seconds
from rec_spark.config.section import DefaultRule, Section, as_list
from rec_spark.errors import RecSparkError, listing

Width = Annotated[int, Field(gt=0, multiple_of=4, le=2048)]
# Indices are 32-bit, and the first two are reserved.
TableSize = Annotated[int, Field(gt=0, le=2**31 - 3)]


class Entry(Section):
    """An entry in a list of features is either a column's name or a mapping with these keys."""

    column: str | None = None
    """The name of the column, or a glob such as `C*`."""
    columns: tuple[str, ...] = ()
    """Several columns or globs that share the entry's options. In a cross, these are the columns to combine."""
    dim: Annotated[Width | None, DefaultRule("`model.dim`")] = None
    """The width of the feature's embedding table, which must be a multiple of 4."""

    @model_validator(mode="before")
    @classmethod
    def _from_names(cls, settings: Any) -> Any:
        if isinstance(settings, list | tuple):
            return {"columns": settings}
        if isinstance(settings, str | int):
            return {"column": settings}
        return settings

    @model_validator(mode="after")
    def _check_columns_are_named(self) -> Self:
        if bool(self.column) == bool(self.columns):
            raise ValueError("give either `column` or `columns`")
        return self

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.column,) if self.column else self.columns

    @property
    def name(self) -> str:
        return "_x_".join(self.sources)


class Categorical(Entry):
    """A column of ids, each of which gets an embedding."""

    min_count: PositiveInt | None = None
    """The minimum number of times that a value must occur in the training split to enter the vocabulary. Rarer values
    are treated as unknown."""
    max_size: TableSize | None = None
    """The maximum size of the vocabulary. The most frequent values are kept. In a warm start with `data.time`, a
    new value takes the row of the stalest one that has not occurred since the parent model's rows."""
    max_idle: str | None = None
    """A value that has not occurred for this long, such as `30d`, leaves the vocabulary, and a new one gets its row."""
    hash_buckets: TableSize | None = None
    """Hash the values into this many rows of the embedding table, instead of keeping a vocabulary."""

    @model_validator(mode="after")
    def _check_hashed_or_counted(self) -> Self:
        if self.hash_buckets and (self.min_count or self.max_size or self.max_idle):
            raise ValueError(
                "`hash_buckets` keeps no vocabulary, so `min_count` and `max_size` do not apply, nor `max_idle`"
            )
        if self.max_idle is not None and not seconds(self.max_idle):
            raise ValueError("`max_idle` must be longer than zero")
        return self


class MultiHot(Categorical):
    """A column with several ids in each row, whose embeddings are averaged."""

    separator: Annotated[str, Field(min_length=1)] = "|"
    """The delimiter between the ids, if the column holds text rather than an array."""


class Cross(Categorical):
    """A feature cross combines several columns' values into one id. Its name is their names, joined by `_x_`."""

    @model_validator(mode="after")
    def _check_several_columns(self) -> Self:
        if len(self.columns) < 2:
            raise ValueError("a cross needs two columns or more, as in `crosses: [[C1, C2]]`")
        return self


class Text(Categorical):
    """A column of free text. By default each word gets an embedding, and the rarer words count for more."""

    pretrained: str | None = None
    """A Hugging Face sentence encoder, or a local folder, to use instead. It stays frozen."""


class Vector(Entry):
    """A column of arrays of floats, such as image embeddings. A learned projection gives them the width `dim`."""

    length: Annotated[int, Field(gt=0, le=16_384)] | None = None
    """The number of floats in each array. By default it is the most common length in the first rows."""


class Numeric(Entry):
    """A column of numbers. Its values are filled, clipped, log-transformed and normalized, in that order."""

    fill: Literal["mean"] | float = "mean"
    """The value that replaces null, NaN and any infinity that `clip` does not bound. It is a number, or `mean` for the
    training mean."""
    clip: tuple[float | None, float | None] = (None, None)
    """The lower and upper bounds of the values. A single number sets only the lower bound."""
    log: bool | Literal["auto"] = "auto"
    """Whether to apply the transform sign(x) log(1 + |x|). `auto` applies it if the absolute skewness of the training
    values is above 2."""
    normalize: bool = True
    """Whether to subtract the training mean and divide by the training standard deviation."""
    buckets: Annotated[int, Field(ge=2, le=10_000)] | tuple[float, ...] | None = None
    """Also bucketize the value and embed its bucket. Give the number of quantile buckets, or a list of boundaries."""

    @model_validator(mode="before")
    @classmethod
    def _clip_from_below(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and isinstance(settings.get("clip"), int | float):
            return settings | {"clip": (settings["clip"], None)}
        return settings

    @model_validator(mode="after")
    def _check_bounds_are_ordered(self) -> Self:
        low, high = self.clip
        if low is not None and high is not None and low > high:
            raise ValueError(f"clip is [lower bound, upper bound], but {low} is above {high}")
        return self


class History(Section):
    """The feature `history` is the mean embedding of the user's earlier items. It shares the items' table."""

    NAME: ClassVar[str] = "history"
    TIMES: ClassVar[str] = "history_time"

    column: str
    """The column that identifies the item. It must be a categorical feature."""
    by: str
    """The column that identifies the user."""
    length: Annotated[int, Field(gt=0, le=1000)] = 50
    """The maximum number of items in a history. The most recent items are kept."""
    attributes: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """Other categorical features to keep of each event, such as the item's brand. Each becomes a feature named
    `history_<column>`."""
    where: str | None = None
    """A Spark SQL condition that a row must also meet to enter a history, such as `event = 'purchase'`."""
    times: bool = False
    """Whether to keep the events' times too, as `history_time`. `hstu` then learns a bias for the time between two."""

    @classmethod
    def name_for(cls, attribute: str) -> str:
        return f"{cls.NAME}_{attribute}"


class Count(Section):
    """Counts give a ranker a key's earlier events: how many, how long ago, and the rate of each label."""

    by: Annotated[tuple[str, ...], BeforeValidator(as_list), Field(min_length=1)]
    """The column, or the list of columns, whose values are the key."""
    refresh: str | None = None
    """How stale the counts may be at inference, such as `1d`. A training row sees them as they were at the start of
    its period of this length. The default follows from the span of the held-out rows."""
    windows: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """The lengths of time over which events are counted, besides all time. Each must be a multiple of `refresh`. By
    default there are up to four that suit the data's span."""

    @model_validator(mode="before")
    @classmethod
    def _from_names(cls, settings: Any) -> Any:
        return {"by": settings} if isinstance(settings, str | list | tuple) else settings

    @model_validator(mode="after")
    def _check_durations(self) -> Self:
        if not all(seconds(duration) for duration in (*self.windows, self.refresh or "1s")):
            raise ValueError("`refresh` and `windows` must be longer than zero")
        if self.refresh and any(seconds(window) % seconds(self.refresh) for window in self.windows):
            raise ValueError(f"each of `windows` must be a multiple of `refresh`, which is {self.refresh}")
        return self


AnyEntry = TypeVar("AnyEntry", bound=Entry)


class Features(Section):
    """This section lists the model's inputs."""

    categorical: tuple[Categorical, ...] = ()
    """The columns that hold one id in each row."""
    numeric: tuple[Numeric, ...] = ()
    """The columns that hold a number."""
    multi_hot: tuple[MultiHot, ...] = ()
    """The columns that hold a list of ids in each row."""
    crosses: tuple[Cross, ...] = ()
    """The feature crosses. Each is a list of columns whose values are combined into one id."""
    text: tuple[Text, ...] = ()
    """The columns that hold free text, such as a description."""
    vector: tuple[Vector, ...] = ()
    """The columns that hold an array of floats."""
    history: History | None = None
    """Adds the user's earlier items to each row, as a feature named `history`."""
    counts: tuple[Count, ...] = ()
    """The keys, such as the user, the item or the pair, whose earlier events are counted."""
    numeric_bins: Annotated[
        Annotated[int, Field(ge=0, le=256)] | None,
        DefaultRule("`16` with `counts`, `candidates` or `labels`, else `0`"),
    ] = None
    """A ranker also reads each number as a piecewise-linear encoding over this many quantile bins."""

    @model_validator(mode="after")
    def _check_not_empty(self) -> Self:
        if not self.entries and not self.counts:
            raise ValueError("name at least one feature")
        if len({frozenset(count.by) for count in self.counts}) < len(self.counts):
            raise ValueError("`counts` has the same key twice")
        return self

    @property
    def names(self) -> list[str]:
        names = [entry.name for entry in self.entries]
        if self.history:
            names += [History.NAME, *map(History.name_for, self.history.attributes)]
        return names

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.id_entries + self.frozen_entries + self.numeric

    @property
    def id_entries(self) -> tuple[Categorical, ...]:
        """The entries whose values are ids, in the order of their embedding tables."""
        words = tuple(entry for entry in self.text if not entry.pretrained)
        return self.categorical + self.crosses + self.multi_hot + words

    @property
    def frozen_entries(self) -> tuple[Text | Vector, ...]:
        """The entries whose values are vectors that training does not change."""
        return (*(entry for entry in self.text if entry.pretrained), *self.vector)

    @property
    def content_names(self) -> list[str]:
        return [entry.name for entry in (*self.text, *self.vector)]

    def expanded(self, columns: list[str]) -> "Features":
        """Return these features with one column per entry. A glob matches the `columns` that no entry names."""
        keys = ("categorical", "numeric", "multi_hot", "text", "vector")
        named = {name for key in keys for entry in getattr(self, key) for name in entry.sources}

        def matching_columns(key: str, pattern: str) -> list[str]:
            if not is_glob(pattern) or pattern in columns:
                return [pattern]
            matched = [name for name in columns if name not in named and fnmatchcase(name.lower(), pattern.lower())]
            if not matched:
                raise RecSparkError(f"features.{key} names {pattern!r}, which matches none of {listing(columns)}.")
            return matched

        def expand(key: str, entries: tuple[AnyEntry, ...]) -> tuple[AnyEntry, ...]:
            return tuple(
                entry.model_copy(update={"column": column, "columns": ()})
                for entry in entries
                for pattern in entry.sources
                for column in matching_columns(key, pattern)
            )

        features = self.model_copy(update={key: expand(key, getattr(self, key)) for key in keys})
        names = features.names
        for name in (self.history.column, *self.history.attributes) if self.history else ():
            if name not in [entry.name for entry in features.categorical]:
                raise RecSparkError(
                    f"features.history names {name!r}, which is not a categorical feature. Name it in "
                    "features.categorical and in no other list, even if a row holds a whole sequence."
                )
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise RecSparkError(
                f"features names {listing(repeated)} more than once. To embed a numeric column too, give it `buckets`."
            )
        return features
