"""Validating a retriever by its top-k lists, and choosing the weight of the trend by them."""

from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rec_spark.metrics.definitions import VALIDATION_DEPTH
from rec_spark.metrics.top_k import TopKMetrics, blend_weights

# Each weight of the trend orders only a query's short list, which has so many items of each of two kinds.
_MOST_POPULAR, _BEST_BLENDED = 200, 150


@dataclass(frozen=True)
class KeyLists:
    """A list of item keys for each row of a batch, laid end to end."""

    keys: np.ndarray
    lengths: np.ndarray


class TopKValidation:
    """Collects the candidates' vectors, and then searches them for each batch of queries."""

    def __init__(self, metrics: TopKMetrics) -> None:
        self._metrics = metrics
        self.clear()

    def clear(self) -> None:
        self._vectors: list[Tensor] = []
        self._log_shares: list[Tensor] = []
        self._keys: list[np.ndarray] = []

    def add_candidates(self, vectors: Tensor, log_shares: Tensor, keys: np.ndarray) -> None:
        self._vectors.append(vectors)
        self._log_shares.append(log_shares)
        self._keys.append(keys)

    def add_queries(
        self, totals: np.ndarray, queries: Tensor, *, wanted: KeyLists, excluded: KeyLists, weights: np.ndarray
    ) -> None:
        log_shares = torch.cat(self._log_shares)
        affinities = queries @ torch.cat(self._vectors).T  # [B, C]
        affinities[self._pairs(excluded)] = -torch.inf
        is_wanted = torch.zeros_like(affinities, dtype=torch.bool)
        is_wanted[self._pairs(wanted)] = True
        depth = min(VALIDATION_DEPTH, affinities.shape[1])
        if len(self._metrics.trend_weights) > 1 and len(log_shares) > 2 * (_MOST_POPULAR + _BEST_BLENDED):
            positions = _short_lists(affinities, log_shares)
            affinities, is_wanted = affinities.gather(1, positions), is_wanted.gather(1, positions)
            log_shares = log_shares[positions]
        hits = []
        for trend_weight in self._metrics.trend_weights:
            scores = affinities
            if trend_weight is not None:
                affinity_factor, trend_factor = blend_weights(trend_weight)
                scores = torch.add(trend_factor * log_shares, affinities, alpha=affinity_factor)
            hits.append(is_wanted.gather(1, scores.topk(depth).indices))
        self._metrics.add_lists(totals, torch.stack(hits).cpu().numpy(), wanted.lengths, weights)

    def _pairs(self, lists: KeyLists) -> tuple[Tensor, Tensor]:
        """Return the row and the candidate's position for each listed item that is a candidate."""
        keys = np.concatenate(self._keys)
        order = np.argsort(keys)
        positions = order[np.searchsorted(keys, lists.keys, sorter=order).clip(max=len(keys) - 1)]
        is_candidate = keys[positions] == lists.keys
        rows = np.repeat(np.arange(len(lists.lengths)), lists.lengths)
        device = self._vectors[0].device
        return torch.from_numpy(rows[is_candidate]).to(device), torch.from_numpy(positions[is_candidate]).to(device)


def _short_lists(affinities: Tensor, log_shares: Tensor) -> Tensor:
    """Return the positions of the most popular items, and of the others that an even blend ranks highest: [B, K]."""
    popular = log_shares.topk(_MOST_POPULAR).indices
    blended = affinities + log_shares.index_fill(0, popular, -torch.inf)
    return torch.cat([popular.expand(len(affinities), -1), blended.topk(_BEST_BLENDED, sorted=False).indices], dim=1)
