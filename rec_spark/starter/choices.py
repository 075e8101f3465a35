"""What a user can tell `init`, where it cannot tell by itself."""

from dataclasses import dataclass
from enum import Enum


class Task(str, Enum):
    CLICK = "click"
    """Predict a click, or whether a rating is high."""
    RETRIEVAL = "retrieval"
    """Find each user's next items, from events with no label."""
    RANKING = "ranking"
    FORECAST = "forecast"
    TEXT = "text"

    def __str__(self) -> str:
        return self.value


@dataclass(frozen=True)
class Roles:
    """The column in each role, or None if there is none. The names are those of `init`'s options."""

    user: str | None = None
    item: str | None = None
    label: str | None = None
    time: str | None = None
    group: str | None = None
    text: str | None = None
    series: str | None = None
    target: str | None = None
