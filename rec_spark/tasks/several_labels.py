"""Predicting several labels of each row at once. T is the number of labels, and a missing one is NaN."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Literal

import numpy as np

from rec_spark.metrics import ScoreMetrics
from rec_spark.metrics.definitions import WEIGHTED_LOSS, Metric
from rec_spark.records import Record
from rec_spark.tasks.binary import Binary
from rec_spark.tasks.regression import Regression
from rec_spark.tasks.task import LABEL, LabelStatistics, ScoringTask, Targets

if TYPE_CHECKING:
    from torch import Tensor

LabelTask = Literal["binary", "regression"]


class FittedLabel(Record):
    """One label, with what `prepare` learned of it from the training split."""

    column: str
    kind: LabelTask = "binary"
    threshold: float | None = None
    mean: float = 0.5
    deviation: float = 1.0
    loss_weight: float = 1.0
    score_weight: float = 1.0

    @property
    def task(self) -> Binary | Regression:
        return Regression(self.mean, self.deviation) if self.kind == "regression" else Binary()

    @property
    def statistics(self) -> LabelStatistics:
        return LabelStatistics(threshold=self.threshold, mean=self.mean)

    @property
    def metric_suffix(self) -> str:
        # MLflow refuses most punctuation in a metric's name.
        return "_" + re.sub(r"\W", "_", self.column)


class SeveralLabels(ScoringTask):
    """The loss is the weighted sum of the labels' own, and the score is a weighted sum of their predictions."""

    def __init__(self, labels: Sequence[FittedLabel]) -> None:
        self.labels = tuple(labels)
        metrics = [self.named(metric, label) for label in labels for metric in label.task.validation_metrics]
        self.validation_metrics = (WEIGHTED_LOSS, *metrics) if len(labels) > 1 else tuple(metrics)

    def named(self, metric: Metric, label: FittedLabel) -> Metric:
        return replace(metric, name=metric.name + label.metric_suffix) if len(self.labels) > 1 else metric

    def metrics_of(self, label: FittedLabel, metrics: Mapping[str, float]) -> dict[str, float]:
        """Return one label's metrics under their plain names."""
        names = {metric.name: self.named(metric, label).name for metric in label.task.validation_metrics}
        return {plain: metrics[name] for plain, name in names.items() if name in metrics}

    @property
    def label_columns(self) -> list[str]:
        return [LABEL, *(f"{LABEL}{index}" for index in range(1, len(self.labels)))]

    @property
    def metric_of_each_label(self) -> tuple[Metric, ...]:
        return tuple(self.named(label.task.validation_metrics[0], label) for label in self.labels)

    def by_label(self, values: np.ndarray) -> Iterator[tuple[FittedLabel, np.ndarray]]:
        return zip(self.labels, values.reshape(len(values), len(self.labels)).T, strict=True)

    def rescaled(self, outputs: np.ndarray) -> np.ndarray:
        return np.column_stack([label.task.rescaled(values) for label, values in self.by_label(outputs)])

    def link(self, logits: np.ndarray) -> np.ndarray:
        return np.sum([label.score_weight * label.task.link(values) for label, values in self.by_label(logits)], axis=0)

    def scores_by_label(self, logits: np.ndarray) -> dict[str, np.ndarray]:
        return {label.column: label.task.link(values) for label, values in self.by_label(logits)}

    def summed_loss(self, logits: "Tensor", targets: Targets, label: LabelStatistics) -> "Tensor":
        shape = (len(logits), len(self.labels))
        total = logits.new_zeros(())
        for each, scores, values in zip(self.labels, logits.view(shape).T, targets.labels.view(shape).T, strict=True):
            weights = values.isfinite() * (1.0 if targets.weights is None else targets.weights)
            total = total + each.loss_weight * each.task.summed_loss(
                scores, Targets(values.nan_to_num(), weights), label
            )
        return total

    def metric_accumulator(self, label: LabelStatistics, *, is_compact: bool = False) -> ScoreMetrics:
        return _MetricsByLabel(
            self, [each.task.metric_accumulator(label, is_compact=is_compact) for each in self.labels]
        )

    def initial_bias(self, label: LabelStatistics) -> float | list[float]:
        biases = [float(np.squeeze(each.task.initial_bias(each.statistics))) for each in self.labels]
        return biases if len(biases) > 1 else biases[0]

    def baseline_logits(self, label: LabelStatistics, draws: np.ndarray) -> np.ndarray:
        return np.column_stack([each.task.baseline_logits(each.statistics, draws) for each in self.labels])

    def could_be_luck(self, metrics: Mapping[str, float], label: LabelStatistics, *, rows: float) -> bool:
        return all(
            each.task.could_be_luck(self.metrics_of(each, metrics), each.statistics, rows=rows) for each in self.labels
        )


class _MetricsByLabel:
    """The totals are those of each label's own metrics, end to end."""

    def __init__(self, task: SeveralLabels, parts: Sequence[ScoreMetrics]) -> None:
        self._task = task
        self._parts = parts
        self.definitions = task.validation_metrics
        *self._starts, self.size = np.cumsum([part.size for part in parts]).tolist()

    def add(
        self,
        totals: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        lengths: np.ndarray | None,
        weights: np.ndarray | None = None,
    ) -> None:
        shape = (len(scores), len(self._parts))
        columns = zip(np.split(totals, self._starts), scores.reshape(shape).T, labels.reshape(shape).T, strict=True)
        for part, (part_totals, part_scores, values) in zip(self._parts, columns, strict=True):
            known = np.isfinite(values)
            part.add(part_totals, part_scores[known], values[known], None, None if weights is None else weights[known])

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        task = self._task
        metrics: dict[str, float] = {}
        losses = []
        for label, part, part_totals in zip(task.labels, self._parts, np.split(totals, self._starts), strict=True):
            if summary := part.summarize(part_totals):
                losses.append(label.loss_weight * label.task.mean_loss(summary))
            metrics |= {
                task.named(each, label).name: summary[each.name] for each in part.definitions if each.name in summary
            }
        return {WEIGHTED_LOSS.name: sum(losses), **metrics} if losses and len(task.labels) > 1 else metrics
