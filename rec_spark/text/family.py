"""Text classifiers, as the stages see them."""

import re
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F
from pyspark.sql.types import DoubleType, LongType, StringType, StructField

from rec_spark import storage
from rec_spark.bundle.manifest import Bundle
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.data import SPLITS
from rec_spark.config.text import TextConfig
from rec_spark.datasets.inference_inputs import inference_input
from rec_spark.datasets.overlap import split_without_overlap
from rec_spark.datasets.splitting import split_rows
from rec_spark.datasets.weights import effective_rows, normalized_weight, row_weight
from rec_spark.errors import RecSparkError
from rec_spark.family import CanScore, Family, Interface
from rec_spark.features.encoder import columns_of
from rec_spark.features.fitted import Columns
from rec_spark.lake import encoded_table
from rec_spark.lake.arrow import repartition_evenly, with_positional_names
from rec_spark.lake.columns import as_text, column
from rec_spark.lake.inference import WorkerModel, sum_totals, with_predictions
from rec_spark.lake.splits import SPLIT
from rec_spark.readers.packing import pack
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.parsing import require
from rec_spark.sources.reader import Source
from rec_spark.tasks.task import LABEL, WEIGHT
from rec_spark.terminal import show_table, warn
from rec_spark.text.metrics import UNKNOWN_CLASS, ClassMetrics
from rec_spark.text.pretrained import write_spec
from rec_spark.text.tokens import FILE_NAME, SEGMENTS, TOKENS, TextSpec, shared_tokenizer
from rec_spark.workspace.manifests import (
    Chart,
    EvaluationResults,
    FeatureReport,
    IngestManifest,
    PreparedData,
    PrepareManifest,
    SplitParameters,
    TrainManifest,
)
from rec_spark.workspace.model_copies import RegisteredModel

MAX_CLASSES = 10_000
_LEAST_PROBABILITY = 1e-12
_CLASS, _WEIGHT = "_rec_spark_class", "_rec_spark_weight"


class TextClassifiers(Family[TextConfig], CanScore):
    EXTRA = "text"
    PREDICTOR = "rec_spark.text.predictor:TextPredictor"
    PACKAGES = ("transformers", "tokenizers")
    learner = "rec_spark.text.learner:TextLearner"

    def prepare(
        self, ingested: IngestManifest, split: SplitParameters, *, folder: str, parent: Bundle | None
    ) -> PreparedData:
        config, names = self.config, list(self.config.features.text)
        rows = split_rows(self.context, config, ingested, split)
        training = rows.in_split("train")
        weight = normalized_weight(config.label, training)
        by_class = training.groupBy(self._label(training)).agg(F.sum(weight)).limit(MAX_CLASSES + 1)
        class_weights = dict(map(tuple, by_class.collect()))
        classes = sorted(class_weights)
        if sum(total > 0 for total in class_weights.values()) < 2 or len(classes) > MAX_CLASSES:
            counted = " whose weight is above 0" if config.label.weight else ""
            raise RecSparkError(
                f"{config.label.column} must have from 2 to {MAX_CLASSES:,} classes in the training rows{counted}."
            )
        label = self._label(rows.frame)
        unknown_label = F.when(~label.isin(classes), label)
        nulls = [F.count_if(F.coalesce(F.trim(column(name).cast("string")), F.lit("")) == "") for name in names]
        counts = (
            rows.frame.groupBy(SPLIT).agg(F.count("*"), F.count(unknown_label), F.min(unknown_label), *nulls).collect()
        )
        sizes = dict.fromkeys(SPLITS, 0)
        for split_name, count, unknown, example, *_ in counts:
            # A split with none of the model's classes is unlabelled, and measures nothing.
            sizes[split_name] = count if unknown < count else 0
            if unknown:
                effect = "They count as wrong." if unknown < count else f"So the {split_name} split is not used."
                warn(
                    f"{unknown:,} {split_name} rows have a {config.label.column} that training lacks, "
                    f"such as {example}. {effect}"
                )
        is_whole = all(re.fullmatch(r"0|-?[1-9]\d{0,17}", own) for own in classes)
        known = tuple(sorted(map(int, classes))) if is_whole else tuple(classes)
        write_spec(config.model, tuple(names), known, folder=folder, cache=self.context.cache)

        passed = {WEIGHT: weight.cast("float")} | encoded_table.sort_columns(config.split.seed)
        results = [TOKENS, SEGMENTS, LABEL, *passed]

        def tokenize(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
            for batch in batches:
                tokens, segments, lengths = shared_tokenizer(folder).encode(columns_of(batch, names))
                label, *rest = batch.columns[len(names) :]
                yield pa.record_batch(
                    [pack(tokens, lengths), pack(segments, lengths), _numbers(label, known), *rest], results
                )

        schema = f"{TOKENS} binary, {SEGMENTS} binary, {LABEL} int, {WEIGHT} float, {encoded_table.SORT_SCHEMA}"
        encoded = with_positional_names(
            rows.in_split(*(split_name for split_name in SPLITS if sizes[split_name])),
            [*names, label, *passed.values()],
        ).mapInArrow(tokenize, schema)
        path, packed = self.context.table_to_write("encoded"), config.model.max_length / 2
        return PreparedData(
            table=encoded_table.write_encoded(encoded, path, rows=ingested.most_rows, packed=packed),
            rows=sizes,
            split=rows.facts,
            class_shares=tuple(class_weights[str(own)] / sum(class_weights.values()) for own in known),
            report=tuple(
                FeatureReport(
                    name=name,
                    kind="text",
                    null_share=sum(row[4 + place] for row in counts) / sum(row[1] for row in counts),
                )
                for place, name in enumerate(names)
            ),
        )

    def measure(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundles: Mapping[str, Bundle]
    ) -> EvaluationResults:
        """The baseline gives every row the training split's shares of the classes."""
        classes = _spec(self.context.path(prepared.features)).classes
        required_columns = [required for bundle in bundles.values() for required in self.required_inputs(bundle)]
        frame = split_rows(self.context, self.config, ingested, prepared.split, also=required_columns).in_split(
            split_name
        )
        require(frame, required_columns, source="the data")
        metrics, weight = ClassMetrics(len(classes)), row_weight(self.config.label)
        # A champion may have other classes, which are matched to today's by name.
        models = [
            (
                WorkerModel(self.PREDICTOR, bundle, Runtime()),
                _numbers(pa.array(map(str, classes)), _spec(bundle.features).classes),
            )
            for bundle in bundles.values()
        ]
        prior = np.log(np.maximum(prepared.class_shares, _LEAST_PROBABILITY))

        def add(totals: np.ndarray, columns: Columns, _: object) -> None:
            labels = _numbers(columns[_CLASS], classes).to_numpy()
            logs = [_for_classes(model().log_probabilities(columns), places.to_numpy()) for model, places in models]
            for method_totals, method_logs in zip(totals, [*logs, np.tile(prior, (len(labels), 1))], strict=True):
                metrics.add(method_totals, method_logs, labels, columns[_WEIGHT].to_numpy())

        inputs = {required.name: column(required.name) for required in required_columns} | {
            _CLASS: self._label(frame),
            _WEIGHT: weight,
        }
        totals = sum_totals(repartition_evenly(frame), inputs, add, shape=(len(models) + 1, metrics.size))
        methods = dict(zip([*bundles, "baseline"], map(metrics.summarize, totals), strict=True))
        places = list(map(float, range(len(classes))))
        lines = {name: (places, values.tolist()) for name, values in metrics.by_class(totals[0]).items()}
        chart = Chart(title="By class", axes=("the class's place in sorted order", ""), lines=lines)
        count = effective_rows(frame, weight) if self.config.label.weight else prepared.rows[split_name]
        by_luck = next(iter(methods.values())).get("mcc", 0) < 3 / max(count, 1) ** 0.5
        return EvaluationResults(methods=methods, charts=(chart,), could_be_luck=by_luck)

    def compare(
        self,
        ingested: IngestManifest,
        prepared: PrepareManifest,
        split_name: str,
        challenger: Bundle,
        champion: RegisteredModel,
    ) -> dict[str, dict[str, float]] | None:
        bundles = {"model": challenger, "champion": champion.bundle(self.context)}
        with self.context.scratch() as folder:
            prepared = split_without_overlap(self.context, self.config, ingested, prepared, champion, folder=folder)
            return self.measure(ingested, prepared, split_name, bundles).methods if prepared.rows[split_name] else None

    def show_examples(
        self, ingested: IngestManifest, prepared: PrepareManifest, split_name: str, bundle: Bundle
    ) -> None:
        few = split_rows(self.context, self.config, ingested, prepared.split).in_split(split_name).limit(5)
        shown = [self.config.features.text[0], str(self.config.label.column)]
        inputs = {name: column(name) for name in self.config.features.text}
        rows = self._classified(
            few, inputs, bundle, Runtime(), shown, ("_rec_spark_prediction", "_rec_spark_score")
        ).collect()
        show_table(
            (shown[0], "expected", "predicted", "score"),
            [(str(row[0])[:60], *map(str, row[1:3]), row[3]) for row in rows],
        )

    def interface(self, trained: TrainManifest) -> Interface:
        spec = _spec(self.context.path(trained.features))
        class_type = "long" if isinstance(spec.classes[0], int) else "string"
        example: dict[str, list[object]] = {name: ["An example.", "Another example."] for name in spec.columns}
        return Interface(spec.columns, {"prediction": class_type, "score": "double"}, example)

    def required_inputs(self, bundle: Bundle) -> list[RequiredColumn]:
        return [RequiredColumn(name, "text", "The model") for name in _spec(bundle.features).columns]

    def score(self, source: Source, bundle: Bundle, runtime: Runtime, *, name: str) -> DataFrame:
        given, prediction = (
            inference_input(self.context, source, self.required_inputs(bundle)),
            "prediction" if name == "score" else f"{name}_prediction",
        )
        if prediction in map(str.lower, given.source_columns):
            raise RecSparkError(
                f"{source.name} has a column named {prediction!r} already. Name the new one with --column."
            )
        return self._classified(
            repartition_evenly(given.frame),
            given.values,
            bundle,
            runtime,
            given.source_columns,
            (prediction, name),
            given.unreadable,
        )

    def _classified(
        self,
        frame: DataFrame,
        inputs: dict[str, Column],
        bundle: Bundle,
        runtime: Runtime,
        keep: list[str],
        names: tuple[str, str],
        skip: Column | None = None,
    ) -> DataFrame:
        model = WorkerModel(self.PREDICTOR, bundle, runtime)
        kind = LongType() if isinstance(_spec(bundle.features).classes[0], int) else StringType()
        added = [StructField(names[0], kind), StructField(names[1], DoubleType())]
        return with_predictions(
            frame, inputs, lambda columns: model().classify(columns), keep=keep, added=added, skip=skip
        )

    def _label(self, frame: DataFrame) -> Column:
        return as_text(frame, str(self.config.label.column))


def _spec(folder: str) -> TextSpec:
    return TextSpec.read(storage.join(folder, FILE_NAME))


def _for_classes(log_probabilities: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Return a model's columns at `places`. A class that it lacks gets next to no probability."""
    return np.where(places == UNKNOWN_CLASS, np.log(_LEAST_PROBABILITY), log_probabilities[:, places])


def _numbers(labels: pa.Array, classes: tuple[int, ...] | tuple[str, ...]) -> pa.Array:
    return pc.index_in(labels, pa.array(map(str, classes))).fill_null(UNKNOWN_CLASS)
