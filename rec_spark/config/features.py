"""The `features` section: which columns the model sees, and how each is encoded."""

from fnmatch import fnmatchcase
from typing import Annotated, Any, ClassVar, Literal, Self, TypeVar

from pydantic import Field, PositiveInt, model_validator

from rec_spark.config.columns import is_glob
from rec_spark.config.section import Section
from rec_spark.errors import RecSparkError, listing

Width = Annotated[int, Field(gt=0, multiple_of=4, le=2048)]
# Indices are 32-bit, and the first two are reserved.
TableSize = Annotated[int, Field(gt=0, le=2**31 - 3)]


class Entry(Section):
    """An entry of a list of features: a column's name, or a mapping with options."""

    column: str | None = None
    """The column, or a glob such as `C*`."""
    columns: tuple[str, ...] = ()
    """Several columns or globs that share these options."""
    dim: Width | None = None
    """The width of the feature's table, a multiple of 4. By default `model.dim`."""

    @model_validator(mode="before")
    @classmethod
    def _from_names(cls, given: Any) -> Any:
        if isinstance(given, list | tuple):
            return {"columns": given}
        return {"column": given} if isinstance(given, str | int) else given

    @model_validator(mode="after")
    def _names_columns(self) -> Self:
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
    """A column of ids."""

    min_count: PositiveInt | None = None
    """A value seen less often in training is unknown. By default 2, or 1 for a two-tower model."""
    max_size: TableSize | None = None
    """Only this many of the most frequent values are kept."""
    hash_buckets: TableSize | None = None
    """Hash the values into this many rows, and keep no vocabulary."""

    @model_validator(mode="after")
    def _hashed_or_counted(self) -> Self:
        if self.hash_buckets and (self.min_count or self.max_size):
            raise ValueError("`hash_buckets` keeps no vocabulary, so `min_count` and `max_size` do not apply")
        return self


class MultiHot(Categorical):
    """A column with several ids in each row, whose embeddings are averaged."""

    separator: Annotated[str, Field(min_length=1)] = "|"
    """What parts the ids, where the column is text and not an array."""


class Cross(Categorical):
    """The combination of several columns' values, as one id. Its name is theirs, joined by `_x_`."""

    @model_validator(mode="after")
    def _has_parts(self) -> Self:
        if len(self.columns) < 2:
            raise ValueError("a cross needs two columns or more, as in `crosses: [[C1, C2]]`")
        return self


class Numeric(Entry):
    """A column of numbers. It is filled, clipped, logged and normalized, in that order."""

    fill: Literal["mean"] | float = "mean"
    """What stands in for null, NaN and an infinity that `clip` does not bound."""
    clip: tuple[float | None, float | None] = (None, None)
    """The least and the greatest value. A single number is the least."""
    log: bool | Literal["auto"] = "auto"
    """Take sign(x) log(1 + |x|). `auto` does so where the training values have a skewness above 2."""
    normalize: bool = True
    """Subtract the training mean, and divide by the standard deviation."""
    buckets: Annotated[int, Field(ge=2, le=10_000)] | tuple[float, ...] | None = None
    """Also embed the value's bucket: this many quantiles, or these boundaries."""

    @model_validator(mode="before")
    @classmethod
    def _clip_from_below(cls, given: Any) -> Any:
        if isinstance(given, dict) and isinstance(given.get("clip"), int | float):
            return given | {"clip": (given["clip"], None)}
        return given

    @model_validator(mode="after")
    def _ordered_bounds(self) -> Self:
        low, high = self.clip
        if low is not None and high is not None and low > high:
            raise ValueError(f"clip is [least, greatest], but {low} is above {high}")
        return self


class History(Section):
    """The user's earlier items, averaged, from the items' own table. The feature's name is `history`."""

    NAME: ClassVar[str] = "history"

    column: str
    """The items' column, which must be a categorical feature."""
    by: str
    """The users' column."""
    length: Annotated[int, Field(gt=0, le=1000)] = 50
    """How many of the latest items count."""


AnyEntry = TypeVar("AnyEntry", bound=Entry)


class Features(Section):
    """The model's inputs."""

    categorical: tuple[Categorical, ...] = ()
    """Columns of ids."""
    numeric: tuple[Numeric, ...] = ()
    """Columns of numbers."""
    multi_hot: tuple[MultiHot, ...] = ()
    """Columns with a list of ids."""
    crosses: tuple[Cross, ...] = ()
    """Combinations of columns."""
    history: History | None = None
    """Each row's earlier items."""

    @model_validator(mode="after")
    def _not_empty(self) -> Self:
        if not self.entries:
            raise ValueError("name at least one feature")
        return self

    @property
    def names(self) -> list[str]:
        return [entry.name for entry in self.entries] + [History.NAME] * bool(self.history)

    @property
    def entries(self) -> tuple[Entry, ...]:
        return self.categorical + self.crosses + self.multi_hot + self.numeric

    def expanded(self, columns: list[str]) -> "Features":
        """These features with one column to an entry. Globs match `columns`, less those that an entry names."""
        named = {name for entry in self.categorical + self.multi_hot + self.numeric for name in entry.sources}

        def matches(key: str, pattern: str) -> list[str]:
            if not is_glob(pattern) or pattern in columns:
                return [pattern]
            found = [name for name in columns if name not in named and fnmatchcase(name.lower(), pattern.lower())]
            if not found:
                raise RecSparkError(f"features.{key} names {pattern!r}, which matches none of {listing(columns)}.")
            return found

        def expand(key: str, entries: tuple[AnyEntry, ...]) -> tuple[AnyEntry, ...]:
            return tuple(
                entry.model_copy(update={"column": column, "columns": ()})
                for entry in entries
                for pattern in entry.sources
                for column in matches(key, pattern)
            )

        keys = ("categorical", "numeric", "multi_hot")
        features = self.model_copy(update={key: expand(key, getattr(self, key)) for key in keys})
        names = features.names
        if self.history and self.history.column not in [entry.name for entry in features.categorical]:
            raise RecSparkError(f"features.history names {self.history.column!r}, which is not a categorical feature.")
        if repeated := sorted({name for name in names if names.count(name) > 1}):
            raise RecSparkError(
                f"features names {listing(repeated)} more than once. To embed a numeric column too, give it `buckets`."
            )
        return features
