"""Metrics as totals of a fixed size that add up, so ranks and tasks measure a whole split without sharing rows."""

from typing import Protocol

import numpy as np


class Metrics(Protocol):
    @property
    def size(self) -> int:
        """The length of the totals."""

    def add(self, totals: np.ndarray, scores: np.ndarray, labels: np.ndarray, lengths: np.ndarray | None) -> None:
        """Add rows to `totals`. `scores` are the network's own, and `lengths` cut the rows into whole lists."""

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        """The metrics that these rows define."""


def is_better(name: str, value: float, than: float) -> bool:
    return value < than if name.endswith("loss") else value > than
