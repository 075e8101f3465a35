"""Confidence intervals for any metric that is a function of totals, by the delete-a-group jackknife."""

from collections.abc import Callable, Mapping

import numpy as np

GROUPS = 20
"""Rows, lists or users are divided at random into this many groups."""
# The 97.5% quantile of Student's t with one degree of freedom less than there are groups.
_T_QUANTILE = 2.093

Replicates = dict[str, list[float]]
Intervals = dict[str, tuple[float, float]]


def jackknife(group_totals: np.ndarray, summarize: Callable[[np.ndarray], Mapping[str, float]]) -> Replicates:
    """Return each metric as it is without each group in turn. `group_totals` is [GROUPS, size]."""
    replicates = [summarize(np.delete(group_totals, group, axis=0).sum(axis=0)) for group in range(GROUPS)]
    always_defined = [name for name in replicates[0] if all(name in metrics for metrics in replicates)]
    return {name: [metrics[name] for metrics in replicates] for name in always_defined}


def intervals(metrics: Mapping[str, float], replicates: Replicates) -> Intervals:
    """Return the 95% confidence interval of each metric that has replicates."""
    margins = {name: _T_QUANTILE * float(np.std(values)) * (GROUPS - 1) ** 0.5 for name, values in replicates.items()}
    return {name: (value - margins[name], value + margins[name]) for name, value in metrics.items() if name in margins}


def difference_intervals(
    methods: Mapping[str, Mapping[str, float]], replicates: Mapping[str, Replicates]
) -> dict[str, Intervals]:
    """Return the interval of the first method's metrics minus each other's. The same rows measured all of them."""
    first, *others = methods
    result = {}
    for other in others:
        names = [name for name in replicates[first] if name in replicates[other]]
        differences = {name: methods[first][name] - methods[other][name] for name in names}
        paired = {name: np.subtract(replicates[first][name], replicates[other][name]).tolist() for name in names}
        result[other] = intervals(differences, paired)
    return result


def is_clear_gain(gains: np.ndarray, units: np.ndarray) -> bool:
    """Whether the mean gain is two standard errors above zero. The gains of one unit may depend on each other."""
    totals = np.bincount(np.unique(units, return_inverse=True)[1], gains - gains.mean())
    return len(totals) > 1 and bool(gains.sum() > 2 * np.linalg.norm(totals))
