"""A two-stage model: sources that generate candidates, retrievers among them, and a ranker that orders those."""

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.config.data import seconds
from rec_spark.datasets.splitting import SplitRows, split_rows
from rec_spark.errors import RecSparkError
from rec_spark.family import ListRequest
from rec_spark.lake.joins import SideTable
from rec_spark.lake.splits import LIST_HASH
from rec_spark.past.history import HistoryView
from rec_spark.recommenders.encoding import Target
from rec_spark.recommenders.evaluation.held_out import HeldOut, Models
from rec_spark.recommenders.evaluation.lists import ListTask, measure_top_k
from rec_spark.recommenders.fitting.model_inputs import Fitting
from rec_spark.recommenders.preparation import FittedRows, write_prepared
from rec_spark.recommenders.ranking import Ranking
from rec_spark.recommenders.retrieval.kind import Retrieval
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.recommenders.two_stage.candidate_generation import GRADE, TAKEN_GRADE, Stages
from rec_spark.recommenders.two_stage.cutoffs import choose_cutoffs, retriever_contexts, split_with_test_horizon
from rec_spark.recommenders.two_stage.evaluation import ProposedLists
from rec_spark.recommenders.two_stage.inference import TwoStageInference
from rec_spark.recommenders.two_stage.training_lists import training_lists
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.reader import Source
from rec_spark.tasks.task import LABEL, LabelStatistics
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import EvaluationResults, IngestManifest, PreparedData, SplitParameters


class TwoStage(Ranking):
    def initial_split(self, ingested: IngestManifest) -> SplitParameters:
        return split_with_test_horizon(self.context, self.config, ingested)

    def earlier_models(self, ingested: IngestManifest, split: SplitParameters) -> list[Context]:
        context, config = self.context, self.config
        if not config.retriever_configs:
            return []
        cutoffs = choose_cutoffs(config, split_rows(context, config, ingested, split))
        times = (*cutoffs.training, cutoffs.last)
        return [part for cutoff in times for part in retriever_contexts(context, config, ingested, cutoff)]

    def prepare(self, fitting: Fitting, events: SplitRows) -> PreparedData:
        kinds = fitting.kinds(events)
        declared, counts = self.config.features_among(events.columns), fitting.counts(events, (), kinds)
        rule = fitting.history_rule()
        history = HistoryView.declared(declared.history, rule) if declared.history and rule else None
        lists, stages = training_lists(fitting, events, counts=counts, history=history, kinds=kinds)
        totals = lists.in_split("train").agg(F.count("*"), F.count_distinct(LIST_HASH), F.avg(GRADE))
        row_count, list_count, mean_grade = totals.collect()[0]
        max_rows = 2 * row_count
        features, _ = fitting.features(lists, declared, counts=counts, candidates=stages.candidates, max_rows=max_rows)
        features = features.model_copy(update={"kinds": kinds})
        label = LabelStatistics(mean=mean_grade, top=TAKEN_GRADE, list_length=row_count / list_count)
        fitted = FittedRows(
            lists, fitting.store(features, declared), label, {LABEL: Target(GRADE)}, row_count, F.lit(1.0)
        )
        changes = {
            "rows": events.sizes() | {"train": row_count},
            "retrievers": tuple(retriever.bundle for retriever in stages.retrievers),
        }
        return write_prepared(fitting, fitted, max_rows=max_rows).model_copy(update=changes)

    def measure(self, held_out: HeldOut, models: Models, models_kind: Ranking) -> EvaluationResults:
        assert self.config.candidates is not None
        task = ListTask(held_out.ingested.rows, horizon=seconds(self.config.candidates.horizon))
        return models_kind.measure_lists(held_out, models, task)

    def measure_scores(self, held_out: HeldOut, models: Models) -> EvaluationResults:
        raise RecSparkError("it has two stages, and this model scores single rows")

    def measure_lists(self, held_out: HeldOut, models: Models, task: ListTask) -> EvaluationResults:
        return measure_top_k(held_out, models, task, ProposedLists.of)

    def with_past(self, model: StoredRecommender, folder: str) -> tuple[StoredRecommender, list[SideTable]]:
        with_seen = not Stages.of(model).candidates.repeats
        generator = TwoStageInference(self.context, model).generator(folder, with_seen=with_seen)
        stage = generator.stage
        return model.with_folders(proposals=stage.proposals, retrievers=stage.retrievers), list(generator.known_tables)

    def tables_to_score(self, model: StoredRecommender, source: Source, runtime: Runtime) -> list[SideTable]:
        return TwoStageInference(self.context, model).tables_to_score(source, runtime)

    def recommend(self, model: StoredRecommender, request: ListRequest) -> DataFrame:
        return TwoStageInference(self.context, model).recommend(request)

    def similar(self, model: StoredRecommender, request: ListRequest) -> DataFrame:
        if model.retrievers:
            return Retrieval(self.context, self.config).similar(model.retrievers[0], request)
        return TwoStageInference(self.context, model).neighbours(request)

    def vectors(
        self, model: StoredRecommender, side: str, rows: "str | DataFrame | None", runtime: Runtime
    ) -> DataFrame:
        raise RecSparkError(
            "A two-stage model's ranker scores whole pairs, so it has no vectors. Use `recommend` or `score`."
        )
