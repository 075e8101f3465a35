"""A retriever, which searches a catalogue of item vectors. One that learns from a label is measured by its scores."""

from collections.abc import Mapping
from dataclasses import replace

from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from rec_spark.datasets.inference_inputs import earliest_event_time, with_event_time
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.splitting import SplitRows
from rec_spark.errors import RecSparkError
from rec_spark.family import ListRequest
from rec_spark.lake import own_tables
from rec_spark.lake.encoded_table import QUERIES, partition_row_groups
from rec_spark.lake.joins import SideTable
from rec_spark.lake.splits import SPLIT
from rec_spark.metrics.top_k import TREND_WEIGHT
from rec_spark.past.events import Events
from rec_spark.past.trend import SHARE, item_shares
from rec_spark.recommenders.evaluation.held_out import HeldOut, Models
from rec_spark.recommenders.evaluation.lists import MAX_ALS_WIDTH, ListTask, ModelLists, measure_top_k
from rec_spark.recommenders.evaluation.problem import ListProblem, as_lists
from rec_spark.recommenders.fitting.model_inputs import Fitting
from rec_spark.recommenders.lists.states import settings_for
from rec_spark.recommenders.lists.top_k import top_k_frame
from rec_spark.recommenders.preparation import FittedRows, fit_rows, with_histories, write_prepared
from rec_spark.recommenders.ranking import Ranking
from rec_spark.recommenders.retrieval.catalogue import with_trend_as_of, write_trained_catalogue
from rec_spark.recommenders.retrieval.implicit_rows import with_implicit_rows
from rec_spark.recommenders.retrieval.inference import RetrieverInference
from rec_spark.recommenders.retrieval.trend_settings import settle_trend
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.reader import Source
from rec_spark.terminal import warn
from rec_spark.workspace.manifests import EvaluationResults, PreparedData, PrepareManifest


class Retrieval(Ranking):
    def prepare(self, fitting: Fitting, rows: SplitRows) -> PreparedData:
        context, config = self.context, self.config
        fitted = fit_rows(fitting, rows)
        sides = config.model.retrieval_sides()
        assert sides is not None
        item, *item_features = fitted.features.columns_of(sides.candidate)
        query_columns = fitted.features.columns_of_side(sides.query)
        events = replace(Events.of(rows.frame, config, query_columns[0], item), weight=fitted.weight)
        items = item_shares(events.where(F.col(SPLIT) == "train"), features=item_features)
        catalogue = own_tables.overwrite(items, context.table_to_write("catalogue"))
        fitted, max_rows = self._with_histories(fitting, fitted)
        if config.task.has_label:
            return write_prepared(fitting, fitted, max_rows=max_rows).model_copy(update={"catalogue": catalogue})

        items = own_tables.read(context.spark, catalogue)
        if items.where(F.col(SHARE) > 0).limit(2).count() < 2:
            raise RecSparkError(f"The training rows have only one {item}, so there is no choice to learn.")
        chosen = fitting.refit_of
        trend = chosen.trend if chosen else settle_trend(config, events, scratch=f"{fitting.scratch}/trend")
        static = IngestedTables(context, fitting.ingested).side_columns([events.user])
        fitted = with_implicit_rows(
            config, fitted, events, items, query_columns=query_columns, static=static, trend=trend
        )
        data = write_prepared(fitting, fitted, max_rows=max_rows)
        has_queries = QUERIES in partition_row_groups(data.table)
        if data.rows["validation"] and not has_queries:
            warn(
                "No user with earlier events has a validation row with an item that is new to them, so the checkpoint "
                "is chosen by the loss. If users may want an item again, set `data.repeats: true`."
            )
        return data.model_copy(update={"catalogue": catalogue, "trend": trend, "has_validation_queries": has_queries})

    def write_items(
        self, prepared: PrepareManifest, model: StoredRecommender, folder: str, validation_metrics: Mapping[str, float]
    ) -> bool:
        if not model.has_network:
            return False
        weight = validation_metrics.get(TREND_WEIGHT, 1.0)
        write_trained_catalogue(self.context, prepared, model, folder, trend_weight=weight)
        return True

    def revalidated(self, held_out: HeldOut, model: StoredRecommender) -> dict[str, float]:
        """Choose the trend's weight again on a replay. The ranks judge one list over all the validation events."""
        trend = held_out.prepared.trend
        if not (trend and trend.is_used and held_out.prepared.has_validation_queries):
            return {}
        problem = ListProblem.of(held_out, model)
        if problem.steps.count == 1:
            return {}
        from rec_spark.serving.network_member import TrendTrial

        settings = settings_for(model, problem.events, self.config, held_out.ingested)
        folder = problem.state(settings.model_copy(update={"half_lives": (trend.half_life,)}), model)
        measured = problem.validation(folder).measure(TrendTrial(model.bundle, trend.half_life), None)
        return {TREND_WEIGHT: float(measured.member.settings.signal.removeprefix("score_"))}

    def measure(self, held_out: HeldOut, models: Models, models_kind: Ranking) -> EvaluationResults:
        if self.config.task.has_label:
            return models_kind.measure_scores(held_out, models)
        task = ListTask(held_out.prepared.rows["train"], als_width=min(self.config.model.dim, MAX_ALS_WIDTH))
        return models_kind.measure_lists(held_out, models, task)

    def measure_lists(self, held_out: HeldOut, models: Models, task: ListTask) -> EvaluationResults:
        return measure_top_k(held_out, models, task, _searched_lists)

    def with_current_items(self, model: StoredRecommender, folder: str) -> StoredRecommender:
        return self._inference(model).with_current_items(folder)

    def with_past(self, model: StoredRecommender, folder: str) -> tuple[StoredRecommender, list[SideTable]]:
        contract = model.features.contract
        with_seen = not self.config.data.repeats or bool(contract and contract.needs_seen)
        return model, [self._inference(model).profiles(with_seen=with_seen)]

    def score(self, model: StoredRecommender, source: Source, runtime: Runtime, *, name: str) -> DataFrame:
        if model.trend:
            earliest = earliest_event_time(with_event_time(self.context, source).frame)
            model = self._inference(model, runtime).with_trend_before(earliest)
        return super().score(model, source, runtime, name=name)

    def recommend(self, model: StoredRecommender, request: ListRequest) -> DataFrame:
        return self._inference(model, request.runtime).recommend(request)

    def similar(self, model: StoredRecommender, request: ListRequest) -> DataFrame:
        return self._inference(model, request.runtime).similar(request)

    def vectors(
        self, model: StoredRecommender, side: str, rows: "str | DataFrame | None", runtime: Runtime
    ) -> DataFrame:
        inference = self._inference(model, runtime)
        return inference.query_vectors(rows) if side == "query" else inference.item_vectors(rows)

    def _with_histories(self, fitting: Fitting, fitted: FittedRows) -> tuple[FittedRows, int]:
        """Return the rows to encode, and a bound on their number."""
        return with_histories(fitting, fitted), fitting.ingested.max_total_rows

    def _inference(self, model: StoredRecommender, runtime: Runtime | None = None) -> RetrieverInference:
        return RetrieverInference(self.context, self.config, model, runtime or Runtime())


def _searched_lists(problem: ListProblem, models: Models) -> ModelLists:
    lists = {name: _lists_of(model, problem, f"{problem.held_out.scratch}/{name}") for name, model in models.items()}
    first = next(iter(models.values()))
    return ModelLists(lists, item_count=first.catalogue.size if first.bundle.items else None)


def _lists_of(model: StoredRecommender, problem: ListProblem, scratch: str) -> DataFrame:
    if model.kind == "portfolio" or (problem.steps.count > 1 and model.learns_from_events):
        return problem.replayed_lists(problem.with_state(model))
    if model.trend:
        if problem.events.time is None:
            raise RecSparkError("its trend needs data.time")
        # The stored trend includes the held-out rows.
        model = with_trend_as_of(model, problem.earlier, scratch=scratch, later=problem.events)
    worker, top = model.on_workers(), problem.top
    results = top_k_frame(
        problem.users,
        lambda columns: worker().best_items(columns, top),
        model.catalogue,
        top=top,
        keep=[model.user],
        workers=worker.workers(problem.users.sparkSession),
    )
    return as_lists(results, model.user, model.item)
