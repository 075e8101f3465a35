"""Measuring a two-stage model: its final lists, each source's own, and how much of what was wanted they propose."""

from dataclasses import dataclass
from functools import partial

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.features.fitted_candidates import FittedSource
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.parquet import materialized
from rec_spark.lake.splits import LIST_HASH, SPLIT
from rec_spark.metrics.definitions import CANDIDATE_RECALL
from rec_spark.recommenders.encoding import Target
from rec_spark.recommenders.evaluation.held_out import IMPORTANCES, Models
from rec_spark.recommenders.evaluation.importance import permutation_importance
from rec_spark.recommenders.evaluation.lists import Baselines, ModelLists
from rec_spark.recommenders.evaluation.problem import ListProblem, as_lists
from rec_spark.recommenders.evaluation.row_metrics import GroundTruth
from rec_spark.recommenders.evaluation.targets import end_of
from rec_spark.recommenders.point_in_time import PointInTime
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.recommenders.two_stage.candidate_generation import GRADE, Stages, with_later_items
from rec_spark.recommenders.two_stage.second_stage import ranked
from rec_spark.serving.runtime import Runtime
from rec_spark.tasks.task import ScoringTask
from rec_spark.workspace.manifests import EvaluationResults


@dataclass(frozen=True, kw_only=True)
class ProposedLists(ModelLists):
    problem: ListProblem
    model: StoredRecommender
    pairs: DataFrame
    """Each user's candidates, with their features."""

    @classmethod
    def of(cls, problem: ListProblem, models: Models) -> "ProposedLists":
        held_out, earlier, model = problem.held_out, problem.earlier, next(iter(models.values()))
        stages = Stages.of(model)
        cutoff = end_of(earlier.frame, str(earlier.time), held_out.prepared.split, held_out.split_name)
        past = PointInTime.as_ingested(problem.tables, earlier, model.event_columns).at(cutoff)
        generator = stages.generator(past, f"{held_out.scratch}/known", with_seen=not stages.candidates.repeats)
        later = problem.events.where(F.col(SPLIT) == held_out.split_name)
        queries = with_later_items(problem.users.select(column(model.user)), later)
        proposed = generator.proposed(queries, model.features.columns, Runtime())
        pairs = materialized(proposed, f"{held_out.scratch}/proposed")
        lists = {
            name: as_lists(ranked(pairs, each, generator.stage, Runtime(), top=problem.top), model.user, model.item)
            for name, each in models.items()
        }
        return cls(lists, problem=problem, model=model, pairs=pairs)

    def baselines(self) -> Baselines:
        """Each source's own lists are a baseline."""
        user, item = self.model.user, self.model.item

        def lists_of(source: FittedSource) -> DataFrame:
            rank = column(source.columns[0])
            best = self.pairs.where(rank <= self.problem.top)
            return as_lists(best.select(column(user), column(item), rank.cast("int").alias("rank")), user, item)

        return {_method(source): partial(lists_of, source) for source in self._sources}

    def explained(self, results: EvaluationResults) -> EvaluationResults:
        held_out = self.problem.held_out
        with held_out.omissions.optional("the candidates' recall"):
            results = results.with_metrics(self._recalls())
        if not held_out.is_brief:
            with held_out.omissions.optional(IMPORTANCES):
                results = results.model_copy(update={"importances": self._importances()})
        return results

    @property
    def _sources(self) -> tuple[FittedSource, ...]:
        return Stages.of(self.model).candidates.sources

    def _recalls(self) -> dict[str, dict[str, float]]:
        """Return the mean share of a user's targets that each source proposes. A model has that of all together."""
        flags = [F.lit(True), *(column(source.columns[0]).isNotNull() for source in self._sources)]
        names = [f"proposed{index}" for index in range(len(flags))]
        pairs = self.pairs.select(as_text(self.pairs, self.model.user), column(self.model.item), *flags)
        joined = self.problem.targets.join(pairs.toDF("user", "item", *names), ["user", "item"], "left")
        by_user = joined.groupBy("user").agg(*((F.count_if(name) / F.count("*")).alias(name) for name in names))
        together, *alone = by_user.agg(*map(F.avg, names)).collect()[0]
        recalls = dict.fromkeys(self.lists, together) | dict(zip(map(_method, self._sources), alone, strict=True))
        return {method: {CANDIDATE_RECALL.name: recall} for method, recall in recalls.items()}

    def _importances(self) -> dict[str, float]:
        held_out = self.problem.held_out
        task = held_out.config.task
        assert isinstance(task, ScoringTask)
        truth = GroundTruth([Target(GRADE)], None, task, held_out.prepared.label, LIST_HASH)
        graded = self.pairs.where(F.col(GRADE).isNotNull())
        return permutation_importance(graded, self.model, truth, row_count=max(self.pairs.count(), 1))


def _method(source: FittedSource) -> str:
    return f"{source.name}_alone"
