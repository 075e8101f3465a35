"""AUROC and log loss."""

from dataclasses import dataclass

import numpy as np

from rec_spark.metrics import ratio, row_weights
from rec_spark.metrics.definitions import BINARY_METRICS

_LOGIT_BOUND = 13.0


@dataclass(frozen=True)
class BinaryMetrics:
    """The totals are the summed loss, then a weighted histogram of the negatives' logits, then the positives'."""

    bins: int = 2**18
    """By default a bin is 0.0001 wide. Logits in the same bin count as a tie."""

    definitions = BINARY_METRICS

    @property
    def size(self) -> int:
        return 1 + 2 * self.bins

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
        scaled = (np.nan_to_num(logits) + _LOGIT_BOUND) * (self.bins / (2 * _LOGIT_BOUND))
        bins = np.clip(scaled, 0, self.bins - 1).astype(np.int64)
        histogram_starts = np.where(labels > 0.5, 1 + self.bins, 1)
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
        weights, predicted, observed = _sums_by_decile(histograms)
        return _roc_curve(histograms), np.stack([predicted, observed])[:, weights > 0] / weights[weights > 0]

    def calibration_error(self, totals: np.ndarray) -> float:
        """Return the mean distance, over the deciles, between the mean prediction and the share of positives."""
        weights, predicted, observed = _sums_by_decile(_unpack(totals)[1])
        return float(np.abs(predicted - observed).sum() / weights.sum())


def _unpack(totals: np.ndarray) -> tuple[float, np.ndarray]:
    """Return the summed loss, and the histograms [2, bins] of the negatives and the positives."""
    return totals[0], totals[1:].reshape(2, -1)


def _cumulative_shares(histograms: np.ndarray) -> np.ndarray:
    bin_weights = histograms.sum(axis=0)
    # Rounding keeps a bin that ends exactly on a percentile on the same side of it, whatever the weights' unit.
    return ratio(np.cumsum(bin_weights), bin_weights.sum()).round(10)


def _roc_curve(histograms: np.ndarray) -> np.ndarray:
    percentile_bins = np.unique(np.searchsorted(_cumulative_shares(histograms)[:-1], np.arange(1, 100) / 100))
    shares_below = ratio(np.cumsum(histograms, axis=1)[:, percentile_bins], histograms.sum(axis=1, keepdims=True))
    return np.concatenate([np.ones((2, 1)), 1 - shares_below, np.zeros((2, 1))], axis=1)


def _sums_by_decile(histograms: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the weight, the summed prediction and the weight of the positives in each decile of the weight."""
    negatives, positives = histograms
    bin_weights = negatives + positives
    bin_logits = (np.arange(len(bin_weights)) + 0.5) * (2 * _LOGIT_BOUND / len(bin_weights)) - _LOGIT_BOUND
    bin_probabilities = 1 / (1 + np.exp(-bin_logits))
    deciles = np.minimum((_cumulative_shares(histograms) * 10).astype(int), 9)
    weights = np.bincount(deciles, bin_weights)
    predicted = np.bincount(deciles, bin_weights * bin_probabilities)
    return weights, predicted, np.bincount(deciles, positives)
