"""Ranking values within groups, such as each query's items. The groups are numbers in ascending order."""

import numpy as np


def ranks_within(groups: np.ndarray) -> np.ndarray:
    """Number the values of each group from 1."""
    return np.arange(1, len(groups) + 1) - np.searchsorted(groups, groups)


def best_within(groups: np.ndarray, scores: np.ndarray, tie_breaks: np.ndarray, top: int) -> np.ndarray:
    """Return the positions of each group's `top` highest scores, best first. Of equals, the lowest tie-break wins."""
    starts = np.flatnonzero(np.diff(groups, prepend=-1))
    sizes = np.diff(starts, append=len(groups))
    # Only what can reach the top is sorted.
    thresholds = np.full(len(starts), -np.inf)
    for group in np.flatnonzero(sizes > 2 * top).tolist():
        thresholds[group] = np.partition(scores[starts[group] : starts[group] + sizes[group]], -top)[-top]
    kept = np.flatnonzero(scores >= np.repeat(thresholds, sizes))
    order = kept[np.lexsort((tie_breaks[kept], -scores[kept], groups[kept]))]
    return order[ranks_within(groups[order]) <= top]
