"""The text family, which connects the stages to text classifiers."""

from collections.abc import Mapping

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql.types import DataType, StructField

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.load import parse_config
from rec_spark.config.root import Config, Variant
from rec_spark.config.text import TextConfig
from rec_spark.datasets.inference_inputs import inference_input
from rec_spark.datasets.overlap import split_without_overlap
from rec_spark.datasets.splitting import split_rows
from rec_spark.errors import RecSparkError
from rec_spark.family import CanScore, Family, Interface
from rec_spark.features.fitted import Columns
from rec_spark.lake.arrow import repartition_evenly
from rec_spark.lake.inference import WorkerModel, with_predictions
from rec_spark.lake.spark_versions import spark_type_of
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.reader import Source
from rec_spark.terminal import show_table
from rec_spark.text.evaluation import TEXT_PREDICTOR, measure_with_baseline, required_text_columns
from rec_spark.text.preparation import prepare, rows_to_refit_on
from rec_spark.text.tokens import read_spec
from rec_spark.workspace.manifests import (
    EvaluationResults,
    IngestManifest,
    PreparedData,
    PrepareManifest,
    SplitParameters,
    TrainedModel,
)
from rec_spark.workspace.model_copies import RegisteredModel

_MLFLOW_TYPES = {"bigint": "long", "string": "string", "double": "double"}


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
        task = read_spec(self.context.path(prepared.features)).task
        rows = split_rows(self.context, self.config, ingested, prepared.split)
        rows = rows_to_refit_on(self.config, rows, task, [name for name, count in prepared.rows.items() if count])
        return prepare(
            self.context, self.config, rows, row_count=ingested.max_total_rows, folder=folder, label=task.label
        )

    def settled_config(self, prepared: PrepareManifest) -> Config:
        task = read_spec(self.context.path(prepared.features)).label.task
        return parse_config(self.config.model_dump(mode="json", exclude_unset=True), {"label.task": task})

    def variants(self, prepared: PrepareManifest) -> dict[str, Variant]:
        first = self.settled_config(prepared).validation_metrics[0].name
        # The F1 stays at 0 until a probability passes a half, and training would stop for lack of progress.
        monitor = "log_loss" if first == "micro_f1" else first
        defaults = {} if monitor == self.config.validation_metrics[0].name else {"monitor": monitor}
        return {
            name: variant._replace(train=variant.train.with_defaults(defaults))
            for name, variant in self.config.variants().items()
        }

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
        keep = [text_columns[0], str(self.config.label.column)]
        answered = _with_answers(
            sample, {name: name for name in text_columns}, bundle, Runtime(), keep=keep, name="_rec_spark_score"
        )
        examples = [
            (str(text)[:60], str(expected), str(predicted), score)
            for text, expected, predicted, score, *_ in answered.collect()
        ]
        show_table((text_columns[0], "expected", "predicted", "score"), examples)

    def interface(self, trained: TrainedModel) -> Interface:
        features = self.context.path(trained.features)
        columns = read_spec(features).columns
        example: dict[str, list[object]] = {name: ["An example.", "Another example."] for name in columns}
        types = _answer_types(features).items()
        return Interface(columns, {name: _MLFLOW_TYPES.get(each.simpleString()) for name, each in types}, example)

    def required_inputs(self, bundle: Bundle) -> list[RequiredColumn]:
        return required_text_columns(bundle)

    def score(self, source: Source, bundle: Bundle, runtime: Runtime, *, name: str) -> DataFrame:
        model_input = inference_input(self.context, source, self.required_inputs(bundle))
        for added in (_column_name(answer, name) for answer in _answer_types(bundle.features)):
            if added in map(str.lower, model_input.source_columns):
                raise RecSparkError(
                    f"{source.name} has a column named {added!r} already. Name the new one with --column."
                )
        return _with_answers(
            repartition_evenly(model_input.frame),
            model_input.values,
            bundle,
            runtime,
            keep=model_input.source_columns,
            name=name,
            skip=model_input.unreadable,
        )

    def score_here(self, columns: Columns, bundle: Bundle, runtime: Runtime, *, name: str) -> Columns:
        answers = WorkerModel(TEXT_PREDICTOR, bundle, runtime, has_light_imports=False)().predict(columns)
        return {_column_name(answer, name): values for answer, values in answers.items()}


def _column_name(answer: str, score_column: str) -> str:
    if answer == "score":
        return score_column
    return answer if score_column == "score" else f"{score_column}_{answer}"


def _answer_types(features: str) -> dict[str, DataType]:
    task = read_spec(features).task
    answers = task.answer(np.zeros((1, len(task.output_names))))
    return {name: spark_type_of(values.type) for name, values in answers.items()}


def _with_answers(
    frame: DataFrame,
    inputs: Mapping[str, Column | str],
    bundle: Bundle,
    runtime: Runtime,
    *,
    keep: list[str],
    name: str,
    skip: Column | None = None,
) -> DataFrame:
    """Return the columns `keep` and the model's, whose score is called `name`. Those are null where `skip` holds."""
    model = WorkerModel(TEXT_PREDICTOR, bundle, runtime, has_light_imports=False)
    return with_predictions(
        frame,
        inputs,
        lambda columns: list(model().predict(columns).values()),
        keep=keep,
        added=[
            StructField(_column_name(answer, name), each) for answer, each in _answer_types(bundle.features).items()
        ],
        skip=skip,
        workers=model.workers(frame.sparkSession),
    )
