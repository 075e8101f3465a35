"""Maximum inner product search: each query's top K items, found exactly or through FAISS.

Shapes use B for queries, M for the items of a shard, D for a vector's width and K for the results.
"""

import warnings

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.serving.approximate import approximate_top_k
from rec_spark.serving.items import (
    FILE_NAME,
    Catalogue,
    ExcludedPairs,
    FaissIndex,
    ItemShard,
    SearchResults,
    catalogue_hashes,
)

# This many scores are held at once: few enough for a CPU's cache, or enough to keep a GPU busy.
_SCORES_PER_BLOCK = {"cpu": 2**22, "cuda": 2**28}
_GROUP_SIZE = 32


class Searcher:
    def __init__(self, folder: str, device: torch.device) -> None:
        local_folder = storage.local_copy(folder)
        self.catalogue = Catalogue.read(str(local_folder / FILE_NAME))
        self.parts = [ItemShard(local_folder, number) for number in self.catalogue.parts]
        self._device = device
        self._device_cache: dict[tuple[int, bool], Tensor] = {}

    def search(
        self,
        queries: np.ndarray,
        top: int,
        *,
        seen: pa.Array | None = None,
        by_popularity: np.ndarray | None = None,
        approximate: FaissIndex | None = None,
    ) -> SearchResults:
        """Return each query's `top` best items.

        `seen` holds a list of item ids to leave out for each query. Where the mask `by_popularity` is true, a query's
        score for an item is the item's share of the training rows.
        """
        query_count = len(queries)
        if by_popularity is None:
            by_popularity = np.zeros(query_count, bool)
        seen_queries, seen_hashes = _flatten_seen(seen, query_count, self.parts)

        # These hold the best results so far. A position counts through all the shards, in order.
        scores = torch.empty(query_count, 0)
        positions = torch.empty(query_count, 0, dtype=torch.long)
        shard_starts = np.cumsum([0, *(shard.size for shard in self.parts)])
        for shard, shard_start in zip(self.parts, shard_starts, strict=False):
            matches, seen_positions = shard.find(seen_hashes)
            excluded = ExcludedPairs(seen_queries[matches], seen_positions)
            shard_top = min(top, shard.size)
            shard_scores, shard_positions = self._search_shard(
                shard, queries, shard_top, excluded, by_popularity=by_popularity, approximate=approximate
            )
            scores = torch.cat([scores, shard_scores], 1)
            positions = torch.cat([positions, shard_positions + shard_start], 1)
            if scores.shape[1] > shard_top:
                scores, best = scores.topk(min(top, scores.shape[1]))
                positions = positions.gather(1, best)

        query_indices, rank_indices = np.nonzero(np.isfinite(scores.numpy()))
        return SearchResults(
            queries=query_indices,
            ranks=rank_indices + 1,
            ids=self._ids_at(positions.numpy()[query_indices, rank_indices], shard_starts),
            scores=scores.numpy()[query_indices, rank_indices],
        )

    def _search_shard(
        self,
        shard: ItemShard,
        queries: np.ndarray,
        top: int,
        excluded: ExcludedPairs,
        *,
        by_popularity: np.ndarray,
        approximate: FaissIndex | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the scores and the positions of each query's best items in one shard, [B, K]."""
        scores = torch.full((len(queries), top), -torch.inf)
        positions = torch.zeros(len(queries), top, dtype=torch.long)
        needs_exact_search = ~by_popularity
        if approximate and needs_exact_search.any():
            scores, positions = approximate_top_k(approximate, shard, queries, top, excluded)
            # A heavy user may have seen nearly all that FAISS returns. Such a query falls back on exact search.
            needs_exact_search &= scores[:, -1].isinf().numpy()
        for is_selected, use_shares in ((needs_exact_search, False), (by_popularity, True)):
            if is_selected.any():
                # The dot product of the vector [1] with an item's share is that share.
                vectors = np.ones((is_selected.sum(), 1), np.float32) if use_shares else queries[is_selected]
                items = self._items_on_device(shard, use_shares=use_shares)
                mask = torch.from_numpy(is_selected)
                scores[mask], positions[mask] = exact_top_k(vectors, items, top, excluded.among(is_selected))
        return scores, positions

    def _items_on_device(self, shard: ItemShard, *, use_shares: bool) -> Tensor:
        """Return a shard's vectors [M, D], or its shares [M, 1]. Each is copied to the device only once."""
        key = (shard.number, use_shares)
        if key not in self._device_cache:
            # Torch warns that the memory-mapped array is not writable, but it is only ever read.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                items = torch.from_numpy(shard.shares[:, None] if use_shares else shard.vectors)
            self._device_cache[key] = items.to(self._device)
        return self._device_cache[key]

    def _ids_at(self, positions: np.ndarray, shard_starts: np.ndarray) -> pa.Array:
        shard_indices = np.searchsorted(shard_starts, positions, side="right") - 1
        ids_by_shard = [
            shard.ids.take(positions[shard_indices == index] - shard_starts[index])
            for index, shard in enumerate(self.parts)
        ]
        # The inverse of the permutation that groups the positions by shard restores their order.
        original_order = np.argsort(np.argsort(shard_indices, kind="stable"))
        return pa.concat_arrays(ids_by_shard).take(original_order)


def _flatten_seen(seen: pa.Array | None, query_count: int, shards: list[ItemShard]) -> tuple[np.ndarray, np.ndarray]:
    """Return the query's index and the id's hash for every seen item."""
    if seen is None or seen.null_count >= query_count:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    if not pa.types.is_nested(seen.type):
        raise RecSparkError("seen must hold a list of item ids for each row.")
    lengths = seen.value_lengths().fill_null(0).to_numpy()
    return np.repeat(np.arange(query_count), lengths), catalogue_hashes(seen.flatten(), shards)


@torch.inference_mode()
def exact_top_k(queries: np.ndarray, items: Tensor, top: int, excluded: ExcludedPairs) -> tuple[Tensor, Tensor]:
    """Find each query's best items: queries [B, D], items [M, D] -> scores [B, K], positions [B, K].

    Sorting dominates the cost, so items are put in groups, and only the K groups with the greatest maxima are sorted.
    """
    device = items.device
    item_count = len(items)
    group_count = item_count // _GROUP_SIZE if item_count > 4 * top * _GROUP_SIZE else 0
    grouped_count = group_count * _GROUP_SIZE
    # Group g holds the items g, g + group_count, g + 2 * group_count and so on.
    member_offsets = torch.arange(_GROUP_SIZE, device=device) * group_count
    ungrouped = torch.arange(grouped_count, item_count, device=device)

    query_vectors = torch.from_numpy(queries).to(device)
    excluded_queries = torch.from_numpy(excluded.queries).to(device)
    excluded_items = torch.from_numpy(excluded.items).to(device)
    block_size = max(_SCORES_PER_BLOCK[device.type] // item_count, 1)
    buffer = torch.empty(min(block_size, len(queries)), item_count, device=device)
    all_scores, all_positions = [], []
    for start in range(0, len(queries), block_size):
        block = query_vectors[start : start + block_size]
        scores = torch.mm(block, items.T, out=buffer[: len(block)])
        in_block = slice(*np.searchsorted(excluded.queries, [start, start + block_size]))
        scores[excluded_queries[in_block] - start, excluded_items[in_block]] = -torch.inf
        if group_count:
            group_maxima = scores[:, :grouped_count].unflatten(1, (_GROUP_SIZE, group_count)).amax(1)
            best_groups = group_maxima.topk(top, sorted=False).indices
            members = (best_groups[:, :, None] + member_offsets).flatten(1)
            candidates = torch.cat([members, ungrouped.expand(len(block), -1)], dim=1)
            top_scores, best = scores.gather(1, candidates).topk(top)
            top_positions = candidates.gather(1, best)
        else:
            top_scores, top_positions = scores.topk(top)
        all_scores.append(top_scores)
        all_positions.append(top_positions)
    return torch.cat(all_scores).cpu(), torch.cat(all_positions).cpu()
