"""The metrics of a text model: for one class, for several, and for a number."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from rec_spark.metrics import ratio, row_weights
from rec_spark.metrics.definitions import CLASS_METRICS, CORRELATION_METRICS, MULTILABEL_METRICS
from rec_spark.metrics.regression import RegressionMetrics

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


@dataclass(frozen=True)
class MultilabelMetrics:
    """The totals are those of `ClassMetrics`, after the weight of the rows and that of their unknown classes.

    An unknown class is always missed. All of them count as one class in the macro average.
    """

    classes: int
    threshold: float = 0.0
    """The logit above which a class is predicted."""
    definitions = MULTILABEL_METRICS

    @property
    def size(self) -> int:
        return 3 + 3 * self.classes

    def add(self, totals: np.ndarray, logits: np.ndarray, targets: np.ndarray, weights: np.ndarray) -> None:
        """Add logits [B, classes], targets [B, classes + 1] and weights [B]."""
        weights, actual, predicted = row_weights(weights, len(targets)), targets[:, :-1], logits > self.threshold
        losses = (np.logaddexp(0, logits) - actual * logits).mean(axis=1)
        sums = [weights.sum(), weights @ targets[:, -1], weights @ losses]
        totals += np.concatenate([sums, weights @ actual, weights @ predicted, weights @ (actual * predicted)])

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        (weight, unknown), (summed_loss, (actual, predicted, correct)) = totals[:2], _unpack(totals[2:])
        if not weight:
            return {}
        sizes, hits = np.append(actual + predicted, unknown), np.append(2 * correct, 0)
        return {
            "micro_f1": float(ratio(hits.sum(), sizes.sum())),
            "macro_f1": float(ratio(hits, sizes).sum() / max(np.count_nonzero(sizes), 1)),
            "log_loss": float(summed_loss / weight),
        }


@dataclass(frozen=True)
class CorrelationMetrics:
    """The totals are the errors, the moments of the standardized values, and a histogram of labels by predictions.

    Values in one bin count as a tie in Spearman's correlation. A correlation with a constant is 0.
    """

    mean: float
    deviation: float
    quantiles: tuple[float, ...]
    """Those of the training labels."""
    definitions = CORRELATION_METRICS

    @cached_property
    def _edges(self) -> tuple[np.ndarray, np.ndarray]:
        values = np.unique(self.quantiles)
        label_edges = (values[1:] + values[:-1]) / 2
        # Predictions also fall between the labels, and those of a weak model crowd around the mean.
        around_mean = self.mean + self.deviation * np.sinh(np.linspace(-8, 8, 256)) / 300
        return label_edges, np.union1d(label_edges, around_mean)

    @property
    def size(self) -> int:
        return 8 + (len(self._edges[0]) + 1) * (len(self._edges[1]) + 1)

    def add(self, totals: np.ndarray, outputs: np.ndarray, labels: np.ndarray, weights: np.ndarray) -> None:
        """Add predictions [B, 1], labels [B] and weights [B]."""
        weights, predictions = row_weights(weights, len(labels)), outputs[:, 0]
        RegressionMetrics().add(totals[:3], predictions, labels, None, weights)
        x, y = (labels - self.mean) / self.deviation, (predictions - self.mean) / self.deviation
        totals[3:8] += np.stack([x, y, x * x, y * y, x * y]) @ weights
        label_edges, prediction_edges = self._edges
        bins = np.searchsorted(label_edges, labels), np.searchsorted(prediction_edges, predictions)
        np.add.at(totals[8:].reshape(len(label_edges) + 1, -1), bins, weights)

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        if not totals[0]:
            return {}
        shares = totals[8:].reshape(len(self._edges[0]) + 1, -1) / totals[0]
        x_shares, y_shares = shares.sum(axis=1), shares.sum(axis=0)
        x, y = (np.cumsum(each) - each / 2 - 0.5 for each in (x_shares, y_shares))
        spearman = _correlation(0, 0, x_shares @ x**2, y_shares @ y**2, x @ shares @ y)
        errors = RegressionMetrics().summarize(totals[:3])
        return errors | {"pearson": _correlation(*totals[3:8] / totals[0]), "spearman": spearman}


def _correlation(x: float, y: float, x_squared: float, y_squared: float, product: float) -> float:
    """Return the correlation of two variables of about unit scale, from the means of these terms."""
    variances = np.array([x_squared - x**2, y_squared - y**2])
    return float((product - x * y) / np.sqrt(variances.prod())) if variances.min() > 1e-12 else 0.0


def precision_and_recall(totals: np.ndarray, classes: int) -> dict[str, np.ndarray]:
    """Return those of each class. They are 0 where it has no predictions or no rows."""
    actual, predicted, correct = totals[-3 * classes :].reshape(3, -1)
    return {"precision": ratio(correct, predicted), "recall": ratio(correct, actual)}


def _unpack(totals: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the summed loss, and the actual, predicted and correct weights as [3, classes]."""
    return totals[0], totals[1:].reshape(3, -1)
