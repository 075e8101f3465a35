"""What the events tell of each id, as side tables. Spark joins them to rows, and a registered model can carry them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.config.features import History
from rec_spark.features.fitted_counts import FittedCount
from rec_spark.lake.columns import column
from rec_spark.lake.joins import SideTable
from rec_spark.past.counts import counts_at
from rec_spark.past.events import Events, latest
from rec_spark.past.history import HistoryView
from rec_spark.past.profiles import user_profiles
from rec_spark.serving.runtime import SEEN
from rec_spark.workspace.manifests import IngestManifest


@dataclass(frozen=True)
class Known:
    events: Events
    ingested: IngestManifest

    def table(self, frame: DataFrame, key: Sequence[str], holds_ids_of: dict[str, str] | None = None) -> SideTable:
        spelling = self.ingested.any_spelling(key)
        return SideTable("the ingested rows", frame, key, spelling, is_computed=True, holds_ids_of=holds_ids_of or {})

    def counts(self, counts: Sequence[FittedCount], *, end: int) -> list[SideTable]:
        time = str(self.events.time)
        return [self.table(counts_at(self.events.frame, count, time=time, end=end), count.by) for count in counts]

    def profiles(self, features: Sequence[str], history: HistoryView | None, *, with_seen: bool) -> SideTable:
        """Return each user's latest `features`, and any history and seen items."""
        item = self.events.item
        profiles = user_profiles(self.events, features, history=history)
        holds_ids_of = {SEEN: item} if with_seen else {}
        if history:
            holds_ids_of |= {History.NAME: item} | {History.name_for(name): name for name in history.attributes}
        return self.table(profiles if with_seen else profiles.drop(SEEN), [self.events.user], holds_ids_of)

    def latest_of(self, key: str, names: Sequence[str]) -> SideTable:
        rows = self.events.frame.where(column(key).isNotNull()).groupBy(column(key))
        return self.table(
            rows.agg(F.count("*").alias("_rec_spark_events"), *latest(names, time=self.events.time)).drop(
                "_rec_spark_events"
            ),
            [key],
        )


def with_prefix(table: SideTable, prefix: str) -> SideTable:
    """Rename the columns other than the key."""
    names = [name if name in table.key else prefix + name for name in table.frame.columns]
    holds_ids_of = {prefix + name: ids for name, ids in table.holds_ids_of.items()}
    return replace(table, frame=table.frame.toDF(*names), holds_ids_of=holds_ids_of)
