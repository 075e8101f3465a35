"""Predicting whether a row is a click, a like or another event that happens or does not."""

import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np

from rec_spark.metrics.binary import BinaryMetrics
from rec_spark.metrics.definitions import BINARY_METRICS, CALIBRATION_ERROR, Metric
from rec_spark.tasks.task import LabelStatistics, ScoringTask, Targets, is_auc_near_chance, sigmoid

if TYPE_CHECKING:
    from torch import Tensor


class Binary(ScoringTask):
    """The loss is binary cross-entropy, and the baseline gives every row the training split's rate."""

    validation_metrics = BINARY_METRICS

    def evaluation_metrics(self, cutoffs: Sequence[int]) -> tuple[Metric, ...]:
        return *BINARY_METRICS, CALIBRATION_ERROR

    def link(self, logits: np.ndarray) -> np.ndarray:
        return sigmoid(logits)

    def summed_loss(self, logits: "Tensor", targets: Targets, label: LabelStatistics) -> "Tensor":
        from rec_spark.tasks.losses import binary_cross_entropy

        return binary_cross_entropy(logits, targets.labels, targets.weights).sum()

    def mean_loss(self, metrics: Mapping[str, float]) -> float:
        return metrics["log_loss"]

    def metric_accumulator(self, label: LabelStatistics, *, is_compact: bool = False) -> BinaryMetrics:
        return BinaryMetrics(bins=2**12) if is_compact else BinaryMetrics()

    def initial_bias(self, label: LabelStatistics) -> float:
        return math.log(label.mean / (1 - label.mean))

    def baseline_logits(self, label: LabelStatistics, draws: np.ndarray) -> np.ndarray:
        return np.full(len(draws), self.initial_bias(label))

    def could_be_luck(self, metrics: Mapping[str, float], label: LabelStatistics, *, rows: float) -> bool:
        return is_auc_near_chance(metrics.get("auroc", 0.5), positive_rate=label.mean, rows=rows)
