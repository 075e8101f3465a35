"""Each metric's name, and whether higher or lower is better. The first metric of each group is its default."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Metric:
    name: str
    higher_is_better: bool

    def merit(self, value: float) -> float:
        """Return the value with a sign that makes the better of two values the greater."""
        return value if self.higher_is_better else -value


def maximized(name: str) -> Metric:
    return Metric(name, higher_is_better=True)


def minimized(name: str) -> Metric:
    return Metric(name, higher_is_better=False)


def metric_named(name: str, metrics: Iterable[Metric]) -> Metric:
    return {metric.name: metric for metric in metrics}[name]


BINARY_METRICS = (minimized("log_loss"), maximized("auroc"))
REGRESSION_METRICS = (minimized("rmse"), minimized("mae"))
# With several labels, this is the loss that training minimizes.
WEIGHTED_LOSS = minimized("weighted_loss")
NDCG_CUTOFFS = (10, 1, 5, 20)
LIST_METRICS = (
    *(maximized(f"ndcg_at_{cutoff}") for cutoff in NDCG_CUTOFFS),
    maximized("mrr"),
    maximized("map"),
    maximized("grouped_auc"),
)
SOFTMAX_LOSS = minimized("softmax_loss")
# NDCG is far less noisy at this depth than at 10, and so is better at telling two checkpoints apart.
VALIDATION_DEPTH = 100
RETRIEVAL_VALIDATION_METRICS = (
    maximized(f"ndcg_at_{VALIDATION_DEPTH}"),
    maximized("ndcg_at_10"),
    maximized("recall_at_10"),
    SOFTMAX_LOSS,
)
# The share of a query's targets that are proposed at all.
CANDIDATE_RECALL = maximized("candidate_recall")
CALIBRATION_ERROR = minimized("calibration_error")
FORECAST_METRICS = (minimized("mase"), minimized("smape"), minimized("mae"), minimized("rmse"), minimized("wape"))
QUANTILE_LOSS = minimized("wql")
CLASS_METRICS = (maximized("mcc"), maximized("accuracy"), maximized("f1"), minimized("log_loss"))
MULTILABEL_METRICS = (maximized("micro_f1"), maximized("macro_f1"), minimized("log_loss"))
CORRELATION_METRICS = (minimized("rmse"), maximized("pearson"), maximized("spearman"), minimized("mae"))


def top_k_metrics(cutoffs: Sequence[int]) -> tuple[Metric, ...]:
    accuracy = [maximized(f"{name}_at_{cutoff}") for cutoff in cutoffs for name in ("ndcg", "recall")]
    return *accuracy, maximized("mrr"), maximized("coverage"), maximized("novelty")
