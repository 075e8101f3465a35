"""Trying the members of a portfolio in turn, and keeping their leaderboard."""

import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from rec_spark.bundle.manifest import Bundle
from rec_spark.errors import RecSparkError, listing
from rec_spark.terminal import say, warn
from rec_spark.workspace.manifests import Leaderboard, Standing
from rec_spark.workspace.omissions import Omissions


class Blended(NamedTuple):
    leaderboard: Leaderboard
    uses_network: bool


@dataclass(frozen=True)
class Contest:
    """What the `train` stage gives a family that tries several members."""

    without_network: Bundle
    """The prepared features, with weights that hold nothing."""
    train_network: Callable[[], Bundle]
    is_out_of_time: Callable[[], bool]
    folder: str
    """Where the members and their blend are to be stored."""
    standings: dict[str, Standing] = field(default_factory=dict)

    def attempt(
        self, name: str, measure: Callable[[], tuple[float, float]], metric: str, *, unsuited: str | None = None
    ) -> None:
        """Run one member. `measure` fits it, and returns its figure and its seconds for each query or row."""
        if not unsuited and self.is_out_of_time() and any(each.figure is not None for each in self.standings.values()):
            unsuited = "train.budget has run out"
        if unsuited:
            self.standings[name] = Standing(member=name, note=f"skipped: {unsuited}")
            say(f"{name} is skipped: {unsuited}.")
            return
        omissions, started = Omissions(), time.perf_counter()
        with omissions.optional(name):
            figure, seconds_each = measure()
            seconds = round(time.perf_counter() - started, 1)
            self.standings[name] = Standing(
                member=name, figure=figure, seconds=seconds, milliseconds_per_thousand=round(seconds_each * 1e6, 1)
            )
            outcome = "is fitted" if math.isnan(figure) else f"has a validation {metric} of {figure:.4f}"
            say(f"{name} {outcome}, after {seconds:,.1f} s.", style="cyan")
        if omissions.reasons:
            self.standings[name] = Standing(member=name, note=f"failed: {omissions.reasons[name]}")

    def require_any(self) -> None:
        if all(each.figure is None for each in self.standings.values()):
            notes = " ".join(f"{each.member} {each.note}." for each in self.standings.values())
            raise RecSparkError(f"No member could be trained. {notes}")

    def leaderboard(self, metric: str, shares: Mapping[str, float], blend_figure: float | None) -> Leaderboard:
        standings = [each.model_copy(update={"weight": shares.get(name, 0.0)}) for name, each in self.standings.items()]
        figures = [each.figure for each in standings if each.figure is not None]
        if len(figures) > 1 and all(map(math.isnan, figures)):
            warn(f"No validation rows can compare the members, so the model is {listing(shares)}, by a fixed order.")
        if blend_figure is not None:
            note = "" if len(shares) > 1 else "not clearly better than one member"
            standings.append(Standing(member="blend", figure=blend_figure, weight=float(len(shares) > 1), note=note))
        return Leaderboard(metric=metric, standings=tuple(standings))
