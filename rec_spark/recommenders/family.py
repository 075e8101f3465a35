"""The recommender family, through which the stages reach everything that is specific to recommenders."""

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
from rec_spark.recommenders.warm_start import architecture_differences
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

_EXAMPLE_LABEL = "_rec_spark_label"
_EXAMPLE_SCORE = "_rec_spark_score"


class Recommenders(Family[RecommenderConfig], CanScore, CanRetrieve, CanPlanSharding):
    PREDICTOR = RECOMMENDER

    @property
    def learner(self) -> str:
        return self.config.task.learner

    def prepare(
        self, ingested: IngestManifest, split: SplitParameters, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        return prepare(
            self.context,
            self.config,
            split_rows(self.context, self.config, ingested, split),
            estimated_row_count=ingested.max_total_rows,
            folder=folder,
            parent_folder=parent.features if parent else None,
        )

    def check_parent(self, parent: Bundle, ingested: IngestManifest) -> None:
        features = self.config.features_among(IngestedTables(self.context, ingested).columns())
        parent_options = Weights.read(storage.join(parent.weights, MANIFEST)).model
        if changes := architecture_differences(parent_options, features_of(parent), self.config.model, features):
            raise RecSparkError(
                f"train.init_from names a model of another architecture: {'; '.join(changes)}. "
                "To start cold, run once with --set train.init_from=null."
            )

    def write_items(self, prepared: PrepareManifest, bundle: Bundle, folder: str) -> bool:
        if prepared.catalogue is None:
            return False
        items = self.context.resolved(prepared.catalogue).read(self.context.spark)
        model = WorkerModel(RECOMMENDER, bundle, Runtime())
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
            metrics = {}
            for name, (bundle, history) in models.items():
                results = self._measure(ingested, prepared, split_name, {name: bundle}, history, with_als=False)
                metrics[name] = results.methods[name]
            return metrics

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
        """Evaluate bundles that all read the same columns. A champion's may be ones that this config does not name."""
        context, config = self.context, self.config
        first_bundle = next(iter(bundles.values()))
        model_inputs = self.required_inputs(first_bundle)
        source_columns = model_inputs
        if history:
            if not config.time_column:
                raise RecSparkError("its history needs data.time")
            # The history is not read from the source. It is built from the rows, which needs the user's column.
            source_columns = [model_input for model_input in model_inputs if model_input.name != History.NAME]
            source_columns.append(RequiredColumn(history.by, "id", "features.history.by"))
        rows = split_rows(context, config, ingested, prepared.split, also=source_columns)
        require(rows.frame, source_columns, source="the data")

        task = config.task
        if not isinstance(task, ScoringTask):
            if not first_bundle.items:
                raise RecSparkError("it cannot rank a catalogue")
            user = side_columns(first_bundle, "query")[0]
            static = IngestedTables(context, ingested).side_columns([user])
            return measure_top(
                context, config, rows, split_name, bundles, history=history, static=static, with_als=with_als
            )

        weight = row_weight(config.label)
        row_count: float = prepared.rows[split_name]
        if config.label.weight:
            row_count = effective_rows(rows.in_split(split_name), weight)
        return measure_rows(
            self._held_out(rows, split_name, history),
            names_of(model_inputs),
            bundles,
            label=label_column(config, prepared.label.threshold),
            weight=weight,
            task=task,
            statistics=prepared.label,
            list_key=rows.list_key,
            effective_row_count=row_count,
        )

    def show_examples(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundle: Bundle
    ) -> None:
        if not self.config.task.has_label:
            return
        rows = split_rows(self.context, self.config, ingested, prepared.split)
        names = features_of(bundle).columns
        shown_columns = names[:4]
        sample = self._held_out(rows, split_name, self.config.features.history).limit(5)
        sample = sample.withColumn(_EXAMPLE_LABEL, label_column(self.config, prepared.label.threshold))
        inputs = {name: name for name in names}
        scored = _with_scores(
            sample, inputs, bundle, Runtime(), keep=[*shown_columns, _EXAMPLE_LABEL], name=_EXAMPLE_SCORE
        )
        examples = []
        for *values, label, score in scored.collect():
            examples.append((*(str(value)[:24] for value in values), f"{label:g}", score))
        show_table((*shown_columns, "expected", "predicted"), examples)

    def interface(self, trained: TrainManifest) -> Interface:
        bundle = self.context.bundle(trained)
        features = features_of(bundle)
        columns = features.columns
        optional = {features.history.name} if features.history else set()
        numeric_names = {feature.name for feature in features.numeric}
        example: dict[str, list[object]] = {
            name: [0.0, 1.0] if name in numeric_names else ["example-1", "example-2"]
            for name in columns
            if name not in optional
        }
        if not bundle.items:
            return Interface(columns, {None: "double"}, example, optional)
        # A request for the top items has only the query's features.
        optional |= {SEEN, *side_columns(bundle, "candidate")}
        return Interface([*columns, SEEN], {None: "double"}, example, optional, {"top": 0})

    def required_inputs(self, bundle: Bundle) -> list[RequiredColumn]:
        features = features_of(bundle)
        return required_for(features, features.columns)

    def score(self, source: Source, bundle: Bundle, runtime: Runtime, *, name: str) -> DataFrame:
        history = self.config.features.history if features_of(bundle).history else None
        known = (lambda: self._histories(history)) if history else None
        rows = inference_input(self.context, source, self.required_inputs(bundle), known=known)
        inputs: Mapping[str, Column | str] = rows.values
        if history and History.NAME not in rows.source_columns:
            # As in training, a row's own item is left out of its history.
            item = as_text(rows.frame, history.column)
            other_items = F.filter(column(History.NAME), lambda earlier: ~earlier.eqNullSafe(item))
            inputs = {**inputs, History.NAME: other_items}
        return _with_scores(
            rows.frame, inputs, bundle, runtime, keep=rows.source_columns, name=name, skip=rows.unreadable
        )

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
        if history:
            rows = replace(rows, frame=with_history(rows.frame, history, time=str(self.config.time_column)))
        return rows.in_split(split_name)

    def _histories(self, history: History) -> SideTable:
        """Return each user's current history, built from all the ingested rows."""
        rows = IngestedTables(self.context, self.context.ingested_for_inference()).every_row()
        users = user_profiles(rows, [history.by], item=history.column, time=self.config.time_column, history=history)
        return SideTable("the ingested rows", users.drop(SEEN), [history.by])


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
    added = [StructField(name, DoubleType())]
    return with_predictions(frame, inputs, lambda columns: [model().scores(columns)], keep=keep, added=added, skip=skip)
