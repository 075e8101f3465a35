"""A loss as the only metric."""

from dataclasses import dataclass

import numpy as np

from rec_spark.metrics.definitions import Metric


@dataclass(frozen=True)
class MeanLoss:
    """The totals are the weighted sum of the losses, and the sum of the weights."""

    metric: Metric
    size = 2

    @property
    def definitions(self) -> tuple[Metric, ...]:
        return (self.metric,)

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        loss_sum, weight_sum = totals
        return {self.metric.name: float(loss_sum / weight_sum)} if weight_sum else {}
