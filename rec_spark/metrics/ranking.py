"""NDCG, MRR, MAP and grouped AUC, each as a mean over the lists for which it is defined."""

from dataclasses import dataclass

import numpy as np

from rec_spark.metrics import row_weights
from rec_spark.metrics.definitions import LIST_METRICS, NDCG_CUTOFFS


@dataclass(frozen=True)
class RankingMetrics:
    """The totals hold a pair for each metric: its weighted sum over the lists, and the sum of those lists' weights.

    A row's gain is 2**label - 1. Rows with tied scores get their mean gain in NDCG, and count as half in AUC. In MRR
    and MAP they all take the worst of their ranks. So no metric depends on the order of the rows.
    """

    relevant: float
    """The lowest label that counts as relevant."""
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
        starts = np.cumsum(lengths) - lengths
        list_weights = np.add.reduceat(row_weights(weights, len(scores)), starts) / lengths
        metric_sums, weight_sums = totals[0::2], totals[1::2]
        for index, (numerator, denominator) in enumerate(self._fractions_by_list(scores, labels, lengths)):
            defined = denominator > 0
            metric_sums[index] += np.sum(list_weights[defined] * numerator[defined] / denominator[defined])
            weight_sums[index] += list_weights[defined].sum()
        if not np.isfinite(scores).all():
            # Such scores can still be sorted, so the first metric is made NaN to show that the model has diverged.
            metric_sums[0] = np.nan

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        pairs = zip(LIST_METRICS, totals.reshape(-1, 2), strict=True)
        return {metric.name: float(total / weight) for metric, (total, weight) in pairs if weight}

    def _fractions_by_list(
        self, scores: np.ndarray, labels: np.ndarray, lengths: np.ndarray
    ) -> list[tuple[np.ndarray, np.ndarray]]:
        """Return each list's numerator and denominator, for each of `LIST_METRICS`."""
        list_index = np.repeat(np.arange(len(lengths)), lengths)
        starts = np.cumsum(lengths) - lengths
        # From here on, each list's rows are sorted by descending score, and have ranks that start at 1.
        order = np.lexsort((-scores, list_index))
        scores, labels = scores[order], labels[order]
        rank = np.arange(len(scores)) - starts[list_index] + 1
        is_relevant = labels >= np.float32(self.relevant)
        gains = np.exp2(labels.astype(np.float64)) - 1
        ideal_gains = gains[np.lexsort((-gains, list_index))]

        starts_tie = (rank == 1) | (scores != np.roll(scores, 1))
        tie_index = np.cumsum(starts_tie) - 1
        tie_size = np.bincount(tie_index)[tie_index]
        last_of_tie = np.flatnonzero(starts_tie)[tie_index] + tie_size - 1
        worst_rank = rank[last_of_tie]
        mean_gain_of_tie = np.bincount(tie_index, gains)[tie_index] / tie_size

        def sum_by_list(values: np.ndarray) -> np.ndarray:
            return np.add.reduceat(values.astype(np.float64), starts)

        def ndcg(cutoff: int) -> tuple[np.ndarray, np.ndarray]:
            discount = np.where(rank <= cutoff, 1 / np.log2(rank + 1), 0)
            return sum_by_list(mean_gain_of_tie * discount), sum_by_list(ideal_gains * discount)

        hits = sum_by_list(is_relevant)
        hits_in_earlier_lists = np.cumsum(hits) - hits
        hits_so_far = (np.cumsum(is_relevant) - hits_in_earlier_lists[list_index])[last_of_tie]
        # Mann-Whitney U: the ranks of the relevant rows, counted from the bottom, give the number of pairs they win.
        mean_rank_from_bottom = lengths[list_index] - worst_rank + (tie_size + 1) / 2
        pairs_won = sum_by_list(is_relevant * mean_rank_from_bottom) - hits * (hits + 1) / 2
        fractions = {
            **{f"ndcg_at_{cutoff}": ndcg(cutoff) for cutoff in NDCG_CUTOFFS},
            "mrr": (np.maximum.reduceat(is_relevant / worst_rank, starts), np.minimum(hits, 1)),
            "map": (sum_by_list(is_relevant * hits_so_far / worst_rank), hits),
            "grouped_auc": (pairs_won, hits * (lengths - hits)),
        }
        return [fractions[metric.name] for metric in LIST_METRICS]
