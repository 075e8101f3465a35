"""Measuring members on a replay of validation queries, and choosing between the best of them and their blend."""

import math
import time
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from rec_spark.features.fitted import Columns, count_rows
from rec_spark.members.blend import QUERY, SHORTLIST, Blend, member_of, values_at
from rec_spark.members.kernels import best_positions
from rec_spark.members.member import ItemColumns, Member
from rec_spark.members.portfolio import (
    SIMILARITY_ORDER,
    TIE_BREAK,
    Portfolio,
    Ranker,
    blend_of_one,
    signals_of,
)
from rec_spark.members.ranker_fitting import Shortlists, averaged, fit_ranker
from rec_spark.members.replay import STEP, ReplayedBatch, replayed
from rec_spark.members.weight_fitting import Examples, fit_folds, member_shares, without_idle_members
from rec_spark.metrics.intervals import is_clear_gain
from rec_spark.state.state import State

# A longer list than the one that is shown tells two rankings apart with less noise.
_DEPTH_FACTOR = 5
_FOLDS = 3
# With fewer queries, a ranker learns mostly their noise.
_FEWEST_QUERIES_FOR_RANKER = 300
_FEWEST_QUERIES_WITH_NO_PAST = 100


class Measured(NamedTuple):
    """A member alone."""

    member: Member
    ndcg: float
    merit: float
    """What members are compared by."""
    seconds_per_query: float


class TestedBlend(NamedTuple):
    blend: Blend
    shares: dict[str, float]
    ndcg: float
    is_better: bool
    """Whether it orders the lists better than one member does, and makes the wanted items clearly more likely."""


class Choice(NamedTuple):
    ranker: Ranker
    shares: dict[str, float]
    """How much each member counts."""
    ndcg: float
    """For a blend, this is of queries that did not fit it."""
    blend_ndcg: float | None


@dataclass(frozen=True, eq=False)
class Validation:
    state: State
    queries: Columns
    item_columns: ItemColumns
    cutoff: int

    def batches(self) -> Iterator[ReplayedBatch]:
        return replayed(self.state, self.queries)

    def measure(self, member: Member, trending: Member | None) -> Measured:
        """Return the member with the signal by which it ranks best."""
        depth, seconds = self.cutoff * _DEPTH_FACTOR, 0.0
        totals: dict[str, np.ndarray] = defaultdict(lambda: np.zeros(2))
        for batch in self.batches():
            started = time.perf_counter()
            signals = member.signals(batch.queries, self.item_columns)
            seconds += time.perf_counter() - started
            offsets, wanted = (
                np.where(batch.is_eligible, np.float32(0), np.float32(-np.inf)),
                batch.wanted & batch.is_eligible,
            )
            if trending:
                offsets += TIE_BREAK * trending.signals(batch.queries, self.item_columns)[trending.settings.signal]
            names = (
                [member.settings.signal]
                if member.settings.is_fixed
                else [name for name in signals if name.startswith("score")]
            )
            for name in names:
                hits = np.take_along_axis(wanted, best_positions(signals[name] + offsets, depth), 1)
                totals[name] += [ndcgs(hits, batch.wanted_counts, cutoff).sum() for cutoff in (self.cutoff, depth)]
        if not totals:
            return Measured(member, math.nan, 0.0, 0.0)
        signal, count = max(totals, key=lambda name: totals[name].sum()), count_rows(self.queries)
        member.settings = member.settings.model_copy(update={"signal": signal})
        return Measured(member, totals[signal][0] / count, totals[signal].sum() / count, seconds / count)

    def ndcg_of(self, portfolio: Portfolio) -> float:
        totals = (
            self._summed_ndcg(batch, portfolio.log_probabilities(batch.queries, self.item_columns, batch.is_eligible))
            for batch in self.batches()
        )
        return sum(totals) / count_rows(self.queries)

    def choose(
        self, measured: Mapping[str, Measured], trending: Member, *, only: str | None = None, for_similar: bool = True
    ) -> Choice:
        """Return the blend if it beats the best member on queries that did not fit it, or else that member."""
        best = only or max(measured, key=lambda name: measured[name].merit)
        members = {"trending": trending} | {name: each.member for name, each in measured.items()}
        alone = blend_of_one(members[best].settings, trending.settings)
        blend, shares, ndcg, blend_ndcg, no_past = alone, {best: 1.0}, measured[best].ndcg, None, None
        if only is None and (tested := self._tested_blend(members, alone, as_new=False)):
            blend_ndcg = tested.ndcg
            if tested.is_better:
                blend, shares, ndcg = tested.blend, tested.shares, tested.ndcg
                no_past = self._blend_for_no_past(blend, members)
        new_items = None
        if placing := {name: member for name, member in members.items() if member.places_new_items}:
            new_items = Blend(signals=tuple(f"{name}.score" for name in placing), weights=(1.0,) * len(placing))
            tested = self._tested_blend(placing, new_items, as_new=True)
            new_items = tested.blend if tested and tested.is_better else new_items
        used = blend.members | (new_items.members if new_items else set())
        # `similar` must work whichever members win.
        used |= set(
            [name for name in SIMILARITY_ORDER if name in members][: for_similar and used.isdisjoint(SIMILARITY_ORDER)]
        )
        settings = tuple(member.settings for name, member in members.items() if name in used)
        return Choice(
            Ranker(members=settings, blend=blend, new_items=new_items, no_past=no_past), shares, ndcg, blend_ndcg
        )

    def _blend_for_no_past(self, blend: Blend, members: Mapping[str, Member]) -> Blend | None:
        """Return the trend alone, unless the blend does as well on enough queries that have no events."""
        trend = blend_of_one(members["trending"].settings, members["trending"].settings)
        count, gain = 0, 0.0
        for batch in self.batches():
            if len(rows := np.flatnonzero(~batch.queries.has_seeds)):
                strangers = ReplayedBatch(batch.queries.take(rows), batch.is_eligible[rows])
                signals = signals_of(
                    {name: members[name] for name in blend.members}, strangers.queries, self.item_columns
                )
                gain += self._summed_ndcg(strangers, blend.logits(signals, strangers.is_eligible))
                gain -= self._summed_ndcg(strangers, trend.logits(signals, strangers.is_eligible))
                count += len(rows)
        return None if count >= _FEWEST_QUERIES_WITH_NO_PAST and gain >= 0 else trend

    def _tested_blend(self, members: Mapping[str, Member], alone: Blend, *, as_new: bool) -> TestedBlend | None:
        """Fit a blend once without each fold, and compare it with `alone` on that fold. Return the mean of those."""
        ranked_by = [f"{name}.{'score' if as_new else member.settings.signal}" for name, member in members.items()]
        parts = [
            Examples.sampled(
                batch,
                signals_of(members, batch.queries, self.item_columns, as_new=as_new),
                ranked_by,
                self._folds(batch),
            )
            for batch in self.batches()
        ]
        if not parts or len(np.unique((examples := Examples.joined(parts)).folds)) < _FOLDS:
            return None
        _, losses_alone = fit_folds(examples.with_signals(alone.signals[:1]))
        examples = without_idle_members(examples, always=members if as_new else ["trending"])
        weights, losses = fit_folds(examples)
        kept = {member_of(name) for name in examples.names} | alone.members
        sums, shortlists = self._shortlists(
            {name: members[name] for name in kept}, examples.names, weights, alone, as_new=as_new
        )
        blends, hits = sums, shortlists.hits
        if len(shortlists.users) >= _FEWEST_QUERIES_FOR_RANKER:
            rankers = {
                fold: fit_ranker(shortlists, shortlists.folds != fold, each, seed=fold) for fold, each in sums.items()
            }
            logits = shortlists.logits.copy()
            for fold, each in rankers.items():
                logits[shortlists.folds == fold] += (
                    each.corrections(shortlists.values[shortlists.folds == fold]) if each.hidden else 0
                )
            ranked_hits = np.take_along_axis(hits, np.argsort(-logits, axis=1, kind="stable"), 1)
            if self._merit(ranked_hits, shortlists) > self._merit(hits, shortlists):
                blends, hits = rankers, ranked_hits
        is_better = self._merit(hits, shortlists) > self._merit(shortlists.hits_of_one, shortlists)
        lowest = zip(examples.names, examples.values.min(axis=0).tolist(), strict=True)
        floors = {name: value for name, value in lowest if member_of(name) == "trending"}
        return TestedBlend(
            averaged(list(blends.values())).model_copy(update={"floors": floors}),
            member_shares(examples, np.mean(list(weights.values()), axis=0)),
            float(ndcgs(hits, shortlists.wanted_counts, self.cutoff).mean()),
            is_better and is_clear_gain(losses_alone - losses, examples.users),
        )

    def _shortlists(
        self,
        members: Mapping[str, Member],
        names: Sequence[str],
        weights: Mapping[int, np.ndarray],
        alone: Blend,
        *,
        as_new: bool,
    ) -> tuple[dict[int, Blend], Shortlists]:
        """Return each fold's weighted sum, and each query's shortlist from the one that was fitted without it."""
        parts, sums = [], {}
        for batch in self.batches():
            signals, folds = signals_of(members, batch.queries, self.item_columns, as_new=as_new), self._folds(batch)
            of_query = [name for name in signals if member_of(name) == QUERY]
            logits, rows = np.full(batch.is_eligible.shape, -np.inf, np.float32), np.arange(len(folds))[:, None]
            for fold, own in weights.items():
                sums[fold] = Blend(signals=(*names, *of_query), weights=(*own.tolist(), *[0.0] * len(of_query)))
                if (is_own := folds == fold).any():
                    logits[is_own] = sums[fold].logits(signals, batch.is_eligible)[is_own]
            at, wanted = (rows, best_positions(logits, SHORTLIST)), batch.wanted & batch.is_eligible
            of_one = wanted[rows, best_positions(alone.logits(signals, batch.is_eligible), SHORTLIST)]
            values = values_at(signals, (*names, *of_query), *at)
            parts.append((values, logits[at], wanted[at], of_one, batch.wanted_counts, batch.users, folds))
        return sums, Shortlists(*map(np.concatenate, zip(*parts, strict=True)))

    def _folds(self, batch: ReplayedBatch) -> np.ndarray:
        """The queries of a step share its luck, so with enough steps a fold is a stretch of time."""
        if len(self._steps) >= 2 * _FOLDS:
            return np.searchsorted(self._steps, batch.queries.columns[STEP].to_numpy()) * _FOLDS // len(self._steps)
        return batch.users % _FOLDS

    @cached_property
    def _steps(self) -> np.ndarray:
        return np.unique(self.queries[STEP].to_numpy())

    def _summed_ndcg(self, batch: ReplayedBatch, scores: np.ndarray) -> float:
        hits = np.take_along_axis(batch.wanted & batch.is_eligible, best_positions(scores, self.cutoff), 1)
        return float(ndcgs(hits, batch.wanted_counts, self.cutoff).sum())

    def _merit(self, hits: np.ndarray, shortlists: Shortlists) -> float:
        cutoffs = (self.cutoff, self.cutoff * _DEPTH_FACTOR)
        return sum(float(ndcgs(hits, shortlists.wanted_counts, cutoff).sum()) for cutoff in cutoffs)


def ndcgs(hits: np.ndarray, wanted_counts: np.ndarray, cutoff: int) -> np.ndarray:
    discounts = 1 / np.log2(np.arange(2, cutoff + 2))
    return hits[:, :cutoff] @ discounts[: hits.shape[1]] / np.cumsum(discounts)[np.minimum(wanted_counts, cutoff) - 1]
