"""Metrics as totals of a fixed size that add up, so ranks and tasks measure a whole split without sharing rows."""

from typing import Protocol

import numpy as np


class Metrics(Protocol):
    @property
    def size(self) -> int:
        """The length of the totals."""

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        """The metrics that the totals' rows define."""


class ScoreMetrics(Metrics, Protocol):
    def add(self, totals: np.ndarray, scores: np.ndarray, labels: np.ndarray, lengths: np.ndarray | None) -> None:
        """Add rows to `totals`. `scores` are the network's own, and `lengths` cut the rows into whole lists."""


def sign_of(name: str) -> int:
    """1 for a metric that should be high, and -1 for one that should be low."""
    return -1 if name.endswith("loss") or name in ("mase", "smape", "mae", "rmse") else 1
