"""A numeric column's statistics, which can be merged across Spark tasks, and the feature that is fitted from them."""

import math
from typing import Any, NamedTuple

import numpy as np

from rec_spark.config.features import Numeric
from rec_spark.features.encoder import signed_log
from rec_spark.features.fitted import LARGEST_NUMBER, NumericFeature

# With `log: auto`, a column is log-transformed if the magnitude of its skewness is above this.
_MAX_SKEWNESS = 2.0


class Moments(NamedTuple):
    """`squares` and `cubes` are summed around the mean, so large values with a small variance lose no precision."""

    rows: float = 0.0
    mean: float = 0.0
    squares: float = 0.0
    cubes: float = 0.0
    minimum: float = math.inf
    maximum: float = -math.inf

    @classmethod
    def of(cls, values: np.ndarray) -> "Moments":
        if not len(values):
            return cls()
        mean = values.mean()
        distances = values - mean
        squares = distances * distances
        return cls(
            rows=float(len(values)),
            mean=float(mean),
            squares=float(squares.sum()),
            cubes=float((squares * distances).sum()),
            minimum=float(values.min()),
            maximum=float(values.max()),
        )

    def merged(self, other: "Moments") -> "Moments":
        if not self.rows:
            return other
        if not other.rows:
            return self
        rows = self.rows + other.rows
        mean = (self.rows * self.mean + other.rows * other.mean) / rows
        shifted = [(side, side.mean - mean) for side in (self, other)]
        squares = sum(side.squares + side.rows * shift**2 for side, shift in shifted)
        cubes = sum(side.cubes + 3 * shift * side.squares + side.rows * shift**3 for side, shift in shifted)
        return Moments(rows, mean, squares, cubes, min(self.minimum, other.minimum), max(self.maximum, other.maximum))

    @property
    def deviation(self) -> float:
        return math.sqrt(self.squares / self.rows) if self.maximum > self.minimum else 0.0

    @property
    def skewness(self) -> float:
        cubed_deviation = self.deviation**3
        return self.cubes / self.rows / cubed_deviation if cubed_deviation else 0.0


class ColumnStatistics(NamedTuple):
    """A column's moments with and without the log transform, since the choice depends on the whole column."""

    plain: Moments = Moments()
    logged: Moments = Moments()
    missing: int = 0

    @classmethod
    def of(cls, fields: Any) -> "ColumnStatistics":
        """Rebuild the statistics from the nested lists that they become in JSON."""
        plain, logged, missing = fields
        return cls(Moments(*plain), Moments(*logged), missing)

    def merged(self, other: "ColumnStatistics") -> "ColumnStatistics":
        return ColumnStatistics(
            self.plain.merged(other.plain), self.logged.merged(other.logged), self.missing + other.missing
        )


def bounds(entry: Numeric) -> tuple[float, float]:
    """Return the range that a column is clipped to, with an infinity where the config sets no limit."""
    low, high = entry.clip
    return (-math.inf if low is None else low), (math.inf if high is None else high)


def measure(values: np.ndarray, entry: Numeric) -> ColumnStatistics:
    clipped = np.clip(values, *bounds(entry))
    present = np.isfinite(clipped)
    if entry.fill == "mean":
        filled = clipped[present]
    else:
        filled = np.where(present, clipped, np.clip(entry.fill, *bounds(entry)))
    filled = np.clip(filled, -LARGEST_NUMBER, LARGEST_NUMBER)
    logged = Moments.of(signed_log(filled)) if entry.log else Moments()
    return ColumnStatistics(Moments.of(filled), logged, int(np.count_nonzero(~present)))


def fit_numeric(entry: Numeric, statistics: ColumnStatistics, *, rows: int) -> NumericFeature:
    log = abs(statistics.plain.skewness) > _MAX_SKEWNESS if entry.log == "auto" else entry.log
    moments = statistics.logged if log else statistics.plain
    low, high = bounds(entry)
    fill = moments.mean
    if entry.fill != "mean":
        fill = min(max(entry.fill, low), high)
        if log:
            fill = float(signed_log(np.array(fill)))
    mean = moments.mean if entry.normalize else 0.0
    deviation = 1.0
    if entry.normalize and moments.deviation:
        deviation = moments.deviation
    farthest = max(abs(moments.minimum - mean), abs(moments.maximum - mean)) / deviation if moments.rows else 0.0
    return NumericFeature(
        name=entry.name,
        low=low,
        high=high,
        log=log,
        fill=fill,
        mean=mean,
        deviation=deviation,
        # A constant column taught the model nothing. Once normalized its bound is 0, so it stays at its one value.
        bound=min(10 * farthest, LARGEST_NUMBER),
        null_share=statistics.missing / rows,
    )
