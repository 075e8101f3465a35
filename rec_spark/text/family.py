"""The text family, which connects the stages to text classifiers."""

from collections.abc import Mapping
from dataclasses import replace

import pyarrow as pa
from pyspark.sql import Column, DataFrame
from pyspark.sql.types import DoubleType, LongType, StringType, StructField

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.text import TextConfig
from rec_spark.datasets.inference_inputs import inference_input
from rec_spark.datasets.overlap import split_without_overlap
from rec_spark.datasets.splitting import split_rows
from rec_spark.errors import RecSparkError
from rec_spark.family import CanScore, Family, Interface
from rec_spark.features.fitted import Columns
from rec_spark.lake.arrow import repartition_evenly
from rec_spark.lake.inference import WorkerModel, with_predictions
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.reader import Source
from rec_spark.terminal import show_table
from rec_spark.text.evaluation import TEXT_PREDICTOR, measure_with_baseline, required_text_columns
from rec_spark.text.preparation import label_text, prepare
from rec_spark.text.tokens import FILE_NAME, TextSpec, read_spec
from rec_spark.workspace.manifests import (
    EvaluationResults,
    IngestManifest,
    PreparedData,
    PrepareManifest,
    SplitParameters,
    TrainedModel,
)
from rec_spark.workspace.model_copies import RegisteredModel


class TextClassifiers(Family[TextConfig], CanScore):
    EXTRA = "text"
    PREDICTOR = TEXT_PREDICTOR
    PACKAGES = ("transformers", "tokenizers")
    learner = "rec_spark.text.learner:TextLearner"

    def prepare(
        self, ingested: IngestManifest, split: SplitParameters, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        rows = split_rows(self.context, self.config, ingested, split)
        return prepare(self.context, self.config, rows, row_count=ingested.max_total_rows, folder=folder)

    def prepare_refit(
        self, ingested: IngestManifest, prepared: PrepareManifest, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        split = prepared.split.model_copy(update={"trains_on_all": True})
        rows = split_rows(self.context, self.config, ingested, split)
        # A held-out row adds no class to the model. It may have a placeholder for a label, as an unlabelled test has.
        classes = TextSpec.read(self.context.path(prepared.features, FILE_NAME)).classes
        has_known_class = label_text(self.config, rows.frame).isin([str(name) for name in classes])
        rows = replace(rows, frame=rows.frame.where(has_known_class))
        return prepare(self.context, self.config, rows, row_count=ingested.max_total_rows, folder=folder)

    def measure(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundles: Mapping[str, Bundle]
    ) -> EvaluationResults:
        return measure_with_baseline(self.context, self.config, ingested, prepared, split_name, bundles)

    def compare(
        self,
        ingested: IngestManifest,
        prepared: PrepareManifest,
        split_name: str,
        challenger: Bundle,
        champion: RegisteredModel,
    ) -> EvaluationResults | None:
        bundles = {"model": challenger, "champion": champion.bundle(self.context)}
        with self.context.scratch() as folder:
            prepared = split_without_overlap(self.context, self.config, ingested, prepared, champion, folder=folder)
            if not prepared.rows[split_name]:
                return None
            return self.measure(ingested, prepared, split_name, bundles)

    def show_examples(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundle: Bundle
    ) -> None:
        text_columns = self.config.features.text
        sample = split_rows(self.context, self.config, ingested, prepared.split).in_split(split_name).limit(5)
        classified = _with_classes(
            sample,
            {name: name for name in text_columns},
            bundle,
            Runtime(),
            keep=[text_columns[0], str(self.config.label.column)],
            prediction_column="_rec_spark_prediction",
            score_column="_rec_spark_score",
        )
        examples = [
            (str(text)[:60], str(expected), str(predicted), score)
            for text, expected, predicted, score in classified.collect()
        ]
        show_table((text_columns[0], "expected", "predicted", "score"), examples)

    def interface(self, trained: TrainedModel) -> Interface:
        spec = read_spec(self.context.path(trained.features))
        class_type = "long" if spec.has_integer_classes else "string"
        example: dict[str, list[object]] = {name: ["An example.", "Another example."] for name in spec.columns}
        return Interface(spec.columns, {"prediction": class_type, "score": "double"}, example)

    def required_inputs(self, bundle: Bundle) -> list[RequiredColumn]:
        return required_text_columns(bundle)

    def score(self, source: Source, bundle: Bundle, runtime: Runtime, *, name: str) -> DataFrame:
        model_input = inference_input(self.context, source, self.required_inputs(bundle))
        prediction_column = _prediction_column(name)
        if prediction_column in map(str.lower, model_input.source_columns):
            raise RecSparkError(
                f"{source.name} has a column named {prediction_column!r} already. Name the new one with --column."
            )
        return _with_classes(
            repartition_evenly(model_input.frame),
            model_input.values,
            bundle,
            runtime,
            keep=model_input.source_columns,
            prediction_column=prediction_column,
            score_column=name,
            skip=model_input.unreadable,
        )

    def score_here(self, columns: Columns, bundle: Bundle, runtime: Runtime, *, name: str) -> Columns:
        classes, scores = WorkerModel(TEXT_PREDICTOR, bundle, runtime)().classify(columns)
        return {_prediction_column(name): pa.array(classes), name: pa.array(scores)}


def _prediction_column(score_column: str) -> str:
    return "prediction" if score_column == "score" else f"{score_column}_prediction"


def _with_classes(
    frame: DataFrame,
    inputs: Mapping[str, Column | str],
    bundle: Bundle,
    runtime: Runtime,
    *,
    keep: list[str],
    prediction_column: str,
    score_column: str,
    skip: Column | None = None,
) -> DataFrame:
    """Return the columns `keep`, each row's most likely class and its probability. Both are null where `skip` holds."""
    model = WorkerModel(TEXT_PREDICTOR, bundle, runtime)
    class_type = LongType() if read_spec(bundle.features).has_integer_classes else StringType()
    added = [StructField(prediction_column, class_type), StructField(score_column, DoubleType())]
    return with_predictions(
        frame,
        inputs,
        lambda columns: model().classify(columns),
        keep=keep,
        added=added,
        skip=skip,
        max_tasks=model.max_tasks(frame),
    )
