"""The recommender family, through which the stages reach each kind of recommender."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import pyarrow as pa
from pyspark.sql import DataFrame

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.config.root import ONLY_MODEL, Variant
from rec_spark.config.train import Train
from rec_spark.datasets.inference_inputs import current_side_tables, inference_input, open_input, production_rows
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.overlap import split_without_overlap
from rec_spark.datasets.splitting import split_rows
from rec_spark.errors import RecSparkError
from rec_spark.family import (
    CanPlanSharding,
    CanRetrieve,
    CanRevise,
    CanScore,
    CanStream,
    Family,
    Interface,
    ListRequest,
)
from rec_spark.features.fitted import FILE_NAME, Columns, FittedFeatures
from rec_spark.lake.columns import column, distinct_ids
from rec_spark.lake.keyed_tables import write_keyed_store
from rec_spark.members.portfolio import stored_portfolio
from rec_spark.recommenders.defaults import inherited_options, with_data_defaults
from rec_spark.recommenders.evaluation.held_out import HeldOut, Models
from rec_spark.recommenders.fitting.label_means import with_means_recorded, with_settled_means
from rec_spark.recommenders.fitting.model_inputs import Fitting
from rec_spark.recommenders.fitting.warm_start import architecture_differences
from rec_spark.recommenders.lists.queries import LISTS
from rec_spark.recommenders.lists.states import with_carried_state
from rec_spark.recommenders.live.list_table import ListTable
from rec_spark.recommenders.live.stream import Stream
from rec_spark.recommenders.portfolio.inference import StateInference
from rec_spark.recommenders.portfolio.kind import PortfolioKind
from rec_spark.recommenders.portfolio.list_training import ListTraining
from rec_spark.recommenders.portfolio.row_training import blend_rows, refit_rows
from rec_spark.recommenders.ranking import NO_LISTS, Ranking
from rec_spark.recommenders.retrieval.kind import Retrieval
from rec_spark.recommenders.retrieval.sequences import SequenceRetrieval
from rec_spark.recommenders.scoring import show_examples
from rec_spark.recommenders.sharding_report import sharding_report
from rec_spark.recommenders.signature import interface_of
from rec_spark.recommenders.stored import PREDICTOR, StoredRecommender
from rec_spark.recommenders.two_stage.kind import TwoStage
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.destination import Destination
from rec_spark.sources.reader import Source
from rec_spark.workspace.contest import Blended, Contest
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import (
    EvaluationResults,
    IngestManifest,
    PreparedData,
    PrepareManifest,
    RefitManifest,
    SplitParameters,
    TrainedModel,
)
from rec_spark.workspace.model_copies import RegisteredModel

_KINDS: dict[str, type[Ranking]] = {
    "ranking": Ranking,
    "retrieval": Retrieval,
    "two_stage": TwoStage,
    "portfolio": PortfolioKind,
}


class Recommenders(Family[RecommenderConfig], CanScore, CanRetrieve, CanRevise, CanStream, CanPlanSharding):
    PLATEAU_STEPS = 1500
    PREDICTOR = PREDICTOR

    @property
    def learner(self) -> str:
        return self.config.task.learner

    def initial_split(self, ingested: IngestManifest) -> SplitParameters:
        return self._kind(ingested).initial_split(ingested)

    def earlier_models(self, ingested: IngestManifest, split: SplitParameters) -> list[Context]:
        return self._kind(ingested).earlier_models(ingested, split)

    def prepare(
        self, ingested: IngestManifest, split: SplitParameters, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        config = with_settled_means(self.context, self.config, is_warm_start=parent is not None)
        data = Recommenders(self.context, config)._prepare(ingested, split, folder, parent, refit_of=None)
        return with_means_recorded(data, self.config, folder)

    def prepare_refit(
        self, ingested: IngestManifest, prepared: PrepareManifest, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        # The mean of all the rows might give another label than the one that was measured.
        label = self.config.label.model_copy(update={"binarize": prepared.label.threshold})
        family = Recommenders(self.context, self.config.model_copy(update={"label": label}))
        split = prepared.split.model_copy(update={"trains_on_all": True})
        return family._prepare(ingested, split, folder, parent, refit_of=prepared)

    def variants(self, prepared: PrepareManifest, *, ranks: int = 1) -> dict[str, Variant]:
        features = FittedFeatures.read(self.context.path(prepared.features, FILE_NAME))
        parent_options = (
            StoredRecommender(self.context.parent_bundle(prepared.parent)).options if prepared.parent else None
        )
        return {ONLY_MODEL: with_data_defaults(self.config, prepared, features, parent_options, ranks=ranks)}

    def train_for_ranks(self, train: Train, ranks: int) -> Train:
        # A refit has more rows, but follows the schedule of the run that it repeats.
        return self.variants(self.context.result_of(PrepareManifest), ranks=ranks)[ONLY_MODEL].train

    def check_parent(self, parent: Bundle, ingested: IngestManifest) -> None:
        config, earlier = self.config, StoredRecommender(parent)
        features = config.features_among(IngestedTables(self.context, ingested).columns())
        options = config.model.with_defaults(inherited_options(config, earlier.options))
        if changes := architecture_differences(earlier.options, earlier.features, options, config, features):
            raise RecSparkError(
                f"train.init_from names a model of another architecture: {'; '.join(changes)}. "
                "To start cold, run once with --set train.init_from=null."
            )

    def write_items(
        self, prepared: PrepareManifest, bundle: Bundle, folder: str, validation_metrics: Mapping[str, float]
    ) -> bool:
        kind = self._kind(self.context.result_of(IngestManifest))
        return kind.write_items(prepared, StoredRecommender(bundle, self.config), folder, validation_metrics)

    def revalidated(self, prepared: PrepareManifest, bundle: Bundle) -> dict[str, float]:
        with self._validation_rows(prepared) as held_out:
            return self._kind(held_out.ingested).revalidated(held_out, StoredRecommender(bundle, self.config))

    @property
    def stand_in_options(self) -> dict[str, Any] | None:
        return self.config.model.model_dump(mode="json") if self.config.portfolio else None

    def blend(self, prepared: PrepareManifest, contest: Contest) -> Blended:
        parent = self.context.parent_bundle(prepared.parent) if prepared.parent else None
        model = StoredRecommender(contest.without_network, self.config)
        if not self.config.task.has_label:
            with self._validation_rows(prepared) as held_out:
                return ListTraining(held_out, model, contest.folder).blend(
                    contest, stored_portfolio(parent) if parent else None
                )
        blended = blend_rows(self.context, self.config, prepared, contest, parent)
        self.write_selection(prepared, model.bundle, contest.folder)
        return blended

    def write_selection(self, prepared: PrepareManifest, bundle: Bundle, folder: str) -> bool:
        if self.config.data.basket:
            with self._validation_rows(prepared) as held_out:
                ListTraining(held_out, StoredRecommender(bundle, self.config), folder).write()
        return bool(self.config.data.basket)

    def write_refit_selection(self, prepared: PrepareManifest, chosen: Bundle, folder: str) -> bool:
        model = StoredRecommender(chosen, self.config)
        if model.portfolio:
            with self._validation_rows(prepared) as held_out:
                ListTraining(held_out, model, folder).refit(model.portfolio)
        if model.row_blend:
            all_rows = self.context.last_manifest(RefitManifest)
            assert all_rows is not None
            refit_rows(self.context, all_rows, model, model.row_blend, folder)
        return bool(chosen.selection)

    def measure(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundles: Mapping[str, Bundle]
    ) -> EvaluationResults:
        models = {name: StoredRecommender(bundle, self.config) for name, bundle in bundles.items()}
        return self._measure(ingested, prepared, split_name, models, is_brief=False)

    def compare(
        self,
        ingested: IngestManifest,
        prepared: PrepareManifest,
        split_name: str,
        challenger: Bundle,
        champion: RegisteredModel,
    ) -> EvaluationResults | None:
        context, config = self.context, self.config
        models = {
            "model": StoredRecommender(challenger, config),
            "champion": StoredRecommender(champion.bundle(context), config.as_stored(champion.settings)),
        }
        with context.scratch() as folder:
            prepared = split_without_overlap(context, config, ingested, prepared, champion, folder=folder)
            if not prepared.rows[split_name]:
                return None
            has_one_step = models["champion"].kind == "two_stage" or not models["champion"].learns_from_events
            apart = {
                name: self._measure(
                    ingested, prepared, split_name, {name: models[name]}, is_brief=True, has_one_step=has_one_step
                )
                for name in ("champion", "model")
            }
        # A row or a user is in the same group of the jackknife for both models, so their replicates pair up.
        return EvaluationResults.with_intervals(
            {name: apart[name].methods[name] for name in models},
            {name: results.replicates.get(name, {}) for name, results in apart.items()},
        )

    def show_examples(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundle: Bundle
    ) -> None:
        if self.config.label.column and not self.config.labels:
            with self.context.scratch() as scratch:
                held_out = HeldOut(self.context, self.config, ingested, prepared, split_name, scratch, is_brief=True)
                show_examples(held_out, StoredRecommender(bundle, self.config))

    def interface(self, trained: TrainedModel) -> Interface:
        return self.interface_of(self.context.bundle(trained))

    def interface_of(self, bundle: Bundle) -> Interface:
        return interface_of(StoredRecommender(bundle), self.config.serving.context)

    def with_carried(self, bundle: Bundle, folder: str) -> Bundle:
        """Store beside the model the very tables that `score` and `recommend` would join."""
        carry = self.config.serving.carry
        kind, model = self._open(bundle.model_copy(update={"carried": None, "proposals": None, "state": None}))
        tables = current_side_tables(self.context, model.event_columns) if "joins" in carry else []
        model = kind.with_current_items(model, folder)
        if "past" in carry:
            model, known_tables = kind.with_past(model, folder)
            tables += known_tables
        if model.portfolio or (self.config.serving.live and model.learns_from_events):
            model = with_carried_state(self.context, self.config, model, f"{folder}/state")
        if not tables:
            return model.bundle
        with self.context.scratch() as scratch:
            write_keyed_store(tables, f"{folder}/tables", scratch=scratch)
        return model.with_folders(carried=f"{folder}/tables").bundle

    def stream_trigger(self, output: Destination | None, *, top: int, is_ours: bool) -> Callable[[], object]:
        return Stream(
            self.context, self.config, ListTable(self.context, output, top, is_ours) if output else None
        ).trigger

    def erase_live_state(self) -> None:
        Stream(self.context, self.config).erase()

    def required_inputs(self, bundle: Bundle) -> list[RequiredColumn]:
        model = StoredRecommender(bundle)
        return model.required([*model.features.columns, *model.features.count_keys])

    def score(self, source: Source, bundle: Bundle, runtime: Runtime, *, name: str) -> DataFrame:
        kind, model = self._open(bundle)
        return kind.score(model, source, runtime, name=name)

    def score_here(self, columns: Columns, bundle: Bundle, runtime: Runtime, *, name: str) -> Columns | None:
        model = StoredRecommender(bundle)
        if model.trend or model.kind == "portfolio":
            # The trend is first brought up to date from the ingested rows.
            return None
        return {
            each: pa.array(values) for each, values in model.on_workers(runtime)().all_scores(columns, name).items()
        }

    def recommend(self, bundle: Bundle, request: ListRequest) -> DataFrame:
        kind, model = self._open(bundle)
        return kind.recommend(model, request)

    def similar(self, bundle: Bundle, request: ListRequest) -> DataFrame:
        kind, model = self._open(bundle)
        return kind.similar(model, request)

    def queries_of(self, bundle: Bundle, request: ListRequest) -> tuple[DataFrame, str]:
        model = StoredRecommender(bundle, self.config)
        if model.kind == "ranking":
            raise RecSparkError(NO_LISTS)
        required = model.required([model.user])
        if request.queries is None:
            return distinct_ids(production_rows(self.context, required), model.user), model.user
        source = open_input(self.context, request.queries, model.required(model.query_columns), optional=LISTS)
        rows = inference_input(self.context, source, required)
        return rows.frame.where(~rows.unreadable).select(*map(column, rows.source_columns)), model.user

    def complete(self, bundle: Bundle, request: ListRequest) -> DataFrame:
        return StateInference(self.context, self.config, self._open(bundle)[1], request).complete()

    def audience(self, bundle: Bundle, request: ListRequest) -> DataFrame:
        return StateInference(self.context, self.config, self._open(bundle)[1], request).audience()

    def vectors(self, bundle: Bundle, side: str, rows: "str | DataFrame | None", runtime: Runtime) -> DataFrame:
        kind, model = self._open(bundle)
        return kind.vectors(model, side, rows, runtime)

    def plan(self, *, gpus: int, gpu_memory: float, gpus_per_host: int, host_memory: float) -> str:
        return sharding_report(
            self.context,
            self.config,
            gpus=gpus,
            gpu_memory=gpu_memory,
            gpus_per_host=gpus_per_host,
            host_memory=host_memory,
        )

    @contextmanager
    def _validation_rows(self, prepared: PrepareManifest) -> Iterator[HeldOut]:
        with self.context.scratch() as scratch:
            yield HeldOut(
                self.context, self.config, self.context.result_of(IngestManifest), prepared, "validation", scratch
            )

    def _kind(self, ingested: IngestManifest) -> Ranking:
        """Return the kind of recommender that the config describes."""
        context, config = self.context, self.config
        if config.candidates:
            return TwoStage(context, config)
        if config.model.IS_SEQUENTIAL:
            return SequenceRetrieval(context, config)
        if config.model.retrieval_sides() and config.can_retrieve(
            config.features_among(IngestedTables(context, ingested).columns())
        ):
            return Retrieval(context, config)
        return Ranking(context, config)

    def _open(self, bundle: Bundle) -> tuple[Ranking, StoredRecommender]:
        """Return a stored model with its own kind, which need not be the config's."""
        model = StoredRecommender(bundle, self.config)
        return _KINDS[model.kind](self.context, self.config), model

    def _prepare(
        self,
        ingested: IngestManifest,
        split: SplitParameters,
        folder: str,
        parent: Bundle | None,
        *,
        refit_of: PrepareManifest | None,
    ) -> PreparedData:
        context, config = self.context, self.config
        with context.scratch() as scratch:
            fitting = Fitting(context, config, ingested, folder, scratch, parent.features if parent else None, refit_of)
            return self._kind(ingested).prepare(fitting, split_rows(context, config, ingested, split))

    def _measure(
        self,
        ingested: IngestManifest,
        prepared: PrepareManifest,
        split_name: str,
        models: Models,
        *,
        is_brief: bool,
        has_one_step: bool = False,
    ) -> EvaluationResults:
        models_kind, _ = self._open(next(iter(models.values())).bundle)
        with self.context.scratch() as scratch:
            held_out = HeldOut(
                self.context, self.config, ingested, prepared, split_name, scratch, is_brief, has_one_step
            )
            results = self._kind(ingested).measure(held_out, models, models_kind)
        return results.model_copy(update={"omitted": held_out.omissions.reasons})
