"""What is known at a point in time: the events up to it, the side tables as of it, and the views of the two.

Training's cut-offs, `evaluate`, `score`, `recommend` and `serving.carry` all read the past through this class. Each
view is a side table, which Spark joins to rows, and which a registered model can carry.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.config.columns import Condition, RequiredColumn
from rec_spark.config.features import History
from rec_spark.config.root import LabelledConfig
from rec_spark.datasets.inference_inputs import EVENT_TIME, production_rows
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.splitting import SplitRows
from rec_spark.features.fitted_counts import FittedCount
from rec_spark.lake.clock import newest_micros
from rec_spark.lake.columns import column
from rec_spark.lake.ids import with_ids_respelled
from rec_spark.lake.joins import SideTable
from rec_spark.past.counts import counts_at, counts_before
from rec_spark.past.events import Events, cutoff_before, latest
from rec_spark.past.history import HistoryView, histories_before
from rec_spark.past.period_counts import with_count_fields, write_counted
from rec_spark.past.profiles import user_profiles
from rec_spark.serving.runtime import SEEN
from rec_spark.sources.parsing import require
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest


@dataclass(frozen=True)
class PointInTime:
    events: Events
    ingested: IngestManifest
    side_tables: Sequence[SideTable] = ()
    """The tables of `data.joins`, with all their history."""
    candidate_tables: Mapping[str, SideTable] = field(default_factory=dict)
    """The user's own tables of candidates, by their sources' names."""
    cutoff: int | None = None
    """The last microsecond whose events are known. With None, all are."""
    tables_before: int | None = None
    """The user's tables are read as they were before this microsecond, or with None as they are now."""

    @classmethod
    def now(
        cls, context: Context, user: str, item: str, columns: list[RequiredColumn], *, newest: bool = False
    ) -> "PointInTime":
        """Return all the ingested events, with these columns. With `newest`, the joined ones have today's values."""
        assert isinstance(context.config, LabelledConfig)
        rows = production_rows(context, columns, newest=newest)
        require(rows, [each for each in columns if not isinstance(each, Condition)], source="data.source")
        return cls(Events.of(rows, context.config, user, item), context.ingested_for_inference())

    @classmethod
    def as_ingested(cls, tables: IngestedTables, events: Events, columns: list[RequiredColumn]) -> "PointInTime":
        """Return some events with the ingested copies of the user's tables, as training and `evaluate` read them."""
        return cls(events, tables.ingested, tables.typed_side_tables(columns), tables.proposal_tables())

    def at(self, cutoff: int) -> "PointInTime":
        """Go back to a microsecond. What happened in it is known."""
        return replace(self, events=self.events.up_to(cutoff), cutoff=cutoff, tables_before=cutoff + 1)

    def before(self, micros: int | None) -> "PointInTime":
        """Go back to the newest event before a microsecond. With None, stay at the present."""
        if micros is None:
            return self
        return replace(self.at(cutoff_before(self.events, micros)), tables_before=micros)

    @cached_property
    def end(self) -> int:
        """The microsecond as of which events are counted."""
        return newest_micros(self.events.frame, str(self.events.time)) if self.cutoff is None else self.cutoff

    def current_side_tables(self) -> list[SideTable]:
        return [table.before(self.tables_before) for table in self.side_tables]

    def table(self, frame: DataFrame, key: Sequence[str], holds_ids_of: dict[str, str] | None = None) -> SideTable:
        spelling = self.ingested.any_spelling(key)
        return SideTable("the ingested rows", frame, key, spelling, is_computed=True, holds_ids_of=holds_ids_of or {})

    def counts(self, counts: Sequence[FittedCount]) -> list[SideTable]:
        frame, time = self.events.frame, str(self.events.time)
        return [self.table(counts_at(frame, count, time=time, end=self.end), count.by) for count in counts]

    def profiles(self, features: Sequence[str], history: HistoryView | None, *, with_seen: bool) -> SideTable:
        """Return each user's latest `features`, and any history and seen items."""
        item = self.events.item
        profiles = user_profiles(self.events, features, history=history)
        holds_ids_of = {SEEN: item} if with_seen else {}
        if history:
            holds_ids_of |= {History.NAME: item} | {History.name_for(name): name for name in history.attributes}
        return self.table(profiles if with_seen else profiles.drop(SEEN), [self.events.user], holds_ids_of)

    def latest_of(self, key: str, names: Sequence[str]) -> SideTable:
        """Return the values in the latest event of each id in the column `key`."""
        rows = self.events.frame.where(column(key).isNotNull()).groupBy(column(key))
        values = rows.agg(F.count("*").alias("_rec_spark_events"), *latest(names, time=self.events.time))
        return self.table(values.drop("_rec_spark_events"), [key])

    def before_each(
        self, rows: DataFrame, counts: Sequence[FittedCount], history: HistoryView | None
    ) -> list[SideTable]:
        """Return the counts and the history that each of the rows had before its own `EVENT_TIME`."""
        events, time = self.events.frame, str(self.events.time)
        tables = [
            self.table(counts_before(rows, events, count, time=time, at=EVENT_TIME), [*count.by, EVENT_TIME])
            for count in counts
        ]
        if history:
            histories = histories_before(rows, events, history, time=time, at=EVENT_TIME)
            tables.append(self.table(histories, [history.user, EVENT_TIME]))
        return tables

    def respelled(self, rows: DataFrame, names: Sequence[str]) -> DataFrame:
        """Spell some ids as the events do."""
        return with_ids_respelled(rows, dict.fromkeys(self.ingested.any_spelling(names), "integer"))


def with_counts(
    rows: SplitRows,
    counts: Sequence[FittedCount],
    scratch: str,
    *,
    time: str,
    event_splits: Collection[str] = ("train",),
    only: str | None = None,
) -> SplitRows:
    """Give the rows, or those of one split, their counts over the events of some splits before their periods."""
    newest = newest_micros(rows.in_split(*event_splits), time)
    in_tasks = rows.in_tasks(rows.frame.columns)
    files = write_counted(in_tasks, counts, scratch, time=time, newest=newest, event_splits=event_splits, only=only)
    return rows.in_files(files, with_count_fields(rows.frame.schema, counts))
