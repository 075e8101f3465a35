"""The `data`, `label` and `split` sections: which rows are read, what is predicted, and which rows are held out."""

import codecs
import math
import re
from datetime import date
from typing import Annotated, Any, ClassVar, Literal
from zoneinfo import available_timezones

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    NonNegativeInt,
    PositiveInt,
    field_validator,
    model_validator,
)
from typing_extensions import Self

from rec_spark.config.section import DefaultRule, Section, as_list
from rec_spark.errors import suggestion
from rec_spark.tasks.several_labels import LabelTask

Format = Literal["csv", "parquet", "json", "delta", "table", "criteo", "movielens", "svmlight"]
TimeUnit = Literal["s", "ms", "us", "ns", "d", "spreadsheet"]
Share = Annotated[float, Field(ge=0, le=1)]

SPLITS = ("train", "validation", "test")
_SECONDS_PER_UNIT = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}


def seconds(duration: int | str) -> int:
    """Return the number of seconds in a duration such as `12h` or `60d`."""
    if duration == 0:
        return 0
    match = re.fullmatch(r"(\d+) ?([smhdw])", str(duration))
    if not match:
        raise ValueError(f"{duration!r} is not a duration. Write a number and one of s, m, h, d, w, such as 7d")
    return int(match[1]) * _SECONDS_PER_UNIT[match[2]]


class ReadOptions(Section):
    """The options for reading a source."""

    format: Format | None = None
    """The format of the source. Set it only if it cannot be inferred from the source's name."""
    member: str | None = None
    """The file to read from a zip archive that holds several files."""
    version: NonNegativeInt | None = None
    """The version of a Delta source to read. By default the latest version is read."""
    separator: Annotated[str, Field(min_length=1)] | None = None
    """The field delimiter of a text file. By default it is detected from the header, among `,`, tab, `;`, `|` and
    `::`."""
    header: bool | None = None
    """Whether a text file starts with a header row. By default it does, unless `columns` is set."""
    columns: tuple[str, ...] | None = None
    """The names of a text file's columns, in order."""
    encoding: str = "utf-8"
    """The character encoding of a text file."""
    quote: Annotated[str, Field(max_length=1)] = '"'
    """The quote character of a text file. An empty string turns quoting off."""
    decimal: Literal[".", ","] | None = None
    """The decimal mark of numbers that are text, `.` or `,`. By default it is detected from a file's first rows."""
    time_format: str | None = None
    """A Spark datetime pattern, such as `d/M/yyyy`, or a `strftime` pattern, such as `%d/%m/%Y`. Set it if the format
    of the times is ambiguous."""
    time_unit: TimeUnit | None = None
    """What a time that is a number counts since 1970: `s`, `ms`, `us`, `ns` or `d` for days. `spreadsheet` is for the
    day numbers of Excel and its like. By default the unit follows from the size of the column's numbers."""
    time_zone: str | None = None
    """The zone of times that name none, and in which days begin, such as `Europe/Berlin`. The default is that of the
    Spark session at the pipeline's first `ingest`, which is UTC in one that rec_spark starts."""

    @field_validator("time_zone")
    @classmethod
    def _check_time_zone(cls, zone: str | None) -> str | None:
        if zone is not None and zone not in (zones := available_timezones()):
            raise ValueError(f"{zone!r} is not a time zone such as UTC or Europe/Berlin.{suggestion(zone, zones)}")
        return zone

    @field_validator("encoding")
    @classmethod
    def _normalize_encoding(cls, encoding: str) -> str:
        try:
            return codecs.lookup(encoding).name.removesuffix("-sig")
        except LookupError:
            raise ValueError(f"{encoding!r} is not an encoding. Common ones are utf-8, cp1252 and utf-16") from None

    @field_validator("separator")
    @classmethod
    def _accept_spelled_out_tab(cls, separator: str | None) -> str | None:
        return "\t" if separator in ("\\t", "tab") else separator

    @model_validator(mode="after")
    def _check_columns_are_named(self) -> Self:
        if self.header is False and not self.columns and self.format not in ("criteo", "movielens"):
            raise ValueError("a file with no header needs `columns`, to name its fields")
        if self.time_format and self.time_unit:
            raise ValueError("give either `time_format` or `time_unit`")
        return self


class Versioned(Section):
    """A table beside the events says how it changes, so that no event is given what was known only later."""

    time: str | None = None
    """The column that says from when each row holds. A key may then have many rows: an event takes the latest from
    before it, and inference takes the newest."""
    static: bool = False
    """Whether the table is the same at all times. In a config with a time, give either this or `time`."""

    @model_validator(mode="after")
    def _check_time_or_static(self) -> Self:
        if self.time and self.static:
            raise ValueError("give either `time` or `static: true`")
        return self

    def require_time_or_static(self, place: str) -> None:
        if not (self.time or self.static):
            raise ValueError(
                f"the rows have a time, so {place} must say how its table changes, or later values could leak into "
                "earlier rows. Give it `time: COLUMN` for the column that says from when each row holds, or "
                "`static: true` if the table never changes"
            )


class Join(Versioned, ReadOptions):
    """A side table, such as a table of users or items, whose columns can be used as features. Its entry also takes the
    reading keys `format`, `member`, `version`, `separator`, `header`, `columns`, `encoding`, `quote`, `decimal`,
    `time_format`, `time_unit` and `time_zone`, and inherits none from `data` but the zone."""

    source: str
    """A file, folder, glob, URL, Delta path or table. It has one row for each key, or with `time` for each key and
    time."""
    key: Annotated[tuple[str, ...], BeforeValidator(as_list), Field(min_length=1)]
    """The join key: the column, or list of columns, that the side table shares with `data.source`."""


def _as_kind(name: Any) -> Any:
    """YAML reads some names as numbers or as truth values."""
    return str(name).strip().lower() if isinstance(name, str | int) else name


KindName = Annotated[str, BeforeValidator(_as_kind)]


class EventOptions(Section):
    """With `data.events`, every kind of event feeds the past, and only the target counts as a success."""

    column: str
    """The column that holds each event's kind, such as `view` or `purchase`. Letter case does not matter."""
    target: KindName
    """The kind to predict."""
    weights: Annotated[dict[KindName, Annotated[float, Field(ge=0)]], DefaultRule("chosen on validation")] = {}
    """What an event of each kind is worth. The target is worth 1, unless it is here."""

    @model_validator(mode="after")
    def _check_target_counts(self) -> Self:
        if self.weights.get(self.target) == 0:
            raise ValueError("the target's weight must be above 0")
        return self


def check_duration(duration: str) -> str:
    if not seconds(duration):
        raise ValueError("a duration must be longer than zero")
    return duration


Duration = Annotated[str, AfterValidator(check_duration)]


class Data(ReadOptions):
    """This section says where the rows come from, and which of them are used."""

    # These keys concern rows that have already been ingested, so a change of them reads no file again.
    AFTER_INGEST: ClassVar[set[str]] = {"window", "as_of", "repeats"}

    source: str | None = None
    """A file, folder, glob, URL, Delta path, `catalog.schema.table` or `kafka://host:port/topic`. It is optional if you
    pass a DataFrame."""
    validation: str | None = None
    """A separate source of validation rows, read with the same options as `source`. If it is set, no validation rows
    are taken from `source`."""
    test: str | None = None
    """A separate source of test rows, read with the same options as `source`. If it is set, no test rows are taken from
    `source`."""
    joins: tuple[Join, ...] = ()
    """A list of side tables, which are joined for training and again by `score` and `recommend`. Each takes its own
    reading options, from `format` to `time_zone`. A side table may also supply the time or the label."""
    time: Annotated[str | None, DefaultRule("`timestamp`, if there is one")] = None
    """The column that holds each row's time. The default applies if another setting needs a time, or if `split` does
    not say how to split."""
    order: str | None = None
    """A column of whole numbers that orders a user's events of one time, such as a line number. Without it, a hash
    shuffles them."""
    list_separator: str | None = None
    """What separates the items, if a row has a list of them as text. By default it is detected. An empty string says
    that each cell is one item."""
    window: str | None = None
    """Use only the rows in a trailing time window of this length, such as `60d`. The window ends with the day `as_of`
    if that is set, and otherwise at the newest row."""
    as_of: date | None = None
    """Ignore the rows that are later than this day. The flag `--as-of` sets this key."""
    where: str | None = None
    """A Spark SQL condition that filters the rows. It can use the source's own columns, and a time or a label that a
    side table supplies."""
    sample: Annotated[float, Field(gt=0, le=1)] | None = None
    """The fraction of the rows to keep, chosen by a hash. Lists and time series are kept or dropped whole."""
    limit: PositiveInt | None = None
    """The maximum number of rows to read from each source."""
    repeats: bool = False
    """Whether a user may want an item again, as in a shop or a music service. If so, the items that a user has had
    count as targets and are recommended. Otherwise they are neither."""
    events: EventOptions | None = None
    """The kind of each event, and the kind to predict."""
    basket: str | None = None
    """The column that groups events into an order or a visit. The model then also learns to `complete` a basket."""
    max_rejected: Share = 0.0
    """The maximum fraction of the rows that may be left out as unreadable, in each source, side table and input. The
    command fails if there are more, and so by default at the first."""

    @field_validator("window")
    @classmethod
    def _check_window(cls, window: str | None) -> str | None:
        if window is not None and not seconds(window):
            raise ValueError("a window must be longer than zero")
        return window

    @field_validator("as_of", mode="before")
    @classmethod
    def _parse_day(cls, day: Any) -> Any:
        if day is None or isinstance(day, date):
            return day
        try:
            return date.fromisoformat(str(day))
        except ValueError:
            raise ValueError(f"{day!r} is not a day. Write it as 2025-01-31") from None


class Label(Section):
    """This section says what the model learns to predict."""

    column: str | None = None
    """The column that holds the rating, click, grade or class. Leave it out for implicit feedback."""
    binarize: Literal["mean"] | float | None = None
    """A threshold that turns the label into 1 at or above it, and 0 below it. `mean` uses the exact mean of the
    training split when the pipeline is first prepared, and keeps it from then on."""
    task: LabelTask = "binary"
    """`regression` predicts the column's number itself, such as a rating. A text classifier has its own tasks."""
    weight: str | None = None
    """The column of sample weights, which apply to the loss, the metrics and the baselines. Only their ratios matter.
    The weight of a list is the mean weight of its rows."""
    group: str | None = None
    """The column that groups rows into lists for ranking. Rows with the same value form one list."""
    position: str | None = None
    """The column of the place at which a row was shown, counted from 0 or from 1. Training learns the effect of the
    place apart from the item's appeal, and a score leaves it out."""
    relevant: float | None = None
    """The lowest label that counts as relevant in MRR, MAP and grouped AUC. By default any label above 0 is relevant.
    If no training label is 0, the default is the mean training label."""
    max_list_length: Annotated[PositiveInt | None, DefaultRule("`10000`, or `2000` under `pairwise`")] = None
    """The maximum number of rows in a list. A longer list is an error."""


class LabelEntry(Section):
    """An entry of `labels` is a column's name, or a mapping with these keys. A row may lack any of the labels."""

    column: str
    """The column that holds the label."""
    task: LabelTask = "binary"
    """`binary` predicts the probability of a 1, and `regression` the number itself."""
    binarize: Literal["mean"] | float | None = None
    """As `label.binarize`."""
    loss_weight: Annotated[float, Field(ge=0)] = 1.0
    """The weight of this label's loss. That of a regression is half the squared error of the standardized label."""
    score_weight: float | None = None
    """The weight of this label's prediction in `score`, which is their sum. If no entry sets one, `score` is the first
    label's prediction."""

    @model_validator(mode="before")
    @classmethod
    def _from_name(cls, settings: Any) -> Any:
        return {"column": settings} if isinstance(settings, str) else settings


class Split(Section):
    """This section says how the rows are divided into the training, validation and test splits."""

    method: Annotated[
        Literal["random", "time", "last_n", "column"], DefaultRule("`time` if the rows have a time, else `random`")
    ] = "random"
    """How rows are assigned to splits. `random` uses a hash of the row, `time` holds out the newest rows, `last_n`
    holds out each user's last rows, and `column` reads the split from a column."""
    fractions: tuple[Share, Share, Share] = (0.8, 0.1, 0.1)
    """The fractions for training, validation and test, with the methods `random` and `time`."""
    key: Annotated[tuple[str, ...], BeforeValidator(as_list)] = ()
    """The columns that identify a row, for a random split and for `data.sample`. Rows with the same key stay together.
    By default the first ingest chooses the columns, and rows that have equal values in them are assigned
    independently."""
    seed: int = 0
    """The seed for the hash of a random split, and for the order of the encoded rows."""
    validation: NonNegativeInt | str | None = None
    """The size of the validation split. With `time`, it is a duration such as `1d`, and replaces `fractions`. With
    `last_n`, it is the number of rows per user, and the default is 1."""
    test: NonNegativeInt | str | None = None
    """The size of the test split, written like `validation`. The test rows come after the validation rows."""
    by: str | None = None
    """The column that identifies the user, with the method `last_n`. The default is the first feature of `model.query`,
    or else the first categorical feature."""
    column: str | None = None
    """The column that holds `train`, `validation` or `test` for each row, with the method `column`."""

    @model_validator(mode="before")
    @classmethod
    def _durations_mean_time(cls, settings: Any) -> Any:
        if isinstance(settings, dict) and any(isinstance(settings.get(key), str) for key in ("validation", "test")):
            return {"method": "time"} | settings
        return settings

    @model_validator(mode="after")
    def _check_keys_suit_method(self) -> Self:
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
