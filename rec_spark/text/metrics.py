"""The classification metrics: accuracy, F1, the Matthews correlation coefficient (MCC) and log loss."""

from dataclasses import dataclass

import numpy as np

from rec_spark.metrics import ratio, row_weights
from rec_spark.metrics.definitions import CLASS_METRICS

# The label of a row whose class the model lacks.
UNKNOWN_CLASS = -1


@dataclass(frozen=True)
class ClassMetrics:
    """The totals are the summed loss, and then each class's weight of rows, of predictions and of correct predictions.

    A row of `UNKNOWN_CLASS` is always predicted wrongly, and is left out of the log loss. It counts as a prediction
    but not as a row of any class, so the difference between the two sums is the weight of such rows.
    """

    classes: int
    definitions = CLASS_METRICS

    @property
    def size(self) -> int:
        return 1 + 3 * self.classes

    def add(
        self, totals: np.ndarray, log_probabilities: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> None:
        """Add log probabilities [B, classes], labels [B] and weights [B]. Only the weights' ratios matter."""
        weights = row_weights(weights, len(labels))
        predicted = log_probabilities.argmax(axis=1)
        known = np.flatnonzero((labels != UNKNOWN_CLASS) & (weights > 0))
        correct = labels == predicted
        summed_loss = -np.sum(weights[known] * log_probabilities[known, labels[known]])
        actual_weights = np.bincount(labels[known], weights[known], self.classes)
        predicted_weights = np.bincount(predicted, weights, self.classes)
        correct_weights = np.bincount(labels[correct], weights[correct], self.classes)
        totals += np.concatenate([[summed_loss], actual_weights, predicted_weights, correct_weights])

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        """Compute the metrics from the totals.

        With two classes, F1 is that of the second. With more, it is the macro average over the classes that occur,
        where all unknown labels count as one class.
        """
        summed_loss, class_weights = _unpack(totals)
        known_weight, total_weight, _ = class_weights.sum(axis=1)
        if not total_weight:
            return {}
        actual, predicted, correct = class_weights / total_weight
        # The two sums add the same weights in different orders, so they may differ by rounding alone.
        unknown_share = round(1 - known_weight / total_weight, 10)
        actual = np.append(actual, unknown_share)
        predicted = np.append(predicted, 0)
        correct = np.append(correct, 0)

        covariance = correct.sum() - actual @ predicted
        deviation = np.sqrt((predicted.sum() ** 2 - predicted @ predicted) * (actual.sum() ** 2 - actual @ actual))
        f1 = ratio(2 * correct, actual + predicted)
        metrics = {
            "mcc": float(covariance / deviation) if deviation > 0 else 0.0,
            "accuracy": float(correct.sum()),
            "f1": float(f1[1] if self.classes == 2 else f1[actual + predicted > 0].mean()),
        }
        if known_weight:
            metrics["log_loss"] = float(summed_loss / known_weight)
        return metrics

    def by_class(self, totals: np.ndarray) -> dict[str, np.ndarray]:
        """Return each class's `precision` and `recall`, which are 0 where it has no predictions or no rows."""
        _, (actual, predicted, correct) = _unpack(totals)
        return {"precision": ratio(correct, predicted), "recall": ratio(correct, actual)}


def _unpack(totals: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the summed loss, and the actual, predicted and correct weights as [3, classes]."""
    return totals[0], totals[1:].reshape(3, -1)
