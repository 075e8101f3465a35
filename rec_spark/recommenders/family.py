"""The recommender family, through which the stages reach everything that is specific to recommenders."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DoubleType, StructField

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST, Bundle, Weights
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.features import History
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.config.root import ONLY_MODEL, Variant
from rec_spark.datasets.inference_inputs import earliest_event_time, inference_input, with_event_time
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.overlap import split_without_overlap
from rec_spark.datasets.splitting import split_rows
from rec_spark.datasets.weights import row_weight
from rec_spark.errors import RecSparkError
from rec_spark.family import CanPlanSharding, CanRetrieve, CanRevise, CanScore, Family, Interface
from rec_spark.features.fitted import FILE_NAME, Columns, FittedFeatures
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.inference import WorkerModel, with_predictions
from rec_spark.metrics.top_k import TREND_WEIGHT
from rec_spark.past.events import Events
from rec_spark.past.trend import item_shares
from rec_spark.recommenders.carrying import with_carried
from rec_spark.recommenders.catalogue import trending_items, with_items, with_new_items, write_items_without_events
from rec_spark.recommenders.count_settings import refuse_taken_names
from rec_spark.recommenders.cutoffs import choose_cutoffs, retriever_contexts, split_with_test_horizon
from rec_spark.recommenders.defaults import inherited_options, with_data_defaults
from rec_spark.recommenders.evaluation import Evaluation
from rec_spark.recommenders.inference import Present
from rec_spark.recommenders.label_means import with_means_recorded, with_settled_means
from rec_spark.recommenders.labels import label_column
from rec_spark.recommenders.neighbours import similar_by_neighbours
from rec_spark.recommenders.preparation import prepare
from rec_spark.recommenders.recommend import Retrieval
from rec_spark.recommenders.sharding_report import sharding_report
from rec_spark.recommenders.signature import interface_of, score_names
from rec_spark.recommenders.stored_model import (
    features_of,
    required_for,
    side_columns,
    trend_of,
)
from rec_spark.recommenders.top_k import RECOMMENDER
from rec_spark.recommenders.warm_start import architecture_differences
from rec_spark.serving.rules import Rules
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.reader import Source
from rec_spark.terminal import show_table
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import (
    EvaluationResults,
    IngestManifest,
    PreparedData,
    PrepareManifest,
    SplitParameters,
    TrainedModel,
)
from rec_spark.workspace.model_copies import RegisteredModel

_EXAMPLE_LABEL = "_rec_spark_label"
_EXAMPLE_SCORE = "_rec_spark_score"


class Recommenders(Family[RecommenderConfig], CanScore, CanRetrieve, CanRevise, CanPlanSharding):
    PREDICTOR = RECOMMENDER

    @property
    def learner(self) -> str:
        return self.config.task.learner

    def prepare(
        self, ingested: IngestManifest, split: SplitParameters, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        data = prepare(
            self.context,
            with_settled_means(self.context, self.config, is_warm_start=parent is not None),
            split_rows(self.context, self.config, ingested, split),
            ingested=ingested,
            folder=folder,
            parent_folder=parent.features if parent else None,
        )
        return with_means_recorded(data, self.config, folder)

    def prepare_refit(
        self, ingested: IngestManifest, prepared: PrepareManifest, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        # The mean of all the rows might give another label than the one that was measured.
        label = self.config.label.model_copy(update={"binarize": prepared.label.threshold})
        return prepare(
            self.context,
            self.config.model_copy(update={"label": label}),
            split_rows(self.context, self.config, ingested, prepared.split.model_copy(update={"trains_on_all": True})),
            ingested=ingested,
            folder=folder,
            parent_folder=parent.features if parent else None,
            refit_of=prepared,
        )

    def initial_split(self, ingested: IngestManifest) -> SplitParameters:
        return split_with_test_horizon(self.context, self.config, ingested)

    def earlier_models(self, ingested: IngestManifest, split: SplitParameters) -> list[Context]:
        context, config = self.context, self.config
        if not config.retriever_configs:
            return []
        cutoffs = choose_cutoffs(config, split_rows(context, config, ingested, split))
        return [
            part
            for cutoff in (*cutoffs.training, cutoffs.last)
            for part in retriever_contexts(context, config, ingested, cutoff)
        ]

    def variants(self, prepared: PrepareManifest) -> dict[str, Variant]:
        features = FittedFeatures.read(self.context.path(prepared.features, FILE_NAME))
        parent_options = None
        if prepared.parent:
            parent_options = Weights.read(self.context.path(prepared.parent.folder, "weights", MANIFEST)).model
        return {ONLY_MODEL: with_data_defaults(self.config, prepared, features, parent_options)}

    def check_parent(self, parent: Bundle, ingested: IngestManifest) -> None:
        features = self.config.features_among(IngestedTables(self.context, ingested).columns())
        parent_options = Weights.read(storage.join(parent.weights, MANIFEST)).model
        options = self.config.model.with_defaults(inherited_options(self.config, parent_options))
        if changes := architecture_differences(parent_options, features_of(parent), options, self.config, features):
            raise RecSparkError(
                f"train.init_from names a model of another architecture: {'; '.join(changes)}. "
                "To start cold, run once with --set train.init_from=null."
            )

    def write_items(
        self, prepared: PrepareManifest, bundle: Bundle, folder: str, validation_metrics: Mapping[str, float]
    ) -> bool:
        if prepared.catalogue is None:
            return False
        context, config = self.context, self.config
        has_trend = prepared.recency is not None and prepared.recency.is_used
        items = context.resolved(prepared.catalogue).read(context.spark)
        # A refit is never measured, so its items can have the values that inference takes.
        takes_newest = prepared.split.trains_on_all and any(join.time for join in config.data.joins)
        if not (has_trend or config.has_item_content or takes_newest):
            with_items(bundle, items, folder, trend=None, runtime=Runtime())
            return True
        tables = IngestedTables(context, context.result_of(IngestManifest))
        side_tables = tables.typed_side_tables(config.required_columns(tables.columns()))
        if takes_newest:
            tables = replace(tables, side_tables=[table.newest() for table in side_tables])
        rows = tables.every_row()
        user, item = (side_columns(bundle, side)[0] for side in ("query", "candidate"))
        time = config.time_column if config.time_column in rows.columns else None
        events = Events(rows, user, item, time, row_weight(config.label))
        if prepared.recency is None or not has_trend:
            if takes_newest:
                items = item_shares(events, features=side_columns(bundle, "candidate")[1:])
            with_items(bundle, with_new_items(bundle, items, events), folder, trend=None, runtime=Runtime())
        else:
            # A trend is counted and not trained, so it includes the held-out rows. `evaluate` counts it without them.
            weight = validation_metrics.get(TREND_WEIGHT, 1.0)
            with context.scratch() as scratch:
                items, trend = trending_items(
                    bundle, events, half_life=prepared.recency.half_life, weight=weight, scratch=scratch
                )
                with_items(bundle, items, folder, trend=trend, runtime=Runtime())
        if config.has_item_content:
            write_items_without_events(bundle, events, [table.newest() for table in side_tables], folder)
        return True

    def measure(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundles: Mapping[str, Bundle]
    ) -> EvaluationResults:
        evaluation = Evaluation(self.context, self.config, ingested, prepared, split_name)
        return evaluation.measure(bundles, self.config.features.history)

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
            "champion": (champion.bundle(context), config.as_stored(champion.settings).features.history),
            "model": (challenger, config.features.history),
        }
        with context.scratch() as folder:
            prepared = split_without_overlap(context, config, ingested, prepared, champion, folder=folder)
            if not prepared.rows[split_name]:
                return None
            evaluation = Evaluation(context, config, ingested, prepared, split_name, is_brief=True)
            apart = {name: evaluation.measure({name: bundle}, history) for name, (bundle, history) in models.items()}
        # A row or a user is in the same group of the jackknife for both models, so their replicates pair up.
        return EvaluationResults.with_intervals(
            {name: apart[name].methods[name] for name in ("model", "champion")},
            {name: results.replicates.get(name, {}) for name, results in apart.items()},
        )

    def show_examples(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundle: Bundle
    ) -> None:
        if not self.config.task.has_label or self.config.candidates or self.config.labels:
            return
        evaluation = Evaluation(self.context, self.config, ingested, prepared, split_name, is_brief=True)
        history = Present(self.context, self.config, bundle).history
        names = features_of(bundle).columns
        shown_columns = names[:4]
        sample = evaluation.held_out(evaluation.rows_for(bundle, history), bundle, history).limit(5)
        sample = sample.withColumn(_EXAMPLE_LABEL, label_column(self.config, prepared.label.threshold))
        inputs = {name: name for name in names}
        scored = _with_scores(
            sample, inputs, bundle, Runtime(), keep=[*shown_columns, _EXAMPLE_LABEL], name=_EXAMPLE_SCORE
        )
        examples = []
        for *values, label, score in scored.collect():
            examples.append((*(str(value)[:24] for value in values), f"{label:g}", score))
        show_table((*shown_columns, "expected", "predicted"), examples)

    def interface(self, trained: TrainedModel) -> Interface:
        return interface_of(self.context.bundle(trained))

    def interface_of(self, bundle: Bundle) -> Interface:
        return interface_of(bundle)

    def with_carried(self, bundle: Bundle, folder: str) -> Bundle:
        return with_carried(self.context, self.config, bundle, folder)

    def required_inputs(self, bundle: Bundle) -> list[RequiredColumn]:
        features = features_of(bundle)
        return required_for(features, list(dict.fromkeys([*features.columns, *features.count_keys])))

    def score(self, source: Source, bundle: Bundle, runtime: Runtime, *, name: str) -> DataFrame:
        features = features_of(bundle)
        has_timed_joins = any(join.time for join in self.config.data.joins)
        if trend_of(bundle) or features.history or features.computed_numbers or has_timed_joins:
            source = with_event_time(self.context, source)
        if trend_of(bundle):
            retrieval = Retrieval(self.context, self.config, bundle, runtime)
            bundle = retrieval.with_trend_before(earliest_event_time(source.frame))
        present = Present(self.context, self.config, bundle)
        refuse_taken_names(score_names(features, name)[:-1], source.frame.columns)
        history = present.history
        known = None
        if history or features.computed_numbers:
            known = partial(present.tables_to_score, source.frame, runtime, source=source.name)
        rows = inference_input(self.context, source, self.required_inputs(bundle), known=known)
        inputs: Mapping[str, Column | str] = rows.values
        if history and not history.is_applied_by_model and History.NAME not in rows.source_columns:
            # As in training, a row's own item is left out of its history.
            item = as_text(rows.frame, history.item)
            other_items = F.filter(column(History.NAME), lambda earlier: ~earlier.eqNullSafe(item))
            inputs = {**inputs, History.NAME: other_items}
        return _with_scores(
            rows.frame, inputs, bundle, runtime, keep=rows.source_columns, name=name, skip=rows.unreadable
        )

    def score_here(self, columns: Columns, bundle: Bundle, runtime: Runtime, *, name: str) -> Columns | None:
        if trend_of(bundle):
            # The trend is first brought up to date from the ingested rows.
            return None
        scores = WorkerModel(RECOMMENDER, bundle, runtime)().all_scores(columns, name)
        return {each: pa.array(values) for each, values in scores.items()}

    def recommend(
        self,
        bundle: Bundle,
        runtime: Runtime,
        *,
        top: int,
        queries: "str | DataFrame | None",
        candidates: "str | DataFrame | None",
        keep_seen: bool,
        index: str,
        rules: Rules | None,
    ) -> DataFrame:
        if index not in ("exact", "faiss"):
            raise RecSparkError(f"The index is exact or faiss, and not {index!r}.")
        if features_of(bundle).candidates:
            if index != "exact":
                raise RecSparkError(
                    "A two-stage model's retrievers search exactly, as they did in training. Leave out --index."
                )
            present = Present(self.context, self.config, bundle)
            return present.recommend(
                runtime, top=top, queries=queries, items=candidates, keep_seen=keep_seen, rules=rules
            )
        retrieval = Retrieval(self.context, self.config, bundle, runtime)
        return retrieval.recommend(
            top, queries=queries, candidates=candidates, keep_seen=keep_seen, index=index, rules=rules
        )

    def similar(
        self,
        bundle: Bundle,
        runtime: Runtime,
        *,
        top: int,
        items: "str | DataFrame | None",
        candidates: "str | DataFrame | None",
    ) -> DataFrame:
        if features_of(bundle).candidates and not bundle.retrievers:
            present = Present(self.context, self.config, bundle)
            return similar_by_neighbours(present, runtime, top=top, items=items, candidates=candidates)
        retriever = bundle.retrievers[0] if bundle.retrievers else bundle
        return Retrieval(self.context, self.config, retriever, runtime).similar(top, items=items, candidates=candidates)

    def query_vectors(self, bundle: Bundle, runtime: Runtime, rows: "str | DataFrame | None") -> DataFrame:
        return Retrieval(self.context, self.config, bundle, runtime).query_vectors(rows)

    def candidate_vectors(self, bundle: Bundle, runtime: Runtime, rows: "str | DataFrame | None") -> DataFrame:
        return Retrieval(self.context, self.config, bundle, runtime).candidate_vectors(rows)

    def plan(self, *, gpus: int, gpu_memory: float, gpus_per_host: int, host_memory: float) -> str:
        return sharding_report(
            self.context,
            self.config,
            gpus=gpus,
            gpu_memory=gpu_memory,
            gpus_per_host=gpus_per_host,
            host_memory=host_memory,
        )


def _with_scores(
    frame: DataFrame,
    inputs: Mapping[str, Column | str],
    bundle: Bundle,
    runtime: Runtime,
    *,
    keep: list[str],
    name: str,
    skip: Column | None = None,
) -> DataFrame:
    """Return the columns `keep`, and the model's score as `name`. An input that is a str names an unchanged column."""
    model = WorkerModel(RECOMMENDER, bundle, runtime)
    added = [StructField(each, DoubleType()) for each in score_names(features_of(bundle), name)]
    return with_predictions(
        frame,
        inputs,
        lambda columns: list(model().all_scores(columns).values()),
        keep=keep,
        added=added,
        skip=skip,
        max_tasks=model.max_tasks(frame),
    )
