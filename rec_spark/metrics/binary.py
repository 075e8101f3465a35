"""AUROC and log loss."""

import numpy as np

# Logits are counted in bins 0.0001 wide. Only the order within a bin is lost, and counts as a tie.
_BINS, _REACH = 2**18, 13.0


class BinaryMetrics:
    """The totals are the summed loss, then a histogram of logits for the negatives and one for the positives."""

    size = 1 + 2 * _BINS

    def add(self, totals: np.ndarray, scores: np.ndarray, labels: np.ndarray, lengths: np.ndarray | None) -> None:
        logits = scores.astype(np.float64)
        totals[0] += np.sum(np.logaddexp(0, logits) - labels * logits)
        bins = np.clip((np.nan_to_num(logits) + _REACH) * (_BINS / (2 * _REACH)), 0, _BINS - 1).astype(np.int64)
        np.add.at(totals, 1 + bins + _BINS * (labels > 0.5), 1.0)

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        negatives, positives = totals[1:].reshape(2, _BINS)
        rows, pairs = totals[1:].sum(), negatives.sum() * positives.sum()
        metrics = {"auroc": float(positives @ (np.cumsum(negatives) - negatives / 2) / pairs)} if pairs else {}
        return metrics | ({"log_loss": float(totals[0] / rows)} if rows else {})

    def curves(self, totals: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Points of the ROC curve, then each tenth of the rows' mean prediction and share of positives: [2, P] each."""
        counts = totals[1:].reshape(2, _BINS)
        passed = np.cumsum(counts.sum(axis=0)) / counts.sum()
        edges = np.unique(np.searchsorted(passed, np.linspace(0, 1, 101)[1:-1]))
        below = np.cumsum(counts, axis=1)[:, edges] / np.maximum(counts.sum(axis=1, keepdims=True), 1)
        roc = np.concatenate([np.ones((2, 1)), 1 - below, np.zeros((2, 1))], axis=1)

        predicted = 1 / (1 + np.exp(_REACH - (np.arange(_BINS) + 0.5) * (2 * _REACH / _BINS)))
        tenth = np.minimum((passed * 10).astype(int), 9)
        rows, *sums = (np.bincount(tenth, own) for own in (counts.sum(0), counts.sum(0) * predicted, counts[1]))
        return roc, np.stack(sums)[:, rows > 0] / rows[rows > 0]
