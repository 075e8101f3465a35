"""The rows that a view of the past is computed from."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.config.root import LabelledConfig
from rec_spark.features.event_kinds import EventKinds
from rec_spark.lake.clock import tomorrow
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.splits import ROW_HASH
from rec_spark.past.weights import row_weight


@dataclass(frozen=True)
class Events:
    """Rows in which a user met an item. They have `ROW_HASH`, which orders the rows of one instant."""

    frame: DataFrame
    user: str
    item: str
    time: str | None
    weight: Column
    kind: Column | None = None
    """With `data.events`, each event's kind in lower case."""
    target: str = ""

    @classmethod
    def of(cls, rows: DataFrame, config: LabelledConfig, user: str, item: str) -> "Events":
        """Return the rows as events, with the config's weight, and with its time if they have that."""
        time = config.time_column if config.time_column in rows.columns else None
        events = cls(rows, user, item, time, row_weight(config.label))
        if kinds := config.data.events:
            return replace(events, kind=F.lower(F.trim(as_text(rows, kinds.column))), target=kinds.target)
        return events

    @property
    def is_target(self) -> Column:
        """Whether an event is of the kind that counts as a success, and that a list does not repeat."""
        return F.lit(True) if self.kind is None else self.kind == self.target

    @property
    def targets(self) -> "Events":
        return self if self.kind is None else self.where(self.is_target)

    def weighted_by(self, kinds: EventKinds | None) -> "Events":
        """Multiply each event's weight by what its kind is worth."""
        if kinds is None or self.kind is None:
            return self
        worth = F.lit(min(kinds.weights.values()))
        for name, weight in kinds.weights.items():
            worth = F.when(self.kind == name, weight).otherwise(worth)
        return replace(self, weight=self.weight * worth)

    def where(self, condition: Column) -> "Events":
        return replace(self, frame=self.frame.where(condition))

    def up_to(self, micros: int) -> "Events":
        return self.where(F.unix_micros(column(str(self.time))) <= micros)

    @property
    def user_text(self) -> Column:
        return as_text(self.frame, self.user)

    @property
    def item_text(self) -> Column:
        return as_text(self.frame, self.item)

    @property
    def seconds(self) -> Column:
        """Each event's time, in seconds since 1970."""
        return F.unix_micros(column(str(self.time))) / 1e6


def cutoff_before(events: Events, micros: int) -> int:
    """Return the time of the newest event before a microsecond. If there is none, it is that of the oldest event."""
    time = F.unix_micros(column(str(events.time)))
    newest = F.max(F.when(time < min(micros, tomorrow()), time))
    return events.frame.agg(F.coalesce(newest, F.min(time), F.lit(0))).collect()[0][0]


def latest(columns: Sequence[str], *, time: str | None, among: Column | None = None) -> list[Column]:
    """Return aggregates that take each of `columns` from a group's latest row, of the rows for which `among` holds.

    The row hash breaks ties, and picks the row if there is no `time`.
    """
    order = F.struct(column(time), ROW_HASH) if time else F.struct(ROW_HASH)
    if among is not None:
        order = F.when(among, order)
    return [F.max_by(column(name), order).alias(name) for name in columns]
