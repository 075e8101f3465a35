"""Fitting the weighted sum of a blend, by the softmax over the whole catalogue.

The softmax is estimated from each member's best items, the wanted items, and some random others that stand for the
rest. Shapes use N for those pairs, Q for the queries and F for the signals.
"""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, fields, replace
from functools import cached_property

import numpy as np
from scipy import sparse

from rec_spark.members.blend import QUERY, member_of, values_at
from rec_spark.members.kernels import best_positions
from rec_spark.members.member import Signals
from rec_spark.members.replay import ReplayedBatch

_BEST_PER_MEMBER = 24
_RANDOM_ITEMS = 64
# A member stays in a blend only if a query's loss would be this much higher without it.
_LEAST_GAIN = 0.001
_RIDGE = 2.0


@dataclass(frozen=True, eq=False)
class Examples:
    names: tuple[str, ...]
    values: np.ndarray
    """[N, F]"""
    rows: np.ndarray
    """[N]: each pair's query, in ascending order and with no gap."""
    masses: np.ndarray
    """[N]: how many items each pair stands for."""
    targets: np.ndarray
    """[N]: a query's wanted items share 1 between them."""
    users: np.ndarray
    """[Q]: a hash of each query's user."""
    folds: np.ndarray
    """[Q]"""

    @classmethod
    def sampled(cls, batch: ReplayedBatch, signals: Signals, ranked_by: Sequence[str], folds: np.ndarray) -> "Examples":
        """`ranked_by` names each member's own score."""
        users, is_eligible = batch.users, batch.is_eligible
        rows, item_count = np.arange(len(users))[:, None], is_eligible.shape[1]
        masses = np.ones(is_eligible.shape, np.float32)
        if item_count > 4 * _RANDOM_ITEMS:
            masses[:] = 0
            drawn = np.random.default_rng(users[:4] % 2**32).integers(item_count, size=(len(users), _RANDOM_ITEMS))
            np.add.at(masses, (rows, drawn), item_count / _RANDOM_ITEMS)
            for name in ranked_by:
                masses[rows, best_positions(np.where(is_eligible, signals[name], -np.inf), _BEST_PER_MEMBER)] = 1
        wanted = batch.wanted & is_eligible
        masses[wanted] = 1
        kept = np.flatnonzero(wanted.any(axis=1))
        pair_rows, items = np.nonzero((masses[kept] > 0) & is_eligible[kept])
        at = kept[pair_rows], items
        targets = (wanted[at] / wanted.sum(axis=1)[at[0]]).astype(np.float32)
        names = tuple(name for name in signals if member_of(name) != QUERY)
        return cls(names, values_at(signals, names, *at), pair_rows, masses[at], targets, users[kept], folds[kept])

    @classmethod
    def joined(cls, parts: Sequence["Examples"]) -> "Examples":
        firsts = np.cumsum([0, *(len(part.users) for part in parts)])
        parts = [replace(part, rows=part.rows + first) for part, first in zip(parts, firsts, strict=False)]
        arrays = (np.concatenate([getattr(part, each.name) for part in parts]) for each in fields(cls)[1:])
        return cls(parts[0].names, *arrays)

    @cached_property
    def starts(self) -> np.ndarray:
        return np.searchsorted(self.rows, np.arange(len(self.users)))

    def of_queries(self, is_kept: np.ndarray) -> "Examples":
        pairs = is_kept[self.rows]
        rows = (np.cumsum(is_kept) - 1)[self.rows[pairs]]
        by_query = self.users[is_kept], self.folds[is_kept]
        return Examples(self.names, self.values[pairs], rows, self.masses[pairs], self.targets[pairs], *by_query)

    def with_signals(self, names: Sequence[str]) -> "Examples":
        return replace(self, names=tuple(names), values=self.values[:, [self.names.index(name) for name in names]])

    def softmax(self, logits: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return each pair's share of its query's probability, and each query's loss."""
        centred = logits - np.maximum.reduceat(logits, self.starts)[self.rows]
        odds = self.masses * np.exp(centred)
        totals = np.add.reduceat(odds, self.starts)
        return odds / totals[self.rows], np.log(totals) - np.add.reduceat(self.targets * centred, self.starts)


def fit_folds(examples: Examples) -> tuple[dict[int, np.ndarray], np.ndarray]:
    """Return the weights that are fitted without each fold, and each query's loss under those of its own fold."""
    weights, logits = {}, np.zeros(len(examples.rows), np.float32)
    for fold in np.unique(examples.folds).tolist():
        weights[fold], _ = _newton(examples.of_queries(examples.folds != fold))
        is_held_out = (examples.folds == fold)[examples.rows]
        logits[is_held_out] = examples.values[is_held_out] @ weights[fold].astype(np.float32)
    return weights, examples.softmax(logits)[1]


def member_shares(examples: Examples, weights: np.ndarray) -> dict[str, float]:
    """Return how much of the variation of the weighted sum among a query's likely items is each member's."""
    shares, _ = examples.softmax(examples.values @ weights)
    spreads = {}
    for member in dict.fromkeys(map(member_of, examples.names)):
        part = examples.values @ (weights * [member_of(name) == member for name in examples.names])
        spreads[member] = math.sqrt(
            shares @ (part - np.add.reduceat(shares * part, examples.starts)[examples.rows]) ** 2
        )
    return {member: spread / (sum(spreads.values()) or 1.0) for member, spread in spreads.items()}


def without_idle_members(examples: Examples, *, always: Collection[str]) -> Examples:
    """Drop the member that lowers the loss least, while one lowers it no more than its weights' number explains."""
    mean_target = examples.targets @ examples.targets / len(examples.users)
    while members := sorted(set(map(member_of, examples.names)) - set(always)):
        weights, hessian = _newton(examples)
        covariance, surpluses = np.linalg.inv(hessian), {}
        for member in members:
            own = np.flatnonzero([member_of(name) == member for name in examples.names])
            # This is Wald's estimate of the loss that the member saves, in all the queries together.
            saved = weights[own] @ np.linalg.solve(covariance[np.ix_(own, own)], weights[own]) / 2
            surpluses[member] = saved - max(len(own) * mean_target, _LEAST_GAIN * len(examples.users))
        idle = min(members, key=surpluses.__getitem__)
        if surpluses[idle] > 0:
            break
        examples = examples.with_signals([name for name in examples.names if member_of(name) != idle])
    return examples


def _newton(examples: Examples) -> tuple[np.ndarray, np.ndarray]:
    """Return the weights that minimize the summed loss with a small ridge penalty, and its Hessian there."""
    values = examples.values - examples.values.mean(axis=0)
    ridge = np.diag(_RIDGE * np.maximum(values.var(axis=0), 1e-2))
    by_query = np.arange(len(values)), np.append(examples.starts, len(values))

    def loss_at(weights: np.ndarray) -> tuple[np.ndarray, float]:
        shares, losses = examples.softmax(values @ weights.astype(np.float32))
        return shares, losses.sum(dtype=np.float64) + weights @ ridge @ weights / 2

    weights = np.zeros(len(examples.names))
    shares, loss = loss_at(weights)
    for _ in range(30):
        means = sparse.csr_matrix((shares, *by_query)) @ values
        hessian = ((values.T * shares) @ values - means.T @ means).astype(np.float64) + ridge
        step = np.linalg.solve(hessian, (shares - examples.targets) @ values + ridge @ weights)
        for size in 0.5 ** np.arange(12):
            new_shares, new_loss = loss_at(weights - size * step)
            if new_loss < loss:
                break
        if not new_loss < loss - 1e-4 * len(examples.users):
            break
        weights, shares, loss = weights - size * step, new_shares, new_loss
    return weights, hessian
