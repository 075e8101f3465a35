"""Metrics are computed from fixed-size totals that add up, so ranks and tasks measure a split without sharing rows."""

from typing import Protocol

import numpy as np

from rec_spark.metrics.definitions import Metric


class Metrics(Protocol):
    @property
    def definitions(self) -> tuple[Metric, ...]:
        """The metrics that can be computed from the totals."""

    @property
    def size(self) -> int:
        """The length of the array of totals."""

    def summarize(self, totals: np.ndarray) -> dict[str, float]:
        """Return the value of each metric. A metric that is undefined for the rows so far is left out."""


class ScoreMetrics(Metrics, Protocol):
    def add(
        self,
        totals: np.ndarray,
        scores: np.ndarray,
        labels: np.ndarray,
        lengths: np.ndarray | None,
        weights: np.ndarray | None = None,
    ) -> None:
        """Add rows to `totals`. `scores` are the network's raw outputs, and `lengths` are those of the whole lists.

        The weight of a list is the mean weight of its rows. Only the weights' ratios matter.
        """


def row_weights(weights: np.ndarray | None, rows: int) -> np.ndarray:
    """Return the weights in float64, or a weight of 1 for each row if there are none."""
    return np.ones(rows) if weights is None else np.asarray(weights, np.float64)


def ratio(numerator: np.ndarray, denominator: np.ndarray) -> np.ndarray:
    """Return the quotient, or 0 where the denominator is 0."""
    return numerator / np.where(denominator > 0, denominator, np.inf)
