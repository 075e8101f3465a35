"""A numeric column's statistics, in a form that adds up across tasks, and the feature that they fit."""

import math
from typing import Any, NamedTuple

import numpy as np

from rec_spark.config.features import Numeric
from rec_spark.features.encoder import signed_log
from rec_spark.features.fitted import LARGEST_NUMBER, NumericFeature

_SKEWED = 2.0


class Moments(NamedTuple):
    """The sums are of powers of the distance from the mean, so large values with a small spread lose nothing."""

    rows: float = 0.0
    mean: float = 0.0
    squares: float = 0.0
    cubes: float = 0.0
    least: float = math.inf
    most: float = -math.inf

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        if not len(values):
            return cls()
        distances = values - (mean := values.mean())
        squares = distances * distances
        return cls(
            *map(float, (len(values), mean, squares.sum(), (squares * distances).sum(), values.min(), values.max()))
        )

    def merged(self, other: "Moments") -> "Moments":
        if not (self.rows and other.rows):
            return self if self.rows else other
        rows = self.rows + other.rows
        mean = (self.rows * self.mean + other.rows * other.mean) / rows
        shifted = [(part, part.mean - mean) for part in (self, other)]
        squares = sum(part.squares + part.rows * shift**2 for part, shift in shifted)
        cubes = sum(part.cubes + 3 * shift * part.squares + part.rows * shift**3 for part, shift in shifted)
        return Moments(rows, mean, squares, cubes, min(self.least, other.least), max(self.most, other.most))

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / self.rows) if self.most > self.least else 0.0

    @property
    def skewness(self) -> float:
        return self.cubes / self.rows / cubed if (cubed := self.deviation**3) else 0.0


class ColumnStatistics(NamedTuple):
    """A column's moments with and without the log, since which is used depends on the whole column."""

    plain: Moments = Moments()
    logged: Moments = Moments()
    missing: int = 0

    @classmethod
    def of(cls, fields: Any) -> "ColumnStatistics":
        """From the lists that JSON makes of one."""
        return cls(Moments(*fields[0]), Moments(*fields[1]), fields[2])

    def merged(self, other: "ColumnStatistics") -> "ColumnStatistics":
        return ColumnStatistics(
            self.plain.merged(other.plain), self.logged.merged(other.logged), self.missing + other.missing
        )


def bounds(entry: Numeric) -> tuple[float, float]:
    low, high = entry.clip
    return -math.inf if low is None else low, math.inf if high is None else high


def measure(values: np.ndarray, entry: Numeric) -> ColumnStatistics:
    clipped = np.clip(values, *bounds(entry))
    present = np.isfinite(clipped)
    filled = (
        clipped[present] if entry.fill == "mean" else np.where(present, clipped, np.clip(entry.fill, *bounds(entry)))
    )
    filled = np.clip(filled, -LARGEST_NUMBER, LARGEST_NUMBER)
    logged = Moments.of(signed_log(filled)) if entry.log else Moments()
    return ColumnStatistics(Moments.of(filled), logged, int(np.count_nonzero(~present)))


def fit_numeric(entry: Numeric, measures: ColumnStatistics, *, rows: int) -> NumericFeature:
    log = abs(measures.plain.skewness) > _SKEWED if entry.log == "auto" else entry.log
    moments = measures.logged if log else measures.plain
    low, high = bounds(entry)
    fill = moments.mean
    if entry.fill != "mean":
        fill = min(max(entry.fill, low), high)
        fill = float(signed_log(np.array(fill))) if log else fill
    mean, deviation = (moments.mean, moments.deviation or 1.0) if entry.normalize else (0.0, 1.0)
    farthest = max(abs(moments.least - mean), abs(moments.most - mean)) / deviation if moments.rows else 0.0
    return NumericFeature(
        name=entry.name,
        low=low,
        high=high,
        log=log,
        fill=fill,
        mean=mean,
        deviation=deviation,
        # A column that never varied taught the model nothing, so it stays at its one value.
        bound=min(10 * farthest, LARGEST_NUMBER),
        null_share=measures.missing / rows,
    )
