"""The steps in which held-out events are replayed, and the half-life that predicts each step best."""

from dataclasses import dataclass, replace

import numpy as np
from pyspark.sql import Column
from pyspark.sql import functions as F

from rec_spark.features.event_kinds import EventKinds
from rec_spark.lake.clock import time_range
from rec_spark.lake.columns import column
from rec_spark.past.events import Events
from rec_spark.past.state_building import build_state, state_settings
from rec_spark.past.trend import time_span
from rec_spark.state.state import State, trend_shares

MAX_STEPS = 100
"""A held-out period of more steps is replayed in this many longer ones."""
# The candidate half-lives, as multiples of the time that the events span. The first is next to no decay.
_HALF_LIVES = (4, *(2.0**-power for power in range(1, 12)))
# This one is used if there are no later events to choose by.
_DEFAULT_HALF_LIFE = 2.0**-4


@dataclass(frozen=True)
class Steps:
    """By default, one list is judged on all the held-out events."""

    start: int = 0
    length: int = 1
    """In microseconds."""
    count: int = 1

    @classmethod
    def covering(cls, held_out: Events, every: int, most: int = MAX_STEPS) -> "Steps":
        """`every` is in seconds."""
        oldest, newest = time_range(held_out.frame, str(held_out.time))
        length = max(every * 10**6, (newest - oldest) // most + 1)
        return cls(oldest, length, (newest - oldest) // length + 1)

    def of(self, events: Events, is_held_out: Column) -> Column:
        """Return each event's step, which is 0 for one that is not held out."""
        if self.count == 1:
            return is_held_out.cast("int")
        number = F.floor((F.unix_micros(column(str(events.time))) - self.start) / self.length) + 1
        return F.when(is_held_out, F.greatest(F.least(number, F.lit(self.count)), F.lit(1))).otherwise(0).cast("int")


def choose_half_life(events: Events, is_held_out: Column, steps: Steps, scratch: str) -> int:
    """Return the half-life, in seconds, with which the trend before each step best predicts that step's targets.

    The measure is the Brier score. Unlike the likelihood it is decided by the popular items, as a top-k list is.
    """
    oldest, newest = time_span(events.where(~is_held_out))
    half_lives = [max(round(multiple * (newest - oldest)), 1) for multiple in _HALF_LIVES]
    is_other = F.when(events.is_target, "").otherwise("other")
    kinds = EventKinds(column="", target="", weights={"": 1.0, "other": 1.0})
    settings = state_settings(events, None, half_lives=tuple(dict.fromkeys(half_lives)), kinds=kinds)
    build_state(replace(events, kind=is_other), settings, scratch, step=steps.of(events, is_held_out))
    state, losses = State.open(scratch), np.zeros(len(half_lives))
    for step in range(1, steps.count + 1):
        earlier, state = state, state.through(step)
        taken = state.counts(None)[0] - earlier.counts(None)[0]
        if taken.any():
            shares = np.array([trend_shares(earlier, kinds.worths, each) * earlier.is_known for each in half_lives])
            losses += taken.sum() * np.square(shares).sum(axis=1) - 2 * shares @ taken
    if not losses.any():
        return max(round(_DEFAULT_HALF_LIFE * (newest - oldest)), 1)
    return min(zip(losses.tolist(), half_lives, strict=True))[1]
