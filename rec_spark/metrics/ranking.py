"""NDCG, MRR, MAP and grouped AUC, each a mean over the lists that define it."""

from dataclasses import dataclass

import numpy as np

from rec_spark.metrics import row_weights
from rec_spark.metrics.definitions import LIST_METRICS, NDCG_CUTOFFS


@dataclass(frozen=True)
class RankingMetrics:
    """The totals are a weighted sum over lists, and those lists' weight, for each metric.

    A row's gain is 2**label - 1. Tied scores share their places in NDCG and count as half in AUC; in MRR and MAP
    they all take the last of their places. So no metric depends on the order of the rows.
    """

    relevant: float
    definitions = LIST_METRICS
    size = 2 * len(LIST_METRICS)

    def add(
        self,
        totals: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        lengths: np.ndarray | None,
        weights: np.ndarray | None = None,
    ) -> None:
        if lengths is None or not len(lengths):
            return
        list_weights = np.add.reduceat(row_weights(weights, len(scores)), np.cumsum(lengths) - lengths) / lengths
        for position, (numerator, denominator) in enumerate(self._by_list(scores, labels, lengths)):
            defined = denominator > 0
            totals[2 * position] += np.sum(list_weights[defined] * numerator[defined] / denominator[defined])
            totals[2 * position + 1] += list_weights[defined].sum()
        totals[0] += 0 if np.isfinite(scores).all() else np.nan

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        pairs = zip(LIST_METRICS, totals.reshape(-1, 2), strict=True)
        return {metric.name: float(total / weight) for metric, (total, weight) in pairs if weight}

    def _by_list(
        self, scores: np.ndarray, labels: np.ndarray, lengths: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Each list's numerator and denominator, for each of `LIST_METRICS`."""
        owner = np.repeat(np.arange(len(lengths)), lengths)
        starts = np.cumsum(lengths) - lengths
        place = np.arange(len(scores)) - starts[owner] + 1
        order = np.lexsort((-scores, owner))
        scores, relevant = scores[order], labels[order] >= np.float32(self.relevant)
        gains = np.exp2(labels[order].astype(np.float64)) - 1
        ideal_gains = gains[np.lexsort((-gains, owner))]

        opens_tie = (place == 1) | (scores != np.roll(scores, 1))
        tie = np.cumsum(opens_tie) - 1
        tie_size = np.bincount(tie)[tie]
        last_of_tie = np.flatnonzero(opens_tie)[tie] + tie_size - 1

        def total(values: np.ndarray) -> np.ndarray:
            return np.add.reduceat(values.astype(np.float64), starts)

        def ndcg(k: int) -> tuple[np.ndarray, np.ndarray]:
            discount = (place <= k) / np.log2(place + 1)
            return total(np.bincount(tie, gains)[tie] / tie_size * discount), total(ideal_gains * discount)

        hits, worst_place = total(relevant), place[last_of_tie]
        hits_so_far = (np.cumsum(relevant) - (np.cumsum(hits) - hits)[owner])[last_of_tie]
        # Mann-Whitney: the ranks of the relevant rows, counted from the bottom, give the pairs that they win.
        rank_sum = total(relevant * (lengths[owner] - worst_place + (tie_size + 1) / 2))
        fractions = {
            **{f"ndcg_at_{cutoff}": ndcg(cutoff) for cutoff in NDCG_CUTOFFS},
            "mrr": (np.maximum.reduceat(relevant / worst_place, starts), np.minimum(hits, 1)),
            "map": (total(relevant * hits_so_far / worst_place), hits),
            "grouped_auc": (rank_sum - hits * (hits + 1) / 2, hits * (lengths - hits)),
        }
        return [fractions[metric.name] for metric in LIST_METRICS]
