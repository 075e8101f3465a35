"""Measure text models on a held-out split's raw rows, beside a baseline that gives every row the same answer."""

from collections.abc import Mapping

import numpy as np
import pyarrow as pa
from pyspark.sql import functions as F

from rec_spark.bundle.manifest import Bundle
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.text import TextConfig
from rec_spark.datasets.splitting import split_rows
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns
from rec_spark.lake.arrow import repartition_evenly
from rec_spark.lake.columns import column
from rec_spark.lake.inference import WorkerModel, sum_totals
from rec_spark.lake.splits import ROW_HASH
from rec_spark.metrics.intervals import GROUPS, jackknife
from rec_spark.past.weights import effective_rows, row_weight
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.parsing import require
from rec_spark.text.labels import MEANINGS
from rec_spark.text.metrics import UNKNOWN_CLASS, precision_and_recall
from rec_spark.text.preparation import LABEL_VALUE, with_labels
from rec_spark.text.tasks import MIN_PROBABILITY, TextTask, class_indices
from rec_spark.text.tokens import read_spec
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import Chart, EvaluationResults, IngestManifest, PrepareManifest
from rec_spark.workspace.omissions import Omissions

TEXT_PREDICTOR = "rec_spark.text.predictor:TextPredictor"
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
    """Measure each bundle, and the task's trivial baseline."""
    task = read_spec(context.path(prepared.features)).task
    required_columns = [required for bundle in bundles.values() for required in required_text_columns(bundle)]
    frame = split_rows(context, config, ingested, prepared.split, also=required_columns).in_split(split_name)
    require(frame, required_columns, source="the data")
    frame = with_labels(config, frame, task.label).where(F.col(LABEL_VALUE).isNotNull())

    metrics = task.metrics
    models = [_AlignedModel(bundle, task) for bundle in bundles.values()]
    prior, baseline_metrics = task.baseline(np.array(prepared.class_shares))

    def add(totals: np.ndarray, columns: Columns, _: object) -> None:
        targets = task.targets(columns[LABEL_VALUE])
        methods = [(metrics, model.outputs(columns)) for model in models]
        methods.append((baseline_metrics, np.tile(prior, (len(targets), 1))))
        weights, groups = columns[_WEIGHT].to_numpy(), columns[_GROUP].to_numpy()
        for method_totals, (method_metrics, outputs) in zip(totals, methods, strict=True):
            for group, group_totals in enumerate(method_totals.reshape(GROUPS, -1)):
                rows = groups == group
                method_metrics.add(group_totals, outputs[rows], targets[rows], weights[rows])

    weight = row_weight(config.label)
    inputs = {required.name: column(required.name) for required in required_columns}
    inputs |= {LABEL_VALUE: F.col(LABEL_VALUE), _WEIGHT: weight}
    inputs[_GROUP] = F.pmod(F.xxhash64(F.col(ROW_HASH), F.lit("group")), F.lit(GROUPS))
    method_names = [*bundles, "baseline"]
    shape, workers = (len(method_names), GROUPS * metrics.size), models[0].model.workers(context.spark)
    totals = sum_totals(repartition_evenly(frame), inputs, add, shape=shape, workers=workers)
    by_group = dict(zip(method_names, totals.reshape(-1, GROUPS, metrics.size), strict=True))
    methods = {name: metrics.summarize(groups.sum(axis=0)) for name, groups in by_group.items()}
    replicates = {name: jackknife(groups, metrics.summarize) for name, groups in by_group.items()}

    omissions, charts = Omissions(), []
    if task.classes:
        with omissions.optional("the charts"):
            charts.append(_class_chart(by_group[method_names[0]].sum(axis=0), len(task.classes)))
    results = EvaluationResults.with_intervals(methods, replicates, charts=charts, omitted=omissions.reasons)
    row_count = effective_rows(frame, weight) if config.label.weight else prepared.rows[split_name]
    return results.model_copy(update={"could_be_luck": _could_be_luck(results, row_count)})


def _could_be_luck(results: EvaluationResults, row_count: float) -> bool:
    if gain := results.differences["baseline"].get("micro_f1"):
        return gain[0] <= 0
    # By chance alone, a correlation is near 0 with a standard error of 1 / sqrt(rows). Three of those are allowed.
    metrics = next(iter(results.methods.values()))
    return metrics.get("mcc", metrics.get("pearson", 0)) < 3 / max(row_count, 1) ** 0.5


class _AlignedModel:
    """A model whose outputs are matched by name to the current ones, since a champion may have other classes."""

    def __init__(self, bundle: Bundle, task: TextTask) -> None:
        own = read_spec(bundle.features).task
        if own.label.task != task.label.task:
            raise RecSparkError(f"it predicts {MEANINGS[own.label.task]}, and not {MEANINGS[task.label.task]}")
        self.model = WorkerModel(TEXT_PREDICTOR, bundle, Runtime(), has_light_imports=False)
        self._indices = class_indices(pa.array(task.output_names), tuple(own.output_names))

    def outputs(self, columns: Columns) -> np.ndarray:
        """Return [B, current outputs]. A class that the model lacks gets a probability near 0."""
        aligned = self.model().outputs(columns)[:, self._indices]
        return np.where(self._indices == UNKNOWN_CLASS, np.log(MIN_PROBABILITY), aligned)


def _class_chart(totals: np.ndarray, classes: int) -> Chart:
    positions = [float(position) for position in range(classes)]
    lines = {name: (positions, values.tolist()) for name, values in precision_and_recall(totals, classes).items()}
    return Chart(title="By class", axes=("the class's place in sorted order", ""), lines=lines)
