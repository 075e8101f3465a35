"""A loss as the only metric."""

from dataclasses import dataclass

import numpy as np

from rec_spark.metrics.definitions import Metric


@dataclass(frozen=True)
class MeanLoss:
    """The totals are the weighted sum of the losses, and the rows' weight."""

    metric: Metric
    size = 2

    @property
    def definitions(self) -> tuple[Metric, ...]:
        return (self.metric,)

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        return {self.metric.name: float(totals[0] / totals[1])} if totals[1] else {}
