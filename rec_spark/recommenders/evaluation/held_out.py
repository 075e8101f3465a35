"""The held-out split on which models are measured, as each model reads it."""

from collections.abc import Mapping
from dataclasses import dataclass, field

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.config.columns import RequiredColumn
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.splitting import SplitRows, split_rows
from rec_spark.errors import RecSparkError
from rec_spark.lake.columns import column
from rec_spark.lake.splits import SPLIT
from rec_spark.past.history import with_history
from rec_spark.recommenders.evaluation.breakdowns import Breakdown, with_breakdowns
from rec_spark.recommenders.point_in_time import with_counts
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.sources.parsing import require
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, PrepareManifest
from rec_spark.workspace.omissions import Omissions

BREAKDOWNS, IMPORTANCES = "the breakdowns", "the importances"
Models = Mapping[str, StoredRecommender]
"""Models that read the same columns, by their names among the results. The details are of the first."""


@dataclass(frozen=True)
class HeldOut:
    context: Context
    config: RecommenderConfig
    ingested: IngestManifest
    prepared: PrepareManifest
    split_name: str
    scratch: str
    is_brief: bool = False
    """Whether only the models' own metrics are wanted, as in the gate."""
    has_one_step: bool = False
    """Whether one list is judged on all the events, since a model that is compared cannot be replayed."""
    omissions: Omissions = field(default_factory=Omissions)

    def all_rows(self, model: StoredRecommender) -> SplitRows:
        """Return the rows of every split, with the model's columns, which the config need not name."""
        columns = model.event_columns
        if (model.history or model.features.counts) and not self.config.time_column:
            raise RecSparkError("its history or its counts need data.time")
        if model.history:
            columns.append(RequiredColumn(model.history.user, "id", "features.history.by"))
        also = columns + self._breakdown_columns + model.conditions
        rows = split_rows(self.context, self.config, self.ingested, self.prepared.split, also=also)
        require(rows.frame, columns, source="the data")
        return rows

    def with_past(self, rows: SplitRows, model: StoredRecommender) -> DataFrame:
        """Return the held-out rows with their histories and counts, to which they themselves never add."""
        time, counts = str(self.config.time_column), model.features.counts
        earlier_splits = {"train", "validation"} - {self.split_name}
        frame = with_history(rows.frame, model.history, time=time) if model.history else rows.frame
        held_out = frame.where(F.col(SPLIT) == self.split_name)
        if not counts:
            return held_out
        counted_columns = {
            time,
            SPLIT,
            *model.features.count_keys,
            *(label.column for each in counts for label in each.labels),
        }
        events = rows.in_split(*earlier_splits).select(*map(column, sorted(counted_columns)))
        both = rows.with_frame(held_out.unionByName(events, allowMissingColumns=True))
        scratch = f"{self.scratch}/counts"
        return with_counts(both, counts, scratch, time=time, event_splits=earlier_splits, only=self.split_name).frame

    def with_breakdowns(
        self, held_out: DataFrame, rows: SplitRows, user: str | None, item: str | None
    ) -> tuple[DataFrame, list[Breakdown]]:
        require(held_out, self._breakdown_columns, source="the data")
        return with_breakdowns(held_out, rows.in_split("train"), user=user, item=item, by=self.config.evaluate.by)

    @property
    def _breakdown_columns(self) -> list[RequiredColumn]:
        return [] if self.is_brief else [RequiredColumn(name, "id", "evaluate.by") for name in self.config.evaluate.by]
