"""Evaluating models that score held-out rows, or rank held-out lists."""

from collections.abc import Mapping

import numpy as np
from pyspark.sql import Column, DataFrame
from pyspark.sql import functions as F

from rec_spark.bundle.manifest import Bundle
from rec_spark.features.fitted import Columns
from rec_spark.lake.columns import column
from rec_spark.lake.inference import WorkerModel, sum_totals
from rec_spark.lake.splits import ROW_HASH, uniform_draw
from rec_spark.metrics.binary import BinaryMetrics
from rec_spark.recommenders.top_k import RECOMMENDER
from rec_spark.serving.runtime import Runtime
from rec_spark.tasks.task import LabelStatistics, ScoringTask
from rec_spark.workspace.manifests import Chart, EvaluationResults

_LABEL = "_rec_spark_label"
_WEIGHT = "_rec_spark_weight"
# A reproducible random number for each row, from which the baseline makes a random order.
_DRAW = "_rec_spark_draw"


def measure_rows(
    frame: DataFrame,
    feature_columns: list[str],
    bundles: Mapping[str, Bundle],
    *,
    label: Column,
    weight: Column,
    task: ScoringTask,
    statistics: LabelStatistics,
    list_key: Column | None,
    effective_row_count: float,
) -> EvaluationResults:
    """Evaluate each bundle and the task's baseline. The charts and the test against chance are for the first bundle."""
    metrics = task.metric_accumulator(statistics)
    models = [WorkerModel(RECOMMENDER, bundle, Runtime()) for bundle in bundles.values()]

    def add(totals: np.ndarray, columns: Columns, lengths: np.ndarray | None) -> None:
        logits = [model().logits(columns) for model in models]
        logits.append(task.baseline_logits(statistics, columns[_DRAW].to_numpy()))
        for method_totals, method_logits in zip(totals, logits, strict=True):
            metrics.add(method_totals, method_logits, columns[_LABEL].to_numpy(), lengths, columns[_WEIGHT].to_numpy())

    inputs = {name: column(name) for name in feature_columns} | {
        _LABEL: label.cast("float"),
        _WEIGHT: weight,
        _DRAW: uniform_draw(F.col(ROW_HASH), "order"),
    }
    method_names = [*bundles, "baseline"]
    totals = sum_totals(frame, inputs, add, shape=(len(method_names), metrics.size), list_key=list_key)
    methods = dict(zip(method_names, map(metrics.summarize, totals), strict=True))

    first_metrics = methods[method_names[0]]
    could_be_luck = task.could_be_luck(first_metrics, statistics, rows=effective_row_count)
    charts: tuple[Chart, ...] = ()
    if isinstance(metrics, BinaryMetrics) and first_metrics:
        charts = _charts(*metrics.curves(totals[0]))
    return EvaluationResults(methods=methods, charts=charts, could_be_luck=could_be_luck)


def _charts(roc: np.ndarray, calibration: np.ndarray) -> tuple[Chart, ...]:
    predicted, _ = calibration
    diagonal = [float(predicted.min()), float(predicted.max())]
    return (
        Chart(
            title="ROC",
            axes=("false positive rate", "true positive rate"),
            lines={"model": tuple(roc.tolist()), "baseline": ([0, 1], [0, 1])},
        ),
        Chart(
            title="Calibration, by tenth of the rows",
            axes=("predicted", "observed"),
            lines={"model": tuple(calibration.tolist()), "ideal": (diagonal, diagonal)},
        ),
    )
