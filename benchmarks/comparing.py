"""Timing our side and its baselines in turn, and showing the ratios."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from rec_spark.terminal import table_text

SECONDS = "seconds"


@dataclass(frozen=True)
class Comparison:
    work: str
    baseline: str
    ours: float
    theirs: float
    unit: str = "rows a second"
    """That of `ours` and `theirs`: a rate, or `SECONDS`."""

    @property
    def speed_ratio(self) -> float:
        """Above 1, ours is the faster."""
        return self.theirs / self.ours if self.unit == SECONDS else self.ours / self.theirs


def in_turn(sides: Mapping[str, Callable[[], float]], *, rounds: int) -> dict[str, float]:
    """Each side's median. They take turns, so that a slow spell of the machine falls on all."""
    results = [{name: measure() for name, measure in sides.items()} for _ in range(rounds)]
    return {name: statistics.median(result[name] for result in results) for name in sides}


def rate(rows: int, work: Callable[[], object]) -> float:
    started = time.perf_counter()
    work()
    return rows / (time.perf_counter() - started)


def steady_rate(rows: int, step: Callable[[], object], *, seconds: float = 8) -> float:
    """Over repeated steps of `rows` rows, after one to warm up. Slow steps count, as they do in a real run."""
    step()
    started, steps = time.perf_counter(), 0
    while (passed := time.perf_counter() - started) < seconds:
        step()
        steps += 1
    return rows * steps / passed


def comparison_table(comparisons: Iterable[Comparison]) -> str:
    def row(comparison: Comparison) -> tuple[str, ...]:
        decimals = 1 if comparison.unit == SECONDS else 0
        figures = (f"{figure:,.{decimals}f}" for figure in (comparison.ours, comparison.theirs))
        ratios = (f"{ratio:.2f}" for ratio in (comparison.speed_ratio, 1 / comparison.speed_ratio))
        return comparison.work, comparison.baseline, *figures, comparison.unit, *ratios

    return table_text(("work", "baseline", "ours", "its", "unit", "speed ratio", "time ratio"), map(row, comparisons))
