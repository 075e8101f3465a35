"""Accuracy, F1, Matthews correlation and log loss."""

from dataclasses import dataclass

import numpy as np

from rec_spark.metrics import ratio, row_weights
from rec_spark.metrics.definitions import CLASS_METRICS

# The label of a row whose class the model lacks.
UNKNOWN_CLASS = -1


@dataclass(frozen=True)
class ClassMetrics:
    """The totals are the summed loss, then for each class the weight of its rows, predictions and right predictions.

    A row of `UNKNOWN_CLASS` is always predicted wrongly, and is left out of the log loss. It is among the predictions
    and not among any class's rows, so the difference between the two is the weight of such rows.
    """

    classes: int
    definitions = CLASS_METRICS

    @property
    def size(self) -> int:
        return 1 + 3 * self.classes

    def add(
        self, totals: np.ndarray, log_probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        """Add rows, as [B, classes], [B] and [B]. Only the weights' ratios matter."""
        weights = row_weights(weights, len(labels))
        predicted = log_probabilities.argmax(axis=1)
        known = np.flatnonzero((labels != UNKNOWN_CLASS) & (weights > 0))
        right = labels == predicted
        totals[0] -= np.sum(weights[known] * log_probabilities[known, labels[known]])
        counted = ((labels[known], weights[known]), (predicted, weights), (labels[right], weights[right]))
        totals[1:] += np.concatenate([np.bincount(ids, amounts, self.classes) for ids, amounts in counted])

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        """Of two classes F1 is the second's. Of more it is the mean over those that occur, with the unknown as one."""
        counts = totals[1:].reshape(3, -1)
        known_weight, total_weight, _ = counts.sum(axis=1)
        if not total_weight:
            return {}
        actual, predicted, right = counts / total_weight
        # The two sums add the same weights in different orders, so they may differ by rounding alone.
        unknown_share = round(1 - known_weight / total_weight, 10)
        actual, predicted, right = np.append(actual, unknown_share), np.append(predicted, 0), np.append(right, 0)
        deviation = np.sqrt((predicted.sum() ** 2 - predicted @ predicted) * (actual.sum() ** 2 - actual @ actual))
        f1 = ratio(2 * right, actual + predicted)
        metrics = {
            "mcc": float((right.sum() - actual @ predicted) / deviation) if deviation > 0 else 0.0,
            "accuracy": float(right.sum()),
            "f1": float(f1[1] if self.classes == 2 else f1[actual + predicted > 0].mean()),
        }
        if known_weight:
            metrics["log_loss"] = float(totals[0] / known_weight)
        return metrics

    def by_class(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        """Each class's `precision` and `recall`, which are 0 where it has no predictions or no rows."""
        actual, predicted, right = totals[1:].reshape(3, -1)
        return {"precision": ratio(right, predicted), "recall": ratio(right, actual)}
