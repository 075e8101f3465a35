"""What every task has, and what a task that scores rows has besides."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, ClassVar, Literal

import numpy as np

from rec_spark.metrics import ScoreMetrics
from rec_spark.metrics.definitions import Metric
from rec_spark.records import Record

if TYPE_CHECKING:
    from torch import Tensor

    from rec_spark.tasks.losses import Lists

# These name columns of the encoded table.
LABEL, WEIGHT, POSITION_COLUMN = "label", "weight", "position"


class LabelStatistics(Record):
    """What `prepare` learned about the label from the training split."""

    threshold: float | None = None
    """The value at which the label was binarized, if it was."""
    mean: float = 0.5
    top: float = 1.0
    """The highest grade."""
    relevant: float = 1.0
    """The lowest grade that counts as relevant."""
    weighted: bool = False
    list_length: float | None = None
    """The mean number of rows in a list, if rows form lists."""
    window_length: float | None = None
    """For a sequence model, the mean number of events that a window predicts."""

    @property
    def rows_per_stored_row(self) -> float:
        return self.list_length or self.window_length or 1


@dataclass(frozen=True)
class Targets:
    """What a batch's scores are compared with. B is the number of rows."""

    labels: "Tensor"  # [B], or [B, T] for several labels
    weights: "Tensor | None" = None  # [B]
    lists: "Lists | None" = None


class Task(ABC):
    """Configs and Spark's workers use tasks without torch, so a task imports its loss only when it is called."""

    learner: ClassVar[str]
    """The import path of the `Learner` that trains a network on this task."""
    has_label: ClassVar[bool] = True
    """False for implicit feedback, where every row is a positive."""
    has_lists: ClassVar[bool] = False
    label_kind: ClassVar[Literal["binary", "amount", "label"]] = "binary"
    """What the label column must hold if it is not binarized: 0 or 1, a number that is not negative, or any number."""
    logits_are_log_probabilities: ClassVar[bool] = False
    """Whether a query's logits are the log probabilities of the items, up to a constant."""
    validation_metrics: tuple[Metric, ...]

    @property
    def max_list_length(self) -> int:
        """The default of `label.max_list_length`."""
        return 10_000

    @property
    def learns_only_order(self) -> bool:
        """Whether the loss learns nothing from a list whose labels are all equal."""
        return False

    def evaluation_metrics(self, cutoffs: Sequence[int]) -> tuple[Metric, ...]:
        """Return the metrics that `evaluate` reports, where `cutoffs` are the lengths of recommended lists."""
        return self.validation_metrics

    @property
    def label_columns(self) -> list[str]:
        """The columns of the encoded table that hold the labels."""
        return [LABEL]

    @property
    def metric_of_each_label(self) -> tuple[Metric, ...]:
        return self.validation_metrics[:1]

    def target_columns(self, *, weighted: bool) -> dict[str, str]:
        """Return the NumPy type of each column that the task adds to the encoded table."""
        return dict.fromkeys([*self.label_columns, WEIGHT] if weighted else self.label_columns, "float32")

    def rescaled(self, outputs: np.ndarray) -> np.ndarray:
        """Turn the network's outputs into logits, which for a regression are in the label's own unit."""
        return outputs

    def link(self, logits: np.ndarray) -> np.ndarray:
        """Turn logits into the scores that users see."""
        return logits

    def scores_by_label(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        """Return the prediction for each entry of `labels`, by its column."""
        return {}


class ScoringTask(Task):
    """A task in which the network gives each row one logit, which is compared with the row's label."""

    learner = "rec_spark.training.recommenders.scoring_learner:ScoringLearner"

    @abstractmethod
    def summed_loss(self, logits: "Tensor", targets: Targets, label: LabelStatistics) -> "Tensor":
        """Return the loss, summed over the batch's rows, or over its lists if it has any."""

    @abstractmethod
    def metric_accumulator(self, label: LabelStatistics, *, is_compact: bool = False) -> ScoreMetrics:
        """Return the object that adds up `validation_metrics`. A compact one is coarser, so that many fit in memory."""

    def initial_bias(self, label: LabelStatistics) -> float | list[float]:
        """Return the output that an untrained network should give, or one for each of several labels."""
        return 0.0

    @abstractmethod
    def baseline_logits(self, label: LabelStatistics, draws: np.ndarray) -> np.ndarray:
        """Return the trivial baseline's logits, given one uniform random number for each row."""

    @abstractmethod
    def could_be_luck(self, metrics: Mapping[str, float], label: LabelStatistics, *, rows: float) -> bool:
        """Return True if the metrics of this many rows are less than three standard errors better than chance."""


def sigmoid(logits: np.ndarray) -> np.ndarray:
    return np.exp(-np.logaddexp(0, -logits))


def is_auc_near_chance(auc: float, *, positive_rate: float, rows: float) -> bool:
    standard_error = 1 / (12 * max(rows, 1) * positive_rate * (1 - positive_rate)) ** 0.5
    return auc < 0.5 + 3 * standard_error
