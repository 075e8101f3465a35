"""Recommenders, as the stages see them."""

from collections.abc import Mapping
from dataclasses import replace

from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DoubleType, StructField

from rec_spark import storage
from rec_spark.bundle.manifest import MANIFEST, Bundle, Weights
from rec_spark.config.columns import RequiredColumn, names_of
from rec_spark.config.features import History
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.inference_inputs import inference_input
from rec_spark.datasets.ingested import IngestedTables
from rec_spark.datasets.overlap import split_without_overlap
from rec_spark.datasets.splitting import SplitRows, split_rows
from rec_spark.datasets.weights import effective_rows, row_weight
from rec_spark.errors import RecSparkError
from rec_spark.family import CanPlanSharding, CanRetrieve, CanScore, Family, Interface
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.inference import WorkerModel, with_predictions
from rec_spark.lake.joins import SideTable
from rec_spark.recommenders.catalogue import write_items
from rec_spark.recommenders.history import user_profiles, with_history
from rec_spark.recommenders.labels import label_column
from rec_spark.recommenders.preparation import prepare
from rec_spark.recommenders.recommend import Retrieval, features_of, required_for, side_columns
from rec_spark.recommenders.row_metrics import measure_rows
from rec_spark.recommenders.sharding_report import sharding_report
from rec_spark.recommenders.top_k import RECOMMENDER
from rec_spark.recommenders.top_metrics import measure_top
from rec_spark.recommenders.warm_start import differences
from rec_spark.serving.runtime import SEEN, Runtime
from rec_spark.sources.parsing import require
from rec_spark.sources.reader import Source
from rec_spark.tasks.task import ScoringTask
from rec_spark.terminal import show_table
from rec_spark.workspace.manifests import (
    EvaluationResults,
    IngestManifest,
    PreparedData,
    PrepareManifest,
    SplitParameters,
    TrainManifest,
)
from rec_spark.workspace.model_copies import RegisteredModel


class Recommenders(Family[RecommenderConfig], CanScore, CanRetrieve, CanPlanSharding):
    PREDICTOR = RECOMMENDER

    @property
    def learner(self) -> str:
        if isinstance(self.config.task, ScoringTask):
            return "rec_spark.training.recommenders.scoring_learner:ScoringLearner"
        return "rec_spark.training.recommenders.retrieval_learner:RetrievalLearner"

    def prepare(
        self, ingested: IngestManifest, split: SplitParameters, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        rows, earlier = split_rows(self.context, self.config, ingested, split), parent.features if parent else None
        return prepare(self.context, self.config, rows, count=ingested.most_rows, folder=folder, earlier=earlier)

    def check_parent(self, parent: Bundle, ingested: IngestManifest) -> None:
        features = self.config.features_among(IngestedTables(self.context, ingested).columns())
        earlier = Weights.read(storage.join(parent.weights, MANIFEST)).model
        if found := differences(earlier, features_of(parent), self.config.model, features):
            raise RecSparkError(
                f"train.init_from names a model of another architecture: {'; '.join(found)}. "
                "To start cold, run once with --set train.init_from=null."
            )

    def write_items(self, prepared: PrepareManifest, bundle: Bundle, folder: str) -> bool:
        if prepared.catalogue is None:
            return False
        items, model = (
            self.context.resolved(prepared.catalogue).read(self.context.spark),
            WorkerModel(RECOMMENDER, bundle, Runtime()),
        )
        write_items(
            items, side_columns(bundle, "candidate"), lambda columns: model().candidate_vectors(columns), folder
        )
        return True

    def measure(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundles: Mapping[str, Bundle]
    ) -> EvaluationResults:
        config = self.config
        return self._measure(
            ingested, prepared, split_name, bundles, config.features.history, with_als=config.evaluate.als
        )

    def compare(
        self,
        ingested: IngestManifest,
        prepared: PrepareManifest,
        split_name: str,
        challenger: Bundle,
        champion: RegisteredModel,
    ) -> dict[str, dict[str, float]] | None:
        context, config = self.context, self.config
        models = {
            "champion": (champion.bundle(context), config.as_stored(champion.settings).features.history),
            "model": (challenger, config.features.history),
        }
        with context.scratch() as folder:
            prepared = split_without_overlap(context, config, ingested, prepared, champion, folder=folder)
            if not prepared.rows[split_name]:
                return None
            return {
                name: self._measure(ingested, prepared, split_name, {name: bundle}, history, with_als=False).methods[
                    name
                ]
                for name, (bundle, history) in models.items()
            }

    def _measure(
        self,
        ingested: IngestManifest,
        prepared: PrepareManifest,
        split_name: str,
        bundles: Mapping[str, Bundle],
        history: History | None,
        *,
        with_als: bool,
    ) -> EvaluationResults:
        """The bundles read the same columns, which for a champion may be ones that this config no longer names."""
        context, config, first = self.context, self.config, next(iter(bundles.values()))
        required_columns = self.required_inputs(first)
        also = [required for required in required_columns if not history or required.name != History.NAME]
        if history:
            if not config.time_column:
                raise RecSparkError("its history needs data.time")
            also.append(RequiredColumn(history.by, "id", "features.history.by"))
        rows = split_rows(context, config, ingested, prepared.split, also=also)
        require(rows.frame, also, source="the data")
        task = config.task
        if not isinstance(task, ScoringTask):
            if not first.items:
                raise RecSparkError("it cannot rank a catalogue")
            static = IngestedTables(context, ingested).side_columns(side_columns(first, "query")[:1])
            return measure_top(
                context, config, rows, split_name, bundles, history=history, static=static, with_als=with_als
            )
        weight = row_weight(config.label)
        return measure_rows(
            self._held_out(rows, split_name, history),
            names_of(required_columns),
            bundles,
            label=label_column(config, prepared.label.threshold),
            weight=weight,
            task=task,
            statistics=prepared.label,
            list_key=rows.list_key,
            count=effective_rows(rows.in_split(split_name), weight)
            if config.label.weight
            else prepared.rows[split_name],
        )

    def show_examples(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundle: Bundle
    ) -> None:
        if not self.config.task.has_label:
            return
        rows = split_rows(self.context, self.config, ingested, prepared.split)
        names = features_of(bundle).columns
        few = self._held_out(rows, split_name, self.config.features.history).limit(5)
        few = few.withColumn("_rec_spark_label", label_column(self.config, prepared.label.threshold))
        scored = _with_scores(
            few,
            {name: column(name) for name in names},
            bundle,
            Runtime(),
            [*names[:4], "_rec_spark_label"],
            "_rec_spark_score",
        )
        examples = [(*(str(value)[:24] for value in row[:-2]), f"{row[-2]:g}", row[-1]) for row in scored.collect()]
        show_table((*names[:4], "expected", "predicted"), examples)

    def interface(self, trained: TrainManifest) -> Interface:
        bundle = self.context.bundle(trained)
        features = features_of(bundle)
        columns = features.columns
        optional = {features.history.name} if features.history else set()
        numbers = {feature.name for feature in features.numeric}
        example: dict[str, list[object]] = {
            name: [0.0, 1.0] if name in numbers else ["example-1", "example-2"]
            for name in columns
            if name not in optional
        }
        if not bundle.items:
            return Interface(columns, {None: "double"}, example, optional)
        # A request for the top items has only the query's side.
        optional |= {SEEN, *side_columns(bundle, "candidate")}
        return Interface([*columns, SEEN], {None: "double"}, example, optional, {"top": 0})

    def required_inputs(self, bundle: Bundle) -> list[RequiredColumn]:
        features = features_of(bundle)
        return required_for(features, features.columns)

    def score(self, source: Source, bundle: Bundle, runtime: Runtime, *, name: str) -> DataFrame:
        history = self.config.features.history if features_of(bundle).history else None
        known = (lambda: self._histories(history)) if history else None
        given = inference_input(self.context, source, self.required_inputs(bundle), known=known)
        inputs = given.values
        if history and History.NAME not in given.source_columns:
            item = as_text(given.frame, history.column)
            inputs = inputs | {History.NAME: F.filter(column(History.NAME), lambda earlier: ~earlier.eqNullSafe(item))}
        return _with_scores(given.frame, inputs, bundle, runtime, given.source_columns, name, skip=given.unreadable)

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
    ) -> DataFrame:
        retrieval = Retrieval(self.context, self.config, bundle, runtime)
        return retrieval.recommend(top, queries=queries, candidates=candidates, keep_seen=keep_seen, index=index)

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

    def _held_out(self, rows: SplitRows, split_name: str, history: History | None) -> DataFrame:
        frame = with_history(rows.frame, history, time=str(self.config.time_column)) if history else rows.frame
        return replace(rows, frame=frame).in_split(split_name)

    def _histories(self, history: History) -> SideTable:
        rows = IngestedTables(self.context, self.context.ingested_for_inference()).every_row()
        users = user_profiles(rows, [history.by], item=history.column, time=self.config.time_column, history=history)
        return SideTable("the ingested rows", users.drop(SEEN), [history.by])


def _with_scores(
    frame: DataFrame,
    inputs: dict[str, Column],
    bundle: Bundle,
    runtime: Runtime,
    keep: list[str],
    name: str,
    *,
    skip: Column | None = None,
) -> DataFrame:
    model, added = WorkerModel(RECOMMENDER, bundle, runtime), [StructField(name, DoubleType())]
    return with_predictions(frame, inputs, lambda columns: [model().scores(columns)], keep=keep, added=added, skip=skip)
