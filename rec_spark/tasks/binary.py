"""Predicting whether a row is a click, a like or another event that happens or does not."""

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from rec_spark.metrics.binary import BinaryMetrics
from rec_spark.metrics.definitions import BINARY_METRICS
from rec_spark.tasks.task import LabelStatistics, ScoringTask, Targets, is_auc_near_chance, sigmoid

if TYPE_CHECKING:
    from torch import Tensor


class Binary(ScoringTask):
    """The loss is binary cross-entropy, and the baseline gives every row the training split's rate."""

    validation_metrics = BINARY_METRICS

    def link(self, logits: np.ndarray) -> np.ndarray:
        return sigmoid(logits)

    def summed_loss(self, logits: "Tensor", targets: Targets, label: LabelStatistics) -> "Tensor":
        from rec_spark.tasks.losses import binary_cross_entropy

        return binary_cross_entropy(logits, targets.labels, targets.weights).sum()

    def metric_accumulator(self, label: LabelStatistics) -> BinaryMetrics:
        return BinaryMetrics()

    def baseline_logits(self, label: LabelStatistics, draws: np.ndarray) -> np.ndarray:
        return np.full(len(draws), math.log(label.mean / (1 - label.mean)))

    def could_be_luck(self, metrics: Mapping[str, float], label: LabelStatistics, *, rows: float) -> bool:
        return is_auc_near_chance(metrics.get("auroc", 0.5), positive_rate=label.mean, rows=rows)
