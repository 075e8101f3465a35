"""How well models score held-out rows, or order held-out lists."""

import math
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
from rec_spark.training.job import LabelStatistics
from rec_spark.workspace.manifests import Chart, EvaluationResults

_LABEL, _WEIGHT, _BASELINE = "_rec_spark_label", "_rec_spark_weight", "_rec_spark_baseline"


def measure_rows(
    frame: DataFrame,
    names: list[str],
    bundles: Mapping[str, Bundle],
    *,
    label: Column,
    weight: Column,
    facts: LabelStatistics,
    list_key: Column | None,
    count: float,
) -> EvaluationResults:
    """The baseline gives every row the training split's rate, or puts each list in a random order.

    `count` is the effective number of rows.
    """
    metrics, models = facts.metrics(), [WorkerModel(RECOMMENDER, bundle, Runtime()) for bundle in bundles.values()]
    baseline = (
        uniform_draw(F.col(ROW_HASH), "order") if facts.list_length else F.lit(math.log(facts.mean / (1 - facts.mean)))
    )

    def add(totals: np.ndarray, columns: Columns, lengths: np.ndarray | None) -> None:
        scores = [*(model().logits(columns) for model in models), columns[_BASELINE].to_numpy()]
        for own_totals, own_scores in zip(totals, scores, strict=True):
            metrics.add(own_totals, own_scores, columns[_LABEL].to_numpy(), lengths, columns[_WEIGHT].to_numpy())

    inputs = {name: column(name) for name in names} | {
        _LABEL: label.cast("float"),
        _WEIGHT: weight,
        _BASELINE: baseline,
    }
    totals = sum_totals(frame, inputs, add, shape=(len(models) + 1, metrics.size), list_key=list_key)
    methods = dict(zip([*bundles, "baseline"], map(metrics.summarize, totals), strict=True))

    # Under no signal, an AUC has about this standard error.
    first, rate = next(iter(methods.values())), 0.5 if facts.list_length else facts.mean
    error = 1 / math.sqrt(12 * max(count, 1) * rate * (1 - rate))
    by_luck = first.get("auroc", first.get("grouped_auc", 0.5)) < 0.5 + 3 * error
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
