"""A retriever's validation metrics: its loss, and its top-k metrics under each candidate weight of the trend."""

from dataclasses import dataclass

import numpy as np

from rec_spark.metrics.definitions import RETRIEVAL_VALIDATION_METRICS, SOFTMAX_LOSS, VALIDATION_DEPTH

TREND_WEIGHT = "trend_weight"
# With the last, the lists are those of the trend alone.
TREND_WEIGHTS = (0.5, 0.75, 1.0, 1.5, 2.0, 3.0, 5.0, 1000.0)
_STANDARD_ERRORS = 2
# The standard error treats users as independent, but a few items that happen to be rising lift all their lists at once.
# Such a lead is gone a few days later, so a lead must also exceed this share of the trend's own NDCG.
_MIN_RELATIVE_LEAD = 0.03
_LIST_METRICS = (f"ndcg_at_{VALIDATION_DEPTH}", "ndcg_at_10", "recall_at_10")
_DISCOUNTS = 1 / np.log2(np.arange(2, VALIDATION_DEPTH + 2))


def blend_weights(trend_weight: float) -> tuple[float, float]:
    """Return the factors of the affinity and of the log trend. The greater is 1, so scores keep a logit's scale."""
    return min(1.0, 1 / trend_weight), min(1.0, trend_weight)


@dataclass(frozen=True)
class TopKMetrics:
    """The totals are the summed loss and its weight, then a row for each trend weight.

    A row has the sums of the list metrics, the users' weight, and the summed squares of each user's weighted lead in
    deep NDCG over the trend alone.
    """

    trend_weights: tuple[float | None, ...] = (None,)
    """A model with no trend has the single value None."""

    definitions = RETRIEVAL_VALIDATION_METRICS

    @property
    def size(self) -> int:
        return 2 + len(self.trend_weights) * (len(_LIST_METRICS) + 2)

    def add_loss(self, totals: np.ndarray, summed_loss: float, weight: float) -> None:
        totals[:2] += summed_loss, weight

    def add_lists(self, totals: np.ndarray, hits: np.ndarray, wanted_counts: np.ndarray, weights: np.ndarray) -> None:
        """Add users' lists. `hits` [trend weights, B, K] says which of a list's items its user wanted."""

        def ndcg(cutoff: int) -> np.ndarray:
            top = hits[:, :, :cutoff]
            return top @ _DISCOUNTS[: top.shape[2]] / np.cumsum(_DISCOUNTS)[np.minimum(wanted_counts, cutoff) - 1]

        deep_ndcg = ndcg(VALIDATION_DEPTH)
        recall = hits[:, :, :10].sum(axis=2) / wanted_counts
        squared_lead = (deep_ndcg - deep_ndcg[-1]) ** 2 * weights
        by_user = np.stack([deep_ndcg, ndcg(10), recall, np.ones_like(recall), squared_lead], axis=1)
        self._by_trend_weight(totals)[:] += by_user @ weights.astype(np.float64)

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        """Return the metrics under the best trend weight, and that weight.

        The best has the highest lower confidence bound on its lead over the trend alone. So unless the users' tastes
        clearly help, the lists are the trend's, and the model does not fall behind it by having fitted noise.
        """
        metrics = {}
        list_totals = self._by_trend_weight(totals)
        deep_ndcgs, *_, squared_leads = list_totals.T
        lower_bounds = deep_ndcgs - deep_ndcgs[-1] - _STANDARD_ERRORS * np.sqrt(squared_leads)
        best = int(lower_bounds.argmax())
        if lower_bounds[best] <= _MIN_RELATIVE_LEAD * deep_ndcgs[-1]:
            best = -1
        *sums, user_weight, _ = list_totals[best]
        if user_weight:
            metrics = {name: float(total / user_weight) for name, total in zip(_LIST_METRICS, sums, strict=True)}
            if (trend_weight := self.trend_weights[best]) is not None:
                metrics[TREND_WEIGHT] = trend_weight
        summed_loss, loss_weight = totals[:2]
        if loss_weight:
            metrics[SOFTMAX_LOSS.name] = float(summed_loss / loss_weight)
        return metrics

    def _by_trend_weight(self, totals: np.ndarray) -> np.ndarray:
        return totals[2:].reshape(len(self.trend_weights), -1)
