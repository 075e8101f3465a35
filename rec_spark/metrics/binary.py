"""AUROC and log loss."""

import numpy as np

from rec_spark.metrics import ratio, row_weights
from rec_spark.metrics.definitions import BINARY_METRICS

# Logits are counted in a histogram whose bins are 0.0001 wide. Logits in the same bin count as a tie.
_BINS = 2**18
_LOGIT_BOUND = 13.0


class BinaryMetrics:
    """The totals are the summed loss, then a weighted histogram of the negatives' logits, then the positives'."""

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
        scaled = (np.nan_to_num(logits) + _LOGIT_BOUND) * (_BINS / (2 * _LOGIT_BOUND))
        bins = np.clip(scaled, 0, _BINS - 1).astype(np.int64)
        histogram_starts = np.where(labels > 0.5, 1 + _BINS, 1)
        np.add.at(totals, histogram_starts + bins, weights)

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        loss_sum, histograms = _unpack(totals)
        metrics = {}
        has_both_labels = histograms.any(axis=1).all()
        if has_both_labels:
            negatives, positives = histograms / histograms.sum(axis=1, keepdims=True)
            # A positive beats the negatives in lower bins, and half of those in its own bin.
            metrics["auroc"] = float(positives @ (np.cumsum(negatives) - negatives / 2))
        if histograms.any():
            metrics["log_loss"] = float(loss_sum / histograms.sum())
        return metrics

    def curves(self, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the points of the ROC curve and of the calibration curve, each as an array [2, P].

        The calibration curve has the mean prediction and the share of positives in each decile of the weight. It has
        no points if the total weight is 0.
        """
        _, histograms = _unpack(totals)
        bin_weights = histograms.sum(axis=0)
        # Rounding keeps a bin that ends exactly on a percentile on the same side of it, whatever the weights' unit.
        cumulative_shares = ratio(np.cumsum(bin_weights), bin_weights.sum()).round(10)
        return _roc_curve(histograms, cumulative_shares), _calibration_curve(histograms, cumulative_shares)


def _unpack(totals: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the summed loss, and the histograms [2, bins] of the negatives and the positives."""
    return totals[0], totals[1:].reshape(2, _BINS)


def _roc_curve(histograms: np.ndarray, cumulative_shares: np.ndarray) -> np.ndarray:
    percentile_bins = np.unique(np.searchsorted(cumulative_shares[:-1], np.arange(1, 100) / 100))
    shares_below = ratio(np.cumsum(histograms, axis=1)[:, percentile_bins], histograms.sum(axis=1, keepdims=True))
    return np.concatenate([np.ones((2, 1)), 1 - shares_below, np.zeros((2, 1))], axis=1)


def _calibration_curve(histograms: np.ndarray, cumulative_shares: np.ndarray) -> np.ndarray:
    negatives, positives = histograms
    bin_weights = negatives + positives
    bin_logits = (np.arange(_BINS) + 0.5) * (2 * _LOGIT_BOUND / _BINS) - _LOGIT_BOUND
    bin_probabilities = 1 / (1 + np.exp(-bin_logits))
    deciles = np.minimum((cumulative_shares * 10).astype(int), 9)
    weights = np.bincount(deciles, bin_weights)
    predicted = np.bincount(deciles, bin_weights * bin_probabilities)
    observed = np.bincount(deciles, positives)
    return np.stack([predicted, observed])[:, weights > 0] / weights[weights > 0]
