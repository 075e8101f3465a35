"""RMSE and MAE."""

import numpy as np

from rec_spark.metrics import row_weights
from rec_spark.metrics.definitions import REGRESSION_METRICS


class RegressionMetrics:
    """The totals are the weight, the squared errors and the absolute errors."""

    definitions = REGRESSION_METRICS
    size = 3

    def add(
        self,
        totals: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        lengths: np.ndarray | None,
        weights: np.ndarray | None = None,
    ) -> None:
        errors = scores.astype(np.float64) - labels
        weights = row_weights(weights, len(errors))
        totals += weights.sum(), weights @ np.square(errors), weights @ np.abs(errors)

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        weight, squared, absolute = map(float, totals)
        return {"rmse": (squared / weight) ** 0.5, "mae": absolute / weight} if weight else {}
