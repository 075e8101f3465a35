"""Metrics as totals of a fixed size that add up, so ranks and tasks measure a whole split without sharing rows."""

from typing import Protocol

import numpy as np

from rec_spark.metrics.definitions import Metric


class Metrics(Protocol):
    @property
    def definitions(self) -> tuple[Metric, ...]:
        """The metrics that the totals can give."""

    @property
    def size(self) -> int:
        """The length of the totals."""

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        """The metrics that the totals' rows define."""


class ScoreMetrics(Metrics, Protocol):
    def add(
        self,
        totals: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        lengths: np.ndarray | None,
        weights: np.ndarray | None = None,
    ) -> None:
        """Add rows to `totals`. `scores` are the network's own, and `lengths` cut the rows into whole lists.

        A row counts by its weight, and a list by the mean weight of its rows. Only the weights' ratios matter.
        """


def row_weights(weights: np.ndarray | None, rows: int) -> np.ndarray:
    """The weights in float64, or a weight of 1 for each row."""
    return np.ones(rows) if weights is None else np.asarray(weights, np.float64)


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """The quotient, or 0 where the denominator is 0."""
    return numerator / np.where(denominator > 0, denominator, np.inf)
