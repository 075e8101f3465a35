"""The features as fitted on the training split. This and the vocabulary are all the state that the encoder has."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import ClassVar, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.config.features import Categorical, Cross, History, MultiHot, Text
from rec_spark.errors import RecSparkError
from rec_spark.features import histories, keys
from rec_spark.features.event_kinds import EventKinds
from rec_spark.features.fitted_candidates import FittedCandidates
from rec_spark.features.fitted_counts import FittedCount
from rec_spark.features.vocabulary import FIRST_INDEX
from rec_spark.records import Document, Record
from rec_spark.tasks.several_labels import FittedLabel

Columns = Mapping[str, pa.Array]
IdKind = Literal["categorical", "cross", "multi_hot", "buckets", "vector"]

ROWS_PER_FREQUENT_ID = 100
"""A feature's ids are rare if they have fewer training rows than this on average."""
FILE_NAME = "features.json"
# Larger magnitudes are clipped to this, so that their moments stay finite.
LARGEST_NUMBER = float(np.finfo(np.float32).max)
MISSING_NUMBERS = ("", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "\\n", "-", "?")


class HistoryRule(Record):
    """How a history is formed. It is stored with the model, so training and every kind of inference agree."""

    length: int
    min_label: float | None = None
    """Only rows with at least this label are events. With implicit feedback every row is one."""
    keeps_own_item: bool = False
    """Whether a row's history may hold the row's own item, as it may with `data.repeats`."""
    user: str | None = None
    """For a sequence model, the column of the user, which is no feature. Its events of one instant have an order."""
    counts_as_seen: bool = False
    """Whether the items of a request's history are left out of its top items."""
    where: str | None = None
    by: str | None = None
    """The column of the user whose history it is."""
    label: str | None = None
    """The column that `min_label` is compared with."""
    ties_in_source_order: bool = False
    """Whether events of one instant keep the order of their file, where the raw table records that."""


class RequestContract(Record):
    """Holds a request to the conditions under which the model was measured.

    The request must bring the histories, counts and sources' ranks that the model does not carry, and nothing that
    would have no effect.
    """

    needs_seen: bool
    """Whether lists were measured without the items that the query had had, as they are with no `data.repeats`."""


class Positions(Record):
    """The places at which rows were shown. Each has an effect on the label's logit, which is 0 for the first."""

    MAX_COUNT: ClassVar[int] = 100

    column: str
    first: int
    count: int
    """The places after this many share the last one's effect."""

    def indices(self, values: np.ndarray) -> np.ndarray:
        return np.clip(np.nan_to_num(values) - self.first, 0, self.count - 1).astype(np.int64)


class Turnover(Record):
    """How many ids a fit has given a row, and how many of its parent's have given theirs up."""

    added: int
    retired: int


class IdFeature(Record):
    """A feature whose values index the rows of an embedding table."""

    name: str
    kind: IdKind
    columns: tuple[str, ...]
    rows: int
    """The number of rows in its table, including the null row and the unknown row."""
    dim: int | None = None
    hashed: bool = False
    separator: str = "|"
    shares: str | None = None
    """The feature whose vocabulary and table this one uses, as a history uses those of the item id."""
    rule: HistoryRule | None = None
    """Only a history has one. Without it, a history holds every row, and is read as it is given."""
    canonical_columns: tuple[str, ...] = ()
    """The columns whose ids are respelled first. A single id with a vocabulary needs no such step, since it is looked
    up in each of its spellings."""
    parses_lists: bool = False
    """Whether text such as `['folk', 'rock']` is a list, and not one id."""
    is_words: bool = False
    """Whether this multi-hot feature's ids are the words of a text."""
    has_bigrams: bool = False
    """Whether its words in a script with no spaces are the characters and their bigrams."""
    history_item: str | None = None
    """For the attributes or the times of a history's events, the column of their items."""
    length: int = 0
    """For a frozen vector, its number of floats. Its ids then index a store of vectors, and not a table."""
    pretrained: str | None = None
    """The encoder that gives a text its frozen vector."""
    parts: tuple[int, ...] = ()
    """The numbers of the store's shards."""
    turnover: Turnover | None = None
    """If there is one, the vocabulary has each id's count and the time that it was last seen."""
    boundaries: tuple[float, ...] = ()
    null_share: float = 0.0

    @classmethod
    def declared_by(cls, entry: Categorical, *, verbatim: Collection[str] = ()) -> "IdFeature":
        """Return the feature before it is fitted. If its options limit the table's size, `rows` is that limit.

        In the `verbatim` columns, "1.0" and "1" are different ids.
        """
        kind: IdKind = "categorical"
        if isinstance(entry, Cross):
            kind = "cross"
        elif isinstance(entry, MultiHot | Text):
            kind = "multi_hot"
        is_looked_up = kind == "categorical" and not entry.hash_buckets
        return cls(
            name=entry.name,
            kind=kind,
            columns=entry.sources,
            rows=FIRST_INDEX + (entry.hash_buckets or entry.max_size or 0),
            dim=entry.dim,
            hashed=entry.hash_buckets is not None,
            separator=entry.separator if isinstance(entry, MultiHot) else "|",
            canonical_columns=() if is_looked_up else tuple(name for name in entry.sources if name not in verbatim),
            parses_lists=isinstance(entry, MultiHot),
            is_words=isinstance(entry, Text),
            has_bigrams=isinstance(entry, Text),
        )

    @property
    def is_times(self) -> bool:
        return self.history_item is not None and self.shares is None

    @property
    def has_own_table(self) -> bool:
        return not (self.shares or self.is_times or self.kind == "vector")

    def as_history(self, name: str = History.NAME) -> "IdFeature":
        """Return a feature that is a list of this feature's ids, and shares its embedding table."""
        changes = {
            "name": name,
            "columns": (name,),
            "kind": "multi_hot",
            "null_share": 0.0,
            "shares": self.name,
            "canonical_columns": (name,) if self.canonical_columns else (),
        }
        return self.model_copy(update=changes)

    def keys(self, columns: Columns) -> tuple[pa.StringArray, np.ndarray | None]:
        """Return the feature's ids as text and, for a multi-hot feature, how many each row has."""
        if self.is_words:
            words = keys.words(columns[self.name], self.name, with_bigrams=self.has_bigrams)
            return keys.bags(words, self.name, self.separator)
        if self.history_item:
            values, lengths = self.values_of_events(columns)
            return self._respelled(keys.id_text(values, self.name), self.name), lengths
        if self.kind == "multi_hot":
            ids, lengths = keys.bags(columns[self.name], self.name, self.separator, parses_lists=self.parses_lists)
            ids = self._respelled(ids, self.name)
            if self.rule is None or self.shares is None:
                return ids, lengths
            own_items = None if self.rule.keeps_own_item else keys.id_text(columns[self.shares], self.shares)
            return keys.bags(
                keys.last_ids(ids, lengths, self.rule.length, without=own_items), self.name, self.separator
            )
        texts = [self._respelled(keys.id_text(columns[column], column), column) for column in self.columns]
        if self.kind == "cross":
            return keys.crossed(texts), None
        return texts[0], None

    def values_of_events(self, columns: Columns) -> tuple[pa.Array, np.ndarray]:
        """Return an attribute or the time of each event that stays in the history, and how many each row has."""
        assert self.rule is not None
        without = None if self.rule.keeps_own_item else columns[str(self.history_item)]
        history = columns[History.NAME]
        return histories.aligned(columns[self.name], history, name=self.name, length=self.rule.length, without=without)

    def _respelled(self, ids: pa.StringArray, column: str) -> pa.StringArray:
        return keys.canonical(ids) if column in self.canonical_columns else ids


class NumericFeature(Record):
    """A feature that the dense layers read directly, with no embedding."""

    name: str
    low: float = -np.inf
    high: float = np.inf
    log: bool = False
    fill: float = 0.0
    """The replacement for a missing value. It is already clipped and log-transformed."""
    mean: float = 0.0
    deviation: float = 1.0
    bound: float = LARGEST_NUMBER
    """The limit on the result's magnitude. It is far beyond any training value, and stops outliers from overflowing."""
    null_share: float = 0.0
    quantiles: tuple[float, ...] = ()
    """The edges of the bins of its piecewise-linear encoding, as encoded values."""


class FittedFeatures(Document):
    """All the features of one model."""

    ids: tuple[IdFeature, ...]
    numeric: tuple[NumericFeature, ...]
    part_bits: int = 0
    """How many of a hash's leading bits choose its shard of the vocabulary."""
    parts: tuple[int, ...] = ()
    """The numbers of the vocabulary's shards that hold any entry."""
    labels: tuple[FittedLabel, ...] = ()
    """The entries of `labels`, or the one label of a regression."""
    scores_each_label: bool = False
    """Whether each label's prediction is an output of its own, as it is with `labels`."""
    counts: tuple[FittedCount, ...] = ()
    candidates: FittedCandidates | None = None
    contract: RequestContract | None = None
    kinds: EventKinds | None = None
    positions: Positions | None = None

    @property
    def columns(self) -> list[str]:
        """The raw columns that the features read."""
        names = [column for feature in self.ids for column in feature.columns]
        return list(dict.fromkeys(names + [feature.name for feature in self.numeric]))

    @property
    def computed_numbers(self) -> list[str]:
        """The numeric features that no source has: the counts, and the candidates' ranks and scores."""
        counted = [name for count in self.counts for name in count.columns]
        return counted + (self.candidates.columns if self.candidates else [])

    @property
    def count_keys(self) -> list[str]:
        return list(dict.fromkeys(name for count in self.counts for name in count.by))

    def columns_of(self, features: Iterable[str]) -> list[str]:
        """Return the raw columns that the named features read."""
        sources = {feature.name: feature.columns for feature in self.ids}
        if self.history:
            sources |= dict.fromkeys(self.history_columns, tuple(self.history_columns))
        return list(dict.fromkeys(column for name in features for column in sources.get(name, (name,))))

    def with_history(self, history: History, rule: HistoryRule) -> "FittedFeatures":
        """Append the history's items, then its attributes, and last its times."""
        by_name = {feature.name: feature for feature in self.ids}
        beside_items = {"rule": rule, "history_item": history.column}
        ids = [by_name[history.column].as_history().model_copy(update={"rule": rule})]
        for attribute in history.attributes:
            ids.append(by_name[attribute].as_history(History.name_for(attribute)).model_copy(update=beside_items))
        if history.times:
            times = IdFeature(name=History.TIMES, kind="multi_hot", columns=(History.TIMES,), rows=FIRST_INDEX)
            ids.append(times.model_copy(update=beside_items))
        return self.model_copy(update={"ids": (*self.ids, *ids)})

    def columns_of_side(self, features: Sequence[str]) -> list[str]:
        """Return the raw columns of a retriever's side, with its id first. A history stands for its user."""
        history = self.history
        is_sequence = history is not None and features[0] == history.name
        user = history.rule.user if history and history.rule and is_sequence else None
        return [user, *self.columns_of(features)] if user else self.columns_of(features)

    @property
    def history(self) -> IdFeature | None:
        return next((feature for feature in self.ids if feature.shares), None)

    @property
    def history_columns(self) -> list[str]:
        """The history's items, and then any attributes and times. They are computed, and not read from a source."""
        return [feature.name for feature in self.ids if feature.shares or feature.is_times]

    @property
    def list_columns(self) -> list[str]:
        """The columns that may have a list in each row."""
        return [
            feature.name
            for feature in self.ids
            if feature.kind in ("multi_hot", "vector") and not (feature.is_words or feature.pretrained)
        ]


def count_rows(columns: Columns) -> int:
    return len(next(iter(columns.values())))


def numbers(values: pa.Array, column: str) -> np.ndarray:
    """Convert a column to float64, with NaN for null."""
    try:
        if pa.types.is_string(values.type) or pa.types.is_large_string(values.type):
            values = keys.canonical(keys.id_text(values, column))
            values = pc.replace_substring(pc.replace_substring(values, "true", "1"), "false", "0")
        if values.type != pa.float64():
            values = values.cast(pa.float64(), safe=False)
    except (pa.ArrowInvalid, pa.ArrowNotImplementedError) as error:
        raise RecSparkError(f"{column} must hold numbers. {error}.") from None
    return values.to_numpy(zero_copy_only=False)
