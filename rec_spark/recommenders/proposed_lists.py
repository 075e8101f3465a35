"""Measuring a two-stage model: its final lists, each source's own, and how much of what was wanted they propose."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.bundle.manifest import Bundle, FirstStage
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted_candidates import FittedSource
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.parquet import materialized
from rec_spark.lake.splits import LIST_HASH
from rec_spark.metrics.definitions import CANDIDATE_RECALL
from rec_spark.past.events import Events
from rec_spark.past.history import HistoryView
from rec_spark.recommenders.candidate_lists import GRADE, with_grades
from rec_spark.recommenders.first_stage import at_cutoff
from rec_spark.recommenders.importance import permutation_importance
from rec_spark.recommenders.known import Known
from rec_spark.recommenders.row_metrics import Measured
from rec_spark.recommenders.second_stage import ranked
from rec_spark.recommenders.stored_model import candidates_of, features_of, required_of_events
from rec_spark.recommenders.top_baselines import as_lists
from rec_spark.serving.runtime import Runtime
from rec_spark.tasks.task import LabelStatistics, ScoringTask, Task


@dataclass(frozen=True)
class ProposedLists:
    bundle: Bundle
    stage: FirstStage
    rows: DataFrame
    cutoff: int

    @classmethod
    def of(
        cls,
        tables: IngestedTables,
        bundle: Bundle,
        earlier: Events,
        users: DataFrame,
        *,
        cutoff: int,
        history: HistoryView | None,
        scratch: str,
    ) -> "ProposedLists":
        features, candidates = features_of(bundle), candidates_of(bundle)
        own_tables = tables.proposal_tables()
        if missing := [source.name for source in candidates.of_kind("table") if source.name not in own_tables]:
            raise RecSparkError(f"its table of candidates {missing[0]} is no longer in candidates.from")
        known = at_cutoff(
            Known(earlier, tables.ingested),
            cutoff,
            candidates,
            bundle.retrievers,
            counts=features.counts,
            history=history,
            side_tables=tables.typed_side_tables(required_of_events(bundle)),
            own_tables=own_tables,
            folder=f"{scratch}/known",
            with_seen=not candidates.repeats,
            tables_before=cutoff + 1,
        )
        proposed = known.proposed(users.select(column(candidates.query)), features.columns, Runtime())
        return cls(bundle, known.stage, materialized(proposed, f"{scratch}/proposed"), cutoff)

    def lists(self, bundles: Mapping[str, Bundle], *, top: int) -> dict[str, DataFrame]:
        candidates = candidates_of(self.bundle)
        lists = {name: ranked(self.rows, bundle, self.stage, Runtime(), top=top) for name, bundle in bundles.items()}
        return {name: as_lists(frame, candidates.query, candidates.item) for name, frame in lists.items()}

    def baselines(self, *, top: int) -> dict[str, Callable[[], DataFrame]]:
        """Return a function for each source that makes the source's own lists."""
        candidates = candidates_of(self.bundle)

        def lists_of(source: FittedSource) -> DataFrame:
            rank = column(source.columns[0])
            frame = self.rows.where(rank <= top).select(
                column(candidates.query), column(candidates.item), rank.cast("int").alias("rank")
            )
            return as_lists(frame, candidates.query, candidates.item)

        return {_method(source): partial(lists_of, source) for source in candidates.sources}

    def recalls(self, targets: DataFrame, bundles: Mapping[str, Bundle]) -> dict[str, dict[str, float]]:
        """Return the mean share of a user's targets that each source proposes. A model's is that of their union."""
        candidates = candidates_of(self.bundle)
        flags = [F.lit(True), *(column(source.columns[0]).isNotNull() for source in candidates.sources)]
        names = [f"proposed{index}" for index in range(len(flags))]
        pairs = self.rows.select(as_text(self.rows, candidates.query), column(candidates.item), *flags).toDF(
            "user", "item", *names
        )
        joined = targets.select("user", "item").join(pairs, ["user", "item"], "left")
        by_user = joined.groupBy("user").agg(*((F.count_if(name) / F.count("*")).alias(name) for name in names))
        union, *of_sources = by_user.agg(*map(F.avg, names)).collect()[0]
        recalls = dict.fromkeys(bundles, union) | dict(zip(map(_method, candidates.sources), of_sources, strict=True))
        return {method: {CANDIDATE_RECALL.name: recall} for method, recall in recalls.items()}

    def importances(self, later: Events, task: Task, statistics: LabelStatistics) -> dict[str, float]:
        assert isinstance(task, ScoringTask)
        measured = Measured([F.col(GRADE)], F.lit(1.0), task, statistics, F.col(LIST_HASH))
        return permutation_importance(
            with_grades(self.rows, later, self.cutoff), self.bundle, measured, row_count=max(self.rows.count(), 1)
        )


def _method(source: FittedSource) -> str:
    return f"{source.name}_alone"
