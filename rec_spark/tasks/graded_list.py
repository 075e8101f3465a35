"""Ordering the rows of each list by their grades."""

from collections.abc import Mapping
from dataclasses import dataclass
from pkgutil import resolve_name
from typing import TYPE_CHECKING

import numpy as np

from rec_spark.metrics.definitions import LIST_METRICS
from rec_spark.metrics.ranking import RankingMetrics
from rec_spark.tasks.task import LabelStatistics, ScoringTask, Targets, is_auc_near_chance, sigmoid

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class ListLoss:
    function: str
    """The import path of a function from logits [B], labels [B] and `Lists` to each list's loss [L]."""
    is_pointwise: bool = False
    """Whether each row is compared with its own grade, so that the scores are probabilities."""
    max_list_length: int = 10_000


POINTWISE = ListLoss("rec_spark.tasks.losses:pointwise", is_pointwise=True)
LISTNET = ListLoss("rec_spark.tasks.losses:listnet")
LISTMLE = ListLoss("rec_spark.tasks.losses:listmle")
# This loss holds a number for each pair of a list's rows.
PAIRWISE = ListLoss("rec_spark.tasks.losses:pairwise", max_list_length=2_000)


@dataclass(frozen=True)
class GradedList(ScoringTask):
    """The baseline puts each list in a random order."""

    loss: ListLoss

    has_lists = True
    label_kind = "amount"
    validation_metrics = LIST_METRICS

    @property
    def max_list_length(self) -> int:
        return self.loss.max_list_length

    @property
    def learns_only_order(self) -> bool:
        return not self.loss.is_pointwise

    def link(self, logits: np.ndarray) -> np.ndarray:
        return sigmoid(logits) if self.loss.is_pointwise else logits

    def summed_loss(self, logits: "Tensor", targets: Targets, label: LabelStatistics) -> "Tensor":
        labels, weights, lists = targets.labels, targets.weights, targets.lists
        if len(logits) == 0:
            # A rank with no rows still takes part in the backward pass.
            return logits.sum()
        assert lists is not None
        list_losses = resolve_name(self.loss.function)
        if self.loss.is_pointwise:
            return list_losses(logits, labels / label.top, lists, weights).sum()
        # A list whose labels are all equal, such as a list of one row, states no preference.
        has_order = lists.max(labels) > -lists.max(-labels)
        losses = list_losses(logits, labels, lists) * has_order
        if weights is not None:
            losses = losses * lists.sum(weights) / lists.lengths
        return losses.sum()

    def metric_accumulator(self, label: LabelStatistics, *, is_compact: bool = False) -> RankingMetrics:
        return RankingMetrics(label.relevant)

    def baseline_logits(self, label: LabelStatistics, draws: np.ndarray) -> np.ndarray:
        return draws

    def could_be_luck(self, metrics: Mapping[str, float], label: LabelStatistics, *, rows: float) -> bool:
        return is_auc_near_chance(metrics.get("grouped_auc", 0.5), positive_rate=0.5, rows=rows)
