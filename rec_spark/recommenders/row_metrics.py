"""How well models score held-out rows, or order held-out lists."""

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

_LABEL, _WEIGHT, _DRAW = "_rec_spark_label", "_rec_spark_weight", "_rec_spark_draw"


def measure_rows(
    frame: DataFrame,
    names: list[str],
    bundles: Mapping[str, Bundle],
    *,
    label: Column,
    weight: Column,
    task: ScoringTask,
    statistics: LabelStatistics,
    list_key: Column | None,
    count: float,
) -> EvaluationResults:
    """Measure each bundle and the task's baseline. `count` is the effective number of rows."""
    metrics = task.metric_accumulator(statistics)
    models = [WorkerModel(RECOMMENDER, bundle, Runtime()) for bundle in bundles.values()]

    def add(totals: np.ndarray, columns: Columns, lengths: np.ndarray | None) -> None:
        logits = [model().logits(columns) for model in models]
        logits.append(task.baseline_logits(statistics, columns[_DRAW].to_numpy()))
        for method_totals, method_logits in zip(totals, logits, strict=True):
            metrics.add(method_totals, method_logits, columns[_LABEL].to_numpy(), lengths, columns[_WEIGHT].to_numpy())

    inputs = {name: column(name) for name in names} | {
        _LABEL: label.cast("float"),
        _WEIGHT: weight,
        _DRAW: uniform_draw(F.col(ROW_HASH), "order"),
    }
    totals = sum_totals(frame, inputs, add, shape=(len(models) + 1, metrics.size), list_key=list_key)
    methods = dict(zip([*bundles, "baseline"], map(metrics.summarize, totals), strict=True))

    first = next(iter(methods.values()))
    by_luck = task.could_be_luck(first, statistics, rows=count)
    charts = _charts(*metrics.curves(totals[0])) if isinstance(metrics, BinaryMetrics) and first else ()
    return EvaluationResults(methods=methods, charts=charts, could_be_luck=by_luck)


def _charts(roc: np.ndarray, calibration: np.ndarray) -> tuple[Chart, ...]:
    ends = [float(calibration[0].min()), float(calibration[0].max())]
    return (
        Chart(
            title="ROC",
            axes=("false positive rate", "true positive rate"),
            lines={"model": tuple(roc.tolist()), "baseline": ([0, 1], [0, 1])},
        ),
        Chart(
            title="Calibration, by tenth of the rows",
            axes=("predicted", "observed"),
            lines={"model": tuple(calibration.tolist()), "ideal": (ends, ends)},
        ),
    )
