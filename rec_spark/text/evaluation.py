"""Measure text classifiers on a held-out split's raw rows, beside a baseline that predicts the class priors."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from pyspark.sql import functions as F

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.text import TextConfig
from rec_spark.datasets.splitting import split_rows
from rec_spark.features.fitted import Columns
from rec_spark.lake.arrow import repartition_evenly
from rec_spark.lake.columns import column
from rec_spark.lake.inference import WorkerModel, sum_totals
from rec_spark.lake.splits import ROW_HASH
from rec_spark.metrics.intervals import GROUPS, jackknife
from rec_spark.past.weights import effective_rows, row_weight
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.parsing import require
from rec_spark.text.metrics import UNKNOWN_CLASS, ClassMetrics
from rec_spark.text.preparation import class_indices, label_text
from rec_spark.text.tokens import Classes, read_spec
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import Chart, EvaluationResults, IngestManifest, PrepareManifest
from rec_spark.workspace.omissions import Omissions

TEXT_PREDICTOR = "rec_spark.text.predictor:TextPredictor"
_MIN_PROBABILITY = 1e-12
_CLASS = "_rec_spark_class"
_WEIGHT = "_rec_spark_weight"
_GROUP = "_rec_spark_group"


def required_text_columns(bundle: Bundle) -> list[RequiredColumn]:
    return [RequiredColumn(name, "text", "The model") for name in read_spec(bundle.features).columns]


def measure_with_baseline(
    context: Context,
    config: TextConfig,
    ingested: IngestManifest,
    prepared: PrepareManifest,
    split_name: str,
    bundles: Mapping[str, Bundle],
) -> EvaluationResults:
    """Measure each bundle, and a baseline that gives every row the classes' shares of the training split."""
    classes = read_spec(context.path(prepared.features)).classes
    required_columns = [required for bundle in bundles.values() for required in required_text_columns(bundle)]
    frame = split_rows(context, config, ingested, prepared.split, also=required_columns).in_split(split_name)
    require(frame, required_columns, source="the data")

    metrics = ClassMetrics(len(classes))
    models = [_AlignedModel(bundle, classes) for bundle in bundles.values()]
    log_prior = np.log(np.maximum(prepared.class_shares, _MIN_PROBABILITY))

    def add(totals: np.ndarray, columns: Columns, _: object) -> None:
        labels = class_indices(columns[_CLASS], classes).to_numpy()
        predictions = [model.log_probabilities(columns) for model in models]
        predictions.append(np.tile(log_prior, (len(labels), 1)))
        weights, groups = columns[_WEIGHT].to_numpy(), columns[_GROUP].to_numpy()
        for method_totals, log_probabilities in zip(totals, predictions, strict=True):
            for group, group_totals in enumerate(method_totals.reshape(GROUPS, -1)):
                rows = groups == group
                metrics.add(group_totals, log_probabilities[rows], labels[rows], weights[rows])

    weight = row_weight(config.label)
    inputs = {required.name: column(required.name) for required in required_columns}
    inputs |= {_CLASS: label_text(config, frame), _WEIGHT: weight}
    inputs[_GROUP] = F.pmod(F.xxhash64(F.col(ROW_HASH), F.lit("group")), F.lit(GROUPS))
    method_names = [*bundles, "baseline"]
    totals = sum_totals(repartition_evenly(frame), inputs, add, shape=(len(method_names), GROUPS * metrics.size))
    by_group = dict(zip(method_names, totals.reshape(-1, GROUPS, metrics.size), strict=True))
    methods = {name: metrics.summarize(groups.sum(axis=0)) for name, groups in by_group.items()}
    replicates = {name: jackknife(groups, metrics.summarize) for name, groups in by_group.items()}

    row_count = effective_rows(frame, weight) if config.label.weight else prepared.rows[split_name]
    # By chance alone, the MCC is near 0 with a standard error of 1 / sqrt(rows). Three of those are allowed.
    could_be_luck = methods[method_names[0]].get("mcc", 0) < 3 / max(row_count, 1) ** 0.5
    omissions, charts = Omissions(), []
    with omissions.optional("the charts"):
        charts.append(_class_chart(metrics, by_group[method_names[0]].sum(axis=0)))
    return EvaluationResults.with_intervals(
        methods, replicates, charts=charts, could_be_luck=could_be_luck, omitted=omissions.reasons
    )


class _AlignedModel:
    """A model whose classes are matched by name to the current ones, since a champion may have other classes."""

    def __init__(self, bundle: Bundle, classes: Classes) -> None:
        self._model = WorkerModel(TEXT_PREDICTOR, bundle, Runtime())
        self._indices = class_indices(pa.array(map(str, classes)), read_spec(bundle.features).classes).to_numpy()

    def log_probabilities(self, columns: Columns) -> np.ndarray:
        """Return [B, current classes]. A class that the model lacks gets a probability near 0."""
        aligned = self._model().log_probabilities(columns)[:, self._indices]
        return np.where(self._indices == UNKNOWN_CLASS, np.log(_MIN_PROBABILITY), aligned)


def _class_chart(metrics: ClassMetrics, totals: np.ndarray) -> Chart:
    positions = [float(position) for position in range(metrics.classes)]
    lines = {name: (positions, values.tolist()) for name, values in metrics.by_class(totals).items()}
    return Chart(title="By class", axes=("the class's place in sorted order", ""), lines=lines)
