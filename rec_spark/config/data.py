"""The `data`, `label` and `split` sections: which rows there are, and what is learned from them."""

import codecs
import math
import re
from datetime import date
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, field_validator, model_validator

from rec_spark.config.section import Section, as_list
from rec_spark.records import added

Format = Literal["csv", "parquet", "json", "delta", "table", "criteo", "movielens", "svmlight"]
Share = Annotated[float, Field(ge=0, le=1)]

SPLITS = ("train", "validation", "test")
_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}


def seconds(duration: int | str) -> int:
    """The length of a duration such as `12h` or `60d`."""
    if duration == 0:
        return 0
    match = re.fullmatch(r"(\d+) ?([smhdw])", str(duration))
    if not match:
        raise ValueError(f"{duration!r} is not a duration. Write a number and one of s, m, h, d, w, such as 7d")
    return int(match[1]) * _SECONDS[match[2]]


class ReadOptions(Section):
    """How a source is read."""

    format: Format | None = None
    """Needed only where the source's name does not tell."""
    member: str | None = None
    """The file to read from a zip archive that holds several."""
    version: NonNegativeInt | None = None
    """The version of a Delta source. By default the latest."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """What parts the fields of a text file. By default the one of `,`, tab, `;`, `|` and `::` that the header uses."""
    header: bool | None = None
    """Whether a text file has a header. By default it has, unless `columns` is given."""
    columns: tuple[str, ...] | None = None
    """The names of a text file's columns, in order."""
    encoding: str = "utf-8"
    """The encoding of a text file."""
    quote: Annotated[str, Field(max_length=1)] = '"'
    """What encloses a field of a text file. Empty for no quoting."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of a text file. By default the one that its first rows use."""
    time_format: str | None = None
    """A Spark datetime pattern, such as `d/M/yyyy`, for times that could be read in two ways."""

    @field_validator("encoding")
    @classmethod
    def _known_encoding(cls, encoding: str) -> str:
        try:
            return codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding. Common ones are utf-8, cp1252 and utf-16") from None

    @field_validator("separator")
    @classmethod
    def _typed_tab(cls, separator: str | None) -> str | None:
        return "\t" if separator in ("\\t", "tab") else separator

    @model_validator(mode="after")
    def _columns_have_names(self) -> Self:
        if self.header is False and not self.columns and self.format not in ("criteo", "movielens"):
            raise ValueError("a file with no header needs `columns`, to name its fields")
        return self


class Join(ReadOptions):
    """A side table, such as the users' or the items', whose columns can be features."""

    source: str
    """A file, folder, glob, URL, Delta path or table, with one row for each key."""
    key: Annotated[tuple[str, ...], BeforeValidator(as_list), Field(min_length=1)]
    """The column, or the columns, that it shares with `data.source`."""


class Data(ReadOptions):
    """Where the rows come from, and which of them are used."""

    # These choose among rows that are ingested already.
    PERIOD: ClassVar[set[str]] = {"window", "as_of"}

    source: str | None = None
    """A file, folder, glob, URL, Delta path or `catalog.schema.table`. Optional where a DataFrame is passed."""
    validation: str | None = None
    """A source of validation rows, read like `source`. The split then takes none from `source`."""
    test: str | None = None
    """A source of test rows, likewise."""
    joins: tuple[Join, ...] = ()
    """Side tables, joined in training and again in `score` and `recommend`."""
    time: str | None = None
    """The column with each row's time. Where one is needed, it is `timestamp` by default."""
    window: str | None = None
    """Use only the rows of this last stretch, such as `60d`. It ends with `as_of`, or else at the newest row."""
    as_of: date | None = None
    """Use no row later than this day. `--as-of` sets it."""
    where: str | None = None
    """A Spark SQL condition on the source's own columns, which rows must meet."""
    sample: Annotated[float, Field(gt=0, le=1)] | None = None
    """The share of rows, of lists or of series to keep, chosen by a hash."""
    limit: PositiveInt | None = None
    """The most rows to read from each source."""
    max_rejected: Share = 0.01
    """The share of rows that may be unreadable. More fails the stage."""

    @field_validator("window")
    @classmethod
    def _some_time(cls, window: str | None) -> str | None:
        if window is not None and not seconds(window):
            raise ValueError("a window must be longer than nothing")
        return window

    @field_validator("as_of", mode="before")
    @classmethod
    def _a_day(cls, day: Any) -> Any:
        try:
            return day if day is None or isinstance(day, date) else date.fromisoformat(str(day))
        except ValueError:
            raise ValueError(f"{day!r} is not a day. Write it as 2025-01-31") from None


class Label(Section):
    """What the model learns to predict."""

    column: str | None = None
    """The column with the rating, click, grade or class. Implicit feedback has none."""
    binarize: Literal["mean"] | float | None = None
    """Makes the label 1 at or above this number, and 0 below it. `mean` is the training split's exact mean."""
    weight: str | None = None
    """A column by which each row counts in the loss, the metrics and the baselines. Only the ratios matter. A list
    counts by the mean weight of its rows."""
    group: str | None = None
    """Rows with the same value in this column form one list."""
    relevant: float | None = None
    """For MRR, MAP and grouped AUC, the least label that is relevant. By default any above 0, or, where no
    training label is 0, the training mean."""
    max_list_length: PositiveInt | None = None
    """A longer list is refused. By default 10,000, or 2,000 under the pairwise loss."""


class Split(Section):
    """How rows are shared between training, validation and test."""

    method: Literal["random", "time", "last_n", "column"] = "random"
    """By a hash of the row, by time, by each user's last rows, or as a column says."""
    fractions: tuple[Share, Share, Share] = (0.8, 0.1, 0.1)
    """For `random` and `time`, the shares of training, validation and test."""
    key: Annotated[tuple[str, ...], BeforeValidator(as_list)] = added((), in_format=2)
    """The columns that identify a row, for a random split and for `data.sample`. Rows with the same key stay
    together. By default the first ingest chooses columns, and deals rows that agree in them independently."""
    seed: int = 0
    """Seeds the hash of a random split, and the order of the encoded rows."""
    validation: NonNegativeInt | str | None = None
    """For `time`, a duration such as `1d`, in place of `fractions`. For `last_n`, rows per user; 1 by default."""
    test: NonNegativeInt | str | None = None
    """Likewise for the test split, which comes last."""
    by: str | None = None
    """For `last_n`, the user's column. By default the first of `model.query`, or the first categorical feature."""
    column: str | None = None
    """For `column`, the column that holds `train`, `validation` or `test`."""

    @model_validator(mode="after")
    def _keys_suit_method(self) -> Self:
        if not math.isclose(sum(self.fractions), 1, abs_tol=1e-6) or self.fractions[0] == 0:
            raise ValueError(f"fractions must add up to 1 and leave rows to train on, but are {list(self.fractions)}")
        if (self.method == "column") != (self.column is not None):
            raise ValueError("`method: column` and the key `column` go together")
        if self.by and self.method != "last_n":
            raise ValueError("`by` is for `method: last_n`")
        for size in (self.validation, self.test):
            if size is None:
                continue
            if self.method == "time":
                seconds(size)
            elif self.method != "last_n" or isinstance(size, str):
                raise ValueError("`validation` and `test` are durations for `time`, or numbers of rows for `last_n`")
        return self
