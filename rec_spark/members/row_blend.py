"""The blend of the members that score rows: a weighted sum of their outputs, fitted on the validation rows.

Shapes use B for the rows, T for the labels, and N for the members.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np

from rec_spark import storage
from rec_spark.features.fitted import FittedFeatures
from rec_spark.members.linear import Linear
from rec_spark.members.portfolio import NETWORK
from rec_spark.members.row_member import RowMember, RowSample
from rec_spark.members.trees import Trees
from rec_spark.metrics.definitions import Metric
from rec_spark.records import Document
from rec_spark.tasks.task import LabelStatistics, ScoringTask, Targets

BLEND_FILE = "blend.json"
ROW_MEMBER_CLASSES: dict[str, type[RowMember]] = {"linear": Linear, "lightgbm": Trees}
_FOLDS = 5
# The weights are drawn towards a plain mean, which few validation rows seldom improve on.
_RIDGE = 20.0


class RowBlend(Document):
    weights: dict[str, tuple[float, ...]]
    """Each member's weight for each label."""
    intercepts: tuple[float, ...]

    @classmethod
    def of_one(cls, name: str, label_count: int) -> "RowBlend":
        return cls(weights={name: (1.0,) * label_count}, intercepts=(0.0,) * label_count)

    def of(self, outputs: Mapping[str, np.ndarray]) -> np.ndarray:
        """Blend each member's [B, T]."""
        return np.sum([outputs[name] * each for name, each in self.weights.items()], axis=0) + self.intercepts


def read_row_members(folder: str, blend: RowBlend, features: FittedFeatures) -> dict[str, RowMember]:
    names = [name for name in blend.weights if name != NETWORK]
    return {name: ROW_MEMBER_CLASSES[name].read(storage.join(folder, name), features) for name in names}


@dataclass(frozen=True, eq=False)
class RowValidation:
    sample: RowSample
    task: ScoringTask
    label: LabelStatistics
    metric: Metric

    def figure(self, outputs: np.ndarray, is_used: np.ndarray | bool = True) -> float:
        return self._metrics(outputs, is_used).get(self.metric.name, math.nan)

    def choose(self, outputs: Mapping[str, np.ndarray]) -> tuple[RowBlend, float | None]:
        """Return the blend if it beats the best member on rows that did not fit it, or else that member.

        Also return the blend's figure on those rows. The best of several equal members owes its lead to luck, so
        it too is chosen without the rows that judge it.
        """
        folds = self.sample.units % _FOLDS
        alone = self._best_member(outputs, folds >= 0)
        if len(outputs) == 1 or folds.max() < _FOLDS - 1:
            return alone, None

        def held_out(fit: Callable[[Mapping[str, np.ndarray], np.ndarray], RowBlend]) -> np.ndarray:
            by_fold = np.stack([fit(outputs, folds != fold).of(outputs) for fold in range(_FOLDS)])
            return by_fold[folds, np.arange(len(folds))]

        blended = held_out(self._fit)
        is_better = self._merit(blended) > self._merit(held_out(self._best_member))
        if not is_better or self.task.could_be_luck(self._metrics(blended), self.label, rows=len(folds)):
            return alone, self.figure(blended)
        return self._fit(outputs, folds >= 0), self.figure(blended)

    def _best_member(self, outputs: Mapping[str, np.ndarray], is_used: np.ndarray) -> RowBlend:
        best = max(outputs, key=lambda name: self._merit(outputs[name], is_used))
        return RowBlend.of_one(best, self.sample.labels.shape[1])

    def _merit(self, outputs: np.ndarray, is_used: np.ndarray | bool = True) -> float:
        return float(np.nan_to_num(self.metric.merit(self.figure(outputs, is_used)), nan=-np.inf))

    def _metrics(self, outputs: np.ndarray, is_used: np.ndarray | bool = True) -> dict[str, float]:
        sample, metrics = self.sample, self.task.metric_accumulator(self.label)
        totals, scores = np.zeros(metrics.size), self.task.rescaled(self._squeezed(outputs))
        metrics.add(totals, scores, self._raw_labels, sample.lengths, sample.weights * is_used)
        return metrics.summarize(totals)

    @cached_property
    def _raw_labels(self) -> np.ndarray:
        return self._squeezed(np.column_stack([self.sample.encoded[name] for name in self.task.label_columns]))

    @staticmethod
    def _squeezed(values: Any) -> Any:
        return values[:, 0] if values.shape[1] == 1 else values

    def _fit(self, outputs: Mapping[str, np.ndarray], is_used: np.ndarray) -> RowBlend:
        """Minimize the task's own loss. No weight is negative, and a member that gets none is left out."""
        import torch
        from scipy.optimize import minimize

        from rec_spark.tasks.losses import Lists

        sample = self.sample
        values = torch.from_numpy(np.stack([each[is_used] for each in outputs.values()], axis=1)).float()  # [B, N, T]
        lists = None
        if sample.lengths is not None:
            lengths = np.unique(sample.units[is_used], return_counts=True)[1]
            lists = Lists.of(torch.from_numpy(lengths), rows=len(values), pairs=int(np.square(lengths).sum()))
        targets = Targets(torch.from_numpy(self._raw_labels[is_used]), torch.from_numpy(sample.weights[is_used]), lists)
        prior = torch.cat([torch.full(values.shape[1:], 1 / len(outputs)), torch.zeros(1, values.shape[2])])

        def loss_and_gradient(flat: np.ndarray) -> tuple[float, np.ndarray]:
            with torch.enable_grad():
                weights = torch.tensor(flat, dtype=torch.float32).view_as(prior).requires_grad_()
                logits = self._squeezed((values * weights[:-1]).sum(1) + weights[-1])
                loss = self.task.summed_loss(logits, targets, self.label) + _RIDGE * (weights - prior).square().sum()
                (gradient,) = torch.autograd.grad(loss, weights)
            return loss.item(), gradient.double().numpy().ravel()

        bounds = [(0, None)] * prior[:-1].numel() + [(None, None)] * prior.shape[1]
        found = minimize(loss_and_gradient, prior.numpy().ravel(), jac=True, bounds=bounds, options={"maxiter": 25})
        *weights, intercepts = map(tuple, found.x.reshape(prior.shape).tolist())
        return RowBlend(
            weights={name: each for name, each in zip(outputs, weights, strict=True) if any(each)},
            intercepts=intercepts,
        )
