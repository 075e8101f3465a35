"""AUROC and log loss."""

import numpy as np

from rec_spark.metrics import ratio, row_weights
from rec_spark.metrics.definitions import BINARY_METRICS

# Logits are counted in bins 0.0001 wide. Only the order within a bin is lost, and counts as a tie.
_BINS, _REACH = 2**18, 13.0


class BinaryMetrics:
    """The totals are the summed loss, then a weighted histogram of logits for the negatives and for the positives."""

    definitions = BINARY_METRICS
    size = 1 + 2 * _BINS

    def add(
        self,
        totals: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        lengths: np.ndarray | None,
        weights: np.ndarray | None = None,
    ) -> None:
        logits = scores.astype(np.float64)
        weights = row_weights(weights, len(logits))
        totals[0] += np.sum(weights * (np.logaddexp(0, logits) - labels * logits))
        bins = np.clip((np.nan_to_num(logits) + _REACH) * (_BINS / (2 * _REACH)), 0, _BINS - 1).astype(np.int64)
        np.add.at(totals, 1 + bins + _BINS * (labels > 0.5), weights)

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        counts = totals[1:].reshape(2, _BINS)
        metrics = {}
        if counts.any(axis=1).all():
            negatives, positives = counts / counts.sum(axis=1, keepdims=True)
            metrics["auroc"] = float(positives @ (np.cumsum(negatives) - negatives / 2))
        if counts.any():
            metrics["log_loss"] = float(totals[0] / counts.sum())
        return metrics

    def curves(self, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points of the ROC curve, then each tenth of the weight's mean prediction and share of positives.

        Both are [2, P]. Where the total weight is 0, the second has no points.
        """
        counts = totals[1:].reshape(2, _BINS)
        by_bin = counts.sum(axis=0)
        # Rounding keeps a bin that ends exactly on a percentile on the same side of it, whatever the weights' unit.
        passed = ratio(np.cumsum(by_bin), by_bin.sum()).round(10)
        edges = np.unique(np.searchsorted(passed[:-1], np.arange(1, 100) / 100))
        below = ratio(np.cumsum(counts, axis=1)[:, edges], counts.sum(axis=1, keepdims=True))
        roc = np.concatenate([np.ones((2, 1)), 1 - below, np.zeros((2, 1))], axis=1)

        predicted = 1 / (1 + np.exp(_REACH - (np.arange(_BINS) + 0.5) * (2 * _REACH / _BINS)))
        tenth = np.minimum((passed * 10).astype(int), 9)
        weight, *sums = (np.bincount(tenth, values) for values in (by_bin, by_bin * predicted, counts[1]))
        return roc, np.stack(sums)[:, weight > 0] / weight[weight > 0]
