"""The parts of an evaluation that a run can do without: baselines, breakdowns, charts and the like."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeVar

from rec_spark.errors import RecSparkError, redacted
from rec_spark.lake.faults import short_spark_errors
from rec_spark.terminal import warn

Value = TypeVar("Value")


@dataclass(frozen=True)
class Omissions:
    reasons: dict[str, str] = field(default_factory=dict)
    """Why each part was left out, by a name such as "the charts"."""

    @contextmanager
    def optional(self, part: str) -> Iterator[None]:
        """Record a failure of the block, and go on. Spark is lazy, so the block must also compute its frames."""
        try:
            with short_spark_errors("computing it"):
                yield
        except Exception as error:
            self.reasons[part] = reason_of(error)
            warn(f"Going on without {part}: {self.reasons[part]}.")

    def with_working_parts(self, parts: Collection[str], compute: Callable[[Collection[str]], Value]) -> Value:
        """Return `compute(parts)`, or if that fails, `compute` of those parts that do not make it fail.

        This is for parts that share one pass over the rows with what is required. A failure with no part is raised.
        """
        try:
            return compute(parts)
        except Exception:
            if not parts:
                raise
        kept: list[str] = []
        value = compute(kept)
        for part in parts:
            with self.optional(part):
                value = compute([*kept, part])
                kept.append(part)
        return value


def reason_of(error: Exception) -> str:
    """Return an error as a clause of one line, with no secret in it."""
    text = str(error) if isinstance(error, RecSparkError) else f"{type(error).__name__}: {error}"
    return " ".join(redacted(text).split())[:600].rstrip(". ")
