"""Timing our side and its baselines in turn, and judging the ratios."""

import statistics
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass

from rec_spark.terminal import table_text


@dataclass(frozen=True)
class Comparison:
    work: str
    baseline: str
    ours: float
    theirs: float
    """Both are rows a second."""
    target: float
    """The least ratio of ours to theirs."""

    @property
    def is_met(self) -> bool:
        return self.ours >= self.target * self.theirs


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


def verdicts(comparisons: Iterable[Comparison]) -> str:
    return table_text(
        ("work", "baseline", "ours, rows/s", "its rows/s", "ratio", "target", ""),
        (
            (
                comparison.work,
                comparison.baseline,
                round(comparison.ours),
                round(comparison.theirs),
                f"{comparison.ours / comparison.theirs:.2f}",
                f"{comparison.target:.2f}",
                "met" if comparison.is_met else "MISSED",
            )
            for comparison in comparisons
        ),
    )
