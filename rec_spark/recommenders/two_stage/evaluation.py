"""Measuring a two-stage model: its final lists, each source's own, and how much of what was wanted they propose."""

from collections import defaultdict
from dataclasses import dataclass
from functools import partial, reduce

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.features.fitted_candidates import FittedSource
from rec_spark.lake.columns import column
from rec_spark.lake.joins import SideTable
from rec_spark.lake.parquet import materialized
from rec_spark.lake.splits import LIST_HASH, SPLIT
from rec_spark.members.replay import STEP
from rec_spark.metrics.definitions import CANDIDATE_RECALL
from rec_spark.recommenders.encoding import Target
from rec_spark.recommenders.evaluation.held_out import IMPORTANCES, Models
from rec_spark.recommenders.evaluation.importance import permutation_importance
from rec_spark.recommenders.evaluation.lists import Baselines, ModelLists
from rec_spark.recommenders.evaluation.problem import QUERY_KEY, ListProblem, as_lists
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
    """Each query's candidates, with their features and its `QUERY_KEY`."""

    @classmethod
    def of(cls, problem: ListProblem, models: Models) -> "ProposedLists":
        model, steps = next(iter(models.values())), problem.steps
        held_out, earlier, stages = problem.held_out, problem.earlier, Stages.of(model)
        start = end_of(earlier.frame, str(earlier.time), held_out.prepared.split, held_out.split_name)
        is_held_out = F.col(SPLIT) == held_out.split_name
        step_of_event = steps.of(problem.events, is_held_out)
        known = problem.events.where(F.col(SPLIT).isin("train", "validation") | is_held_out)
        all_pairs, lists = [], defaultdict(list)
        for step in sorted(row[STEP] for row in problem.queries.select(STEP).distinct().collect()):
            past = PointInTime.as_ingested(problem.tables, known.where(step_of_event < step), model.event_columns)
            past = past.at(start if step == 1 else steps.start + (step - 1) * steps.length - 1)
            folder = f"{held_out.scratch}/step-{step}"
            generator = stages.generator(past, folder, with_seen=not stages.candidates.repeats)
            queries = problem.queries.where(F.col(STEP) == step).select(column(model.user), QUERY_KEY)
            graded = with_later_items(queries.drop(QUERY_KEY), problem.events.where(step_of_event == step))
            pairs = materialized(generator.proposed(graded, model.features.columns, Runtime()), f"{folder}/proposed")
            keys = SideTable("the queries", queries, [model.user])
            all_pairs.append(keys.joined_to(pairs, [QUERY_KEY]))
            for name, each in models.items():
                best = ranked(pairs, each, generator.stage, Runtime(), top=problem.top)
                lists[name].append(as_lists(keys.joined_to(best, [QUERY_KEY]), QUERY_KEY, model.item))
        return cls(
            {name: reduce(DataFrame.unionByName, parts) for name, parts in lists.items()},
            problem=problem,
            model=model,
            pairs=reduce(DataFrame.unionByName, all_pairs),
        )

    def baselines(self) -> Baselines:
        """Each source's own lists are a baseline."""
        item = self.model.item

        def lists_of(source: FittedSource) -> DataFrame:
            rank = column(source.columns[0])
            best = self.pairs.where(rank <= self.problem.top)
            return as_lists(best.select(QUERY_KEY, column(item), rank.cast("int").alias("rank")), QUERY_KEY, item)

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
        pairs = self.pairs.select(QUERY_KEY, column(self.model.item), *flags)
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
