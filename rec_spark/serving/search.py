"""Maximum inner product search: each query's top K items, found exactly or through FAISS.

Shapes use B for queries, M for the items of a shard, D for a vector's width and K for the results.
"""

import warnings
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import Columns
from rec_spark.serving.approximate import approximate_top_k
from rec_spark.serving.items import (
    FILE_NAME,
    NEW_ITEMS,
    Catalogue,
    ExcludedPairs,
    FaissIndex,
    ItemShard,
    SearchResults,
    catalogue_hashes,
)
from rec_spark.serving.rules import AppliedRules, Offsets, walk_down

# This many scores are held at once: few enough for a CPU's cache, or enough to keep a GPU busy.
_SCORES_PER_BLOCK = {"cpu": 2**22, "cuda": 2**28}
_GROUP_SIZE = 32


class Searcher:
    def __init__(self, folder: str, device: torch.device, *, with_new_items: bool = False) -> None:
        local_folder = storage.local_copy(folder)
        self.catalogue = Catalogue.read(str(local_folder / FILE_NAME))
        self.parts = [ItemShard(local_folder, number) for number in self.catalogue.parts]
        if with_new_items and (new_items := Catalogue.read_if_present(str(local_folder / NEW_ITEMS / FILE_NAME))):
            self.parts += [ItemShard(local_folder / NEW_ITEMS, number) for number in new_items.parts]
        self.parts = [shard for shard in self.parts if shard.size]
        self._starts = np.cumsum([0, *(shard.size for shard in self.parts)])
        self.size = int(self._starts[-1])
        self._device = device
        self._device_cache: dict[tuple[int, bool], Tensor] = {}

    @cached_property
    def ids(self) -> pa.Array:
        return pa.concat_arrays([shard.ids for shard in self.parts])

    def positions_of(self, ids: pa.Array) -> np.ndarray:
        """Return each item's position, which counts through all the shards, or -1."""
        hashes = catalogue_hashes(ids, self.parts)
        positions = np.full(len(ids), -1)
        for shard, start in zip(self.parts, self._starts, strict=False):
            rows, found = shard.find(hashes)
            positions[rows] = start + found
        return positions

    def rows_at(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the items' vectors and shares, which are NaN at the position -1."""
        vectors = np.full((len(positions), self.parts[0].vectors.shape[1]), np.nan, np.float32)
        shares = np.full(len(positions), np.nan, np.float32)
        for shard, start in zip(self.parts, self._starts, strict=False):
            rows = np.flatnonzero((positions >= start) & (positions < start + shard.size))
            vectors[rows], shares[rows] = shard.vectors[positions[rows] - start], shard.shares[positions[rows] - start]
        return vectors, shares

    def search(
        self,
        queries: np.ndarray,
        top: int,
        *,
        seen: pa.Array | None = None,
        by_popularity: np.ndarray | None = None,
        approximate: FaissIndex | None = None,
        offsets: Offsets | None = None,
        scales: np.ndarray | None = None,
        popularity_slopes: np.ndarray | None = None,
    ) -> SearchResults:
        """Return each query's `top` best items.

        `seen` holds a list of item ids to leave out for each query. Where the mask `by_popularity` is true, a query's
        score for an item is the item's share of the training rows. `scales` has a factor for each item's scores.
        `popularity_slopes` says, for each query, how much its logit rises with the log of a share.
        """
        query_count = len(queries)
        if by_popularity is None:
            by_popularity = np.zeros(query_count, bool)
        seen_queries, seen_hashes = _flatten_seen(seen, query_count, self.parts)

        # These hold the best results so far. A position counts through all the shards, in order.
        scores = torch.empty(query_count, 0)
        positions = torch.empty(query_count, 0, dtype=torch.long)
        for index, shard in enumerate(self.parts):
            span = slice(*self._starts[index : index + 2])
            matches, seen_positions = shard.find(seen_hashes)
            excluded = ExcludedPairs(seen_queries[matches], seen_positions)
            limits = _Limits(excluded, offsets, span, scales, popularity_slopes)
            shard_top = min(top, shard.size)
            shard_scores, shard_positions = self._search_shard(
                index, queries, shard_top, limits, by_popularity=by_popularity, approximate=approximate
            )
            scores = torch.cat([scores, shard_scores], 1) if index else shard_scores
            positions = torch.cat([positions, shard_positions + span.start], 1) if index else shard_positions
            if scores.shape[1] > shard_top:
                scores, best = scores.topk(min(top, scores.shape[1]))
                positions = positions.gather(1, best)

        query_indices, rank_indices = np.nonzero(np.isfinite(scores.numpy()))
        found = positions.numpy()[query_indices, rank_indices]
        return SearchResults(
            query_indices, rank_indices + 1, self._ids_at(found), scores.numpy()[query_indices, rank_indices], found
        )

    def search_within(
        self,
        rules: AppliedRules,
        columns: Columns,
        queries: np.ndarray,
        top: int,
        *,
        seen: pa.Array | None,
        by_popularity: np.ndarray,
        approximate: FaissIndex | None = None,
        popularity_slopes: np.ndarray | None = None,
    ) -> SearchResults:
        """Return the items that the rules would leave of each query's full ranking."""

        def search(rows: np.ndarray, depth: int, offsets: Offsets) -> SearchResults:
            return self.search(
                queries[rows],
                depth,
                seen=None if seen is None else seen.take(rows),
                by_popularity=by_popularity[rows],
                # An index knows nothing of boosts, and would miss the items that they raise.
                approximate=None if rules.rules.boosts else approximate,
                offsets=offsets,
                popularity_slopes=None if popularity_slopes is None else popularity_slopes[rows],
            )

        return walk_down(search, rules, columns, len(queries), top, self.ids)

    def _search_shard(
        self,
        index: int,
        queries: np.ndarray,
        top: int,
        limits: "_Limits",
        *,
        by_popularity: np.ndarray,
        approximate: FaissIndex | None,
    ) -> tuple[Tensor, Tensor]:
        """Return the scores and the positions of each query's best items in one shard, [B, K]."""
        scores = torch.full((len(queries), top), -torch.inf)
        positions = torch.zeros(len(queries), top, dtype=torch.long)
        needs_exact_search = ~by_popularity
        if approximate and needs_exact_search.any():
            offsets = limits.offsets_of(np.arange(len(queries)))
            scores, positions = approximate_top_k(
                approximate, self.parts[index], queries, top, limits.excluded, offsets
            )
            # A query may have seen, or be barred from, nearly all that FAISS returns. It falls back on exact search.
            needs_exact_search &= scores[:, -1].isinf().numpy()
        for is_selected, use_shares in ((needs_exact_search, False), (by_popularity, True)):
            if is_selected.any():
                # The dot product of the vector [1] with an item's share is that share.
                vectors = np.ones((is_selected.sum(), 1), np.float32) if use_shares else queries[is_selected]
                found = exact_top_k(
                    vectors,
                    self._items_on_device(index, use_shares=use_shares),
                    top,
                    limits.excluded if is_selected.all() else limits.excluded.among(is_selected),
                    offsets=limits.offsets_of(
                        np.flatnonzero(is_selected), self.parts[index].shares if use_shares else None
                    ),
                    scales=None if limits.scales is None else limits.scales[limits.span],
                )
                if is_selected.all():
                    return found
                mask = torch.from_numpy(is_selected)
                scores[mask], positions[mask] = found
        return scores, positions

    def _items_on_device(self, index: int, *, use_shares: bool) -> Tensor:
        """Return a shard's vectors [M, D], or its shares [M, 1]. Each is copied to the device only once."""
        key, shard = (index, use_shares), self.parts[index]
        if key not in self._device_cache:
            # Torch warns that the memory-mapped array is not writable, but it is only ever read.
            with warnings.catch_warnings():
                warnings.simplefilter("ignore", UserWarning)
                items = torch.from_numpy(shard.shares[:, None] if use_shares else shard.vectors)
            self._device_cache[key] = items.to(self._device)
        return self._device_cache[key]

    def _ids_at(self, positions: np.ndarray) -> pa.Array:
        if len(self.parts) == 1:
            return self.parts[0].ids.take(positions)
        shard_starts = self._starts
        shard_indices = np.searchsorted(shard_starts, positions, side="right") - 1
        ids_by_shard = [
            shard.ids.take(positions[shard_indices == index] - shard_starts[index])
            for index, shard in enumerate(self.parts)
        ]
        # The inverse of the permutation that groups the positions by shard restores their order.
        original_order = np.argsort(np.argsort(shard_indices, kind="stable"))
        return pa.concat_arrays(ids_by_shard).take(original_order)


class _Limits(NamedTuple):
    """What a search of one shard leaves out, and how it scales the scores."""

    excluded: ExcludedPairs
    offsets: Offsets | None
    span: slice
    scales: np.ndarray | None
    popularity_slopes: np.ndarray | None

    def offsets_of(self, query_indices: np.ndarray, shares: np.ndarray | None = None) -> Offsets | None:
        """Return the offsets within the shard, for a search with only these queries, perhaps by its items' shares."""
        offsets, slopes = self.offsets, self.popularity_slopes
        if offsets is None:
            return None

        def within_shard(row: int) -> np.ndarray:
            own = offsets(query_indices[row])[self.span]
            if shares is None or slopes is None:
                return own
            factors = np.exp(np.clip(own / slopes[query_indices[row]], -12, 60))
            return np.where(np.isfinite(own), shares * (factors - 1), own).astype(np.float32)

        return within_shard


def _flatten_seen(seen: pa.Array | None, query_count: int, shards: list[ItemShard]) -> tuple[np.ndarray, np.ndarray]:
    """Return the query's index and the id's hash for every seen item."""
    if seen is None or seen.null_count >= query_count:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    if not pa.types.is_nested(seen.type):
        raise RecSparkError("seen must hold a list of item ids for each row.")
    lengths = (seen.value_lengths().fill_null(0) if seen.null_count else seen.value_lengths()).to_numpy()
    return np.repeat(np.arange(query_count), lengths), catalogue_hashes(seen.flatten(), shards)


@torch.inference_mode()
def exact_top_k(
    queries: np.ndarray,
    items: Tensor,
    top: int,
    excluded: ExcludedPairs,
    *,
    offsets: Offsets | None = None,
    scales: np.ndarray | None = None,
) -> tuple[Tensor, Tensor]:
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
    block_size = max(_SCORES_PER_BLOCK[device.type] // item_count, 1)
    buffer = torch.empty(min(block_size, len(queries)), item_count, device=device)
    all_scores, all_positions = [], []
    for start in range(0, len(queries), block_size):
        block = query_vectors[start : start + block_size]
        scores = torch.mm(block, items.T, out=buffer[: len(block)])
        if scales is not None:
            scores *= torch.from_numpy(scales).to(device)
        if offsets:
            scores += torch.from_numpy(np.stack([offsets(row) for row in range(start, start + len(block))])).to(device)
        in_block = slice(*np.searchsorted(excluded.queries, [start, start + block_size]))
        excluded_cells = (excluded.queries[in_block].astype(np.int64) - start) * item_count + excluded.items[in_block]
        scores.view(-1).index_fill_(0, torch.from_numpy(excluded_cells).to(device), -torch.inf)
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
