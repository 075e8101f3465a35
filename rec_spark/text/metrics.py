"""Accuracy, F1, Matthews correlation and log loss."""

from dataclasses import dataclass

import numpy as np


@dataclass(frozen=True)
class ClassMetrics:
    """The totals are the summed loss, then for each class its rows, its predictions and its right predictions."""

    classes: int

    @property
    def size(self) -> int:
        return 1 + 3 * self.classes

    def add(self, totals: np.ndarray, log_probabilities: np.ndarray, labels: np.ndarray) -> None:
        """[B, classes] and [B]."""
        predicted = log_probabilities.argmax(axis=1)
        totals[0] -= log_probabilities[np.arange(len(labels)), labels].sum(dtype=np.float64)
        counted = (labels, predicted, labels[labels == predicted])
        totals[1:] += np.concatenate([np.bincount(own, minlength=self.classes) for own in counted])

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        """Of two classes F1 is the second's, and of more it is the mean over those that occur."""
        actual, predicted, right = totals[1:].reshape(3, -1)
        rows, occurs = actual.sum(), actual + predicted > 0
        spread = np.sqrt((rows**2 - predicted @ predicted) * (rows**2 - actual @ actual))
        f1 = 2 * right / np.maximum(actual + predicted, 1)
        return {
            "mcc": float((right.sum() * rows - actual @ predicted) / spread) if spread else 0.0,
            "accuracy": float(right.sum() / rows),
            "f1": float(f1[1] if self.classes == 2 else f1[occurs].mean()),
            "log_loss": float(totals[0] / rows),
        }
