"""Comparing the rates of two arms of an experiment, in which the user is the unit."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from scipy import stats

# Arms whose sizes are less likely than this under their shares were not assigned as planned.
_MISMATCH_LEVEL = 0.001
_POWER = 0.8


class Rate(NamedTuple):
    """How many of an arm's users had a target event."""

    successes: int
    users: int

    @property
    def value(self) -> float:
        return self.successes / self.users

    @property
    def interval(self) -> tuple[float, float]:
        """Wilson's 95% interval."""
        low, high = stats.binomtest(self.successes, self.users).proportion_ci(method="wilson")
        return float(low), float(high)


def lift(arm: Rate, control: Rate) -> tuple[float, float, float] | None:
    """Return the relative gain with Katz's 95% interval, or None if the control had no success."""
    if not control.successes:
        return None
    risk = stats.contingency.relative_risk(arm.successes, arm.users, control.successes, control.users)
    low, high = risk.confidence_interval(0.95) if arm.successes else (0.0, arm.interval[1] / control.interval[0])
    return float(risk.relative_risk - 1), float(low - 1), float(high - 1)


def is_sample_ratio_mismatch(sizes: Sequence[int], shares: Sequence[float]) -> bool:
    expected = sum(sizes) * np.array(shares) / sum(shares)
    return len(sizes) > 1 and bool(stats.chisquare(sizes, expected).pvalue < _MISMATCH_LEVEL)


def users_needed(rate: float, wanted_lift: float, *, share: float, control_share: float) -> int | None:
    """Return how many users in all would show this lift four times in five, at these two arms' shares of them."""
    lifted = rate * (1 + wanted_lift)
    if not (0 < rate < 1 and 0 < lifted < 1):
        return None
    variance = (1 - lifted) / (lifted * share) + (1 - rate) / (rate * control_share)
    return math.ceil(variance * (stats.norm.ppf([0.975, _POWER]).sum() / math.log1p(wanted_lift)) ** 2)
