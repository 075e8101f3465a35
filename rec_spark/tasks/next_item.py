"""Retrieval from implicit feedback: telling each row's item from the rest of the catalogue."""

import math
from collections.abc import Mapping, Sequence

from rec_spark.metrics.definitions import RETRIEVAL_VALIDATION_METRICS, Metric, top_k_metrics
from rec_spark.metrics.top_k import TREND_WEIGHTS, TopKMetrics
from rec_spark.tasks.task import LABEL, Task

# Every label would be 1, so that column of the encoded table holds the item's share of the training rows.
ITEM_SHARE = LABEL
TIME_QUANTILE = "time_quantile"
"""For a model with a trend, the share of the training rows that are no later than the row."""
ITEM_KEYS = "item_keys"
"""For validation, the hashes of the items that a query wants, or of a candidate's own id."""
EXCLUDED_KEYS = "excluded_keys"
"""For validation, the hashes of the items that a query must not be given."""


class NextItem(Task):
    """The loss is a softmax over in-batch negatives, and the baseline recommends the most popular items."""

    learner = "rec_spark.training.recommenders.retrieval_learner:RetrievalLearner"
    has_label = False
    logits_are_log_probabilities = True
    validation_metrics = RETRIEVAL_VALIDATION_METRICS

    def evaluation_metrics(self, cutoffs: Sequence[int]) -> tuple[Metric, ...]:
        return top_k_metrics(cutoffs)

    def metric_accumulator(self, *, has_trend: bool) -> TopKMetrics:
        return TopKMetrics(TREND_WEIGHTS) if has_trend else TopKMetrics()

    def could_be_luck(self, metrics: Mapping[str, float], *, top: int, items: int, users: float) -> bool:
        """Return True if the recall is less than three standard errors above that of random lists."""
        # A random list's recall is the share of the catalogue that it holds, and has at most a binomial's variance.
        chance = top / items
        if chance >= 1:
            return False
        return metrics[f"recall_at_{top}"] < chance + 3 * math.sqrt(chance * (1 - chance) / users)


class NextItemInSequence(NextItem):
    """A training row is a window of a user's events, and each position of it predicts the next."""

    learner = "rec_spark.training.recommenders.sequence_learner:SequenceLearner"
