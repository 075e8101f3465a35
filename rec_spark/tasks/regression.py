"""Predicting a number, such as a rating or the time watched."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from rec_spark.metrics.definitions import REGRESSION_METRICS
from rec_spark.metrics.regression import RegressionMetrics
from rec_spark.tasks.task import LabelStatistics, ScoringTask, Targets

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class Regression(ScoringTask):
    """The network predicts the standardized label, so that its unit does not act as a learning rate.

    The loss is half the squared error, and the baseline gives every row the training split's mean.
    """

    mean: float = 0.0
    deviation: float = 1.0

    label_kind = "label"
    validation_metrics = REGRESSION_METRICS

    def rescaled(self, outputs: np.ndarray) -> np.ndarray:
        return self.mean + self.deviation * outputs.astype(np.float64)

    def summed_loss(self, logits: "Tensor", targets: Targets, label: LabelStatistics) -> "Tensor":
        losses = (logits - (targets.labels - self.mean) / self.deviation).square() / 2
        return (losses if targets.weights is None else losses * targets.weights).sum()

    def mean_loss(self, metrics: Mapping[str, float]) -> float:
        return (metrics["rmse"] / self.deviation) ** 2 / 2

    def metric_accumulator(self, label: LabelStatistics, *, is_compact: bool = False) -> RegressionMetrics:
        return RegressionMetrics()

    def baseline_logits(self, label: LabelStatistics, draws: np.ndarray) -> np.ndarray:
        return np.full(len(draws), self.mean)

    def could_be_luck(self, metrics: Mapping[str, float], label: LabelStatistics, *, rows: float) -> bool:
        # With no relation between the scores and the labels, the correlation has a standard error of 1 / sqrt(rows).
        explained_share = 1 - (metrics.get("rmse", self.deviation) / self.deviation) ** 2
        return explained_share < 9 / max(rows, 1)
