"""The K items with the greatest dot product, for a block of queries: exactly, or through FAISS.

Shapes use B for queries, M for the items of a part, and K for the results.
"""

import warnings

import numpy as np
import pyarrow as pa
import torch
from torch import Tensor

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.serving.approximate import probe
from rec_spark.serving.items import FILE_NAME, Catalogue, FaissIndex, ItemShard, SearchResults, id_hashes

# The scores that are held at once: few enough for a CPU's cache, or enough to fill a GPU.
_SCORES_AT_ONCE = {"cpu": 2**22, "cuda": 2**28}
_GROUP = 32


class Searcher:
    def __init__(self, folder: str, device: torch.device) -> None:
        local = storage.local_copy(folder)
        self.catalogue = Catalogue.read(str(local / FILE_NAME))
        self.parts, self._device = [ItemShard(local, number) for number in self.catalogue.parts], device
        self._on_device: dict[tuple[int, bool], Tensor] = {}

    def search(
        self,
        queries: np.ndarray,
        top: int,
        *,
        seen: pa.Array | None = None,
        by_popularity: np.ndarray | None = None,
        approximate: FaissIndex | None = None,
    ) -> SearchResults:
        """`seen` is a list of ids to leave out for each query. Those `by_popularity` score by the items' shares."""
        rows = len(queries)
        popular = np.zeros(rows, bool) if by_popularity is None else by_popularity
        owners, hashes = np.empty(0, np.int64), np.empty(0, np.int64)
        if seen is not None and seen.null_count < rows:
            if not pa.types.is_nested(seen.type):
                raise RecSparkError("seen must hold a list of item ids for each row.")
            lengths = seen.value_lengths().fill_null(0).to_numpy()
            owners, hashes = np.repeat(np.arange(rows), lengths), id_hashes(seen.flatten())

        scores, places = torch.empty(rows, 0), torch.empty(rows, 0, dtype=torch.long)
        starts = np.cumsum([0, *(part.size for part in self.parts)])
        for part, start in zip(self.parts, starts, strict=False):
            found, items = part.find(hashes)
            banned, width = (owners[found], items), min(top, part.size)
            own = torch.full((rows, width), -torch.inf), torch.zeros(rows, width, dtype=torch.long)
            exact = ~popular
            if approximate and exact.any():
                own = probe(approximate, part, queries, width, banned)
                # A heavy user may have seen nearly all that FAISS gives.
                exact &= own[0][:, -1].isinf().numpy()
            for chosen, is_popular in ((exact, False), (popular, True)):
                if chosen.any():
                    vectors = np.ones((chosen.sum(), 1), np.float32) if is_popular else queries[chosen]
                    kept = chosen[banned[0]]
                    renumbered = ((np.cumsum(chosen) - 1)[banned[0][kept]], banned[1][kept])
                    mask = torch.from_numpy(chosen)
                    own[0][mask], own[1][mask] = top_exactly(vectors, self._items(part, is_popular), width, renumbered)
            scores, places = torch.cat([scores, own[0]], 1), torch.cat([places, own[1] + start], 1)
            if scores.shape[1] > width:
                scores, best = scores.topk(min(top, scores.shape[1]))
                places = places.gather(1, best)

        which, ranks = np.nonzero(np.isfinite(scores.numpy()))
        return SearchResults(
            which, ranks + 1, self._ids(places.numpy()[which, ranks], starts), scores.numpy()[which, ranks]
        )

    def _items(self, part: ItemShard, is_popular: bool) -> Tensor:
        if (part.number, is_popular) not in self._on_device:
            # The pages are only ever read.
            with warnings.catch_warnings(action="ignore", category=UserWarning):
                items = torch.from_numpy(part.shares[:, None] if is_popular else part.vectors)
            self._on_device[part.number, is_popular] = items.to(self._device)
        return self._on_device[part.number, is_popular]

    def _ids(self, places: np.ndarray, starts: np.ndarray) -> pa.Array:
        owners = np.searchsorted(starts, places, side="right") - 1
        ids = [part.ids.take(places[owners == own] - starts[own]) for own, part in enumerate(self.parts)]
        return pa.concat_arrays(ids).take(np.argsort(np.argsort(owners, kind="stable")))


@torch.inference_mode()
def top_exactly(
    queries: np.ndarray, items: Tensor, top: int, banned: tuple[np.ndarray, np.ndarray]
) -> tuple[Tensor, Tensor]:
    """[B, D], [M, D] -> scores and places, [B, K]. `banned` are pairs of a query and an item, by rising query.

    Sorting is what costs, so items are put in groups, and only the K groups with the greatest maxima are searched.
    """
    size, device = len(items), items.device
    groups = size // _GROUP if size > 4 * top * _GROUP else 0
    step = max(_SCORES_AT_ONCE[device.type] // size, 1)
    vectors, (rows, columns) = (
        torch.from_numpy(queries).to(device),
        (torch.from_numpy(own).to(device) for own in banned),
    )
    buffer = torch.empty(min(step, len(queries)), size, device=device)
    members, rest = torch.arange(_GROUP, device=device) * groups, torch.arange(groups * _GROUP, size, device=device)
    results = []
    for start in range(0, len(queries), step):
        block = vectors[start : start + step]
        scores = torch.mm(block, items.T, out=buffer[: len(block)])
        own = slice(*np.searchsorted(banned[0], [start, start + step]))
        scores[rows[own] - start, columns[own]] = -torch.inf
        if groups:
            best = scores[:, : groups * _GROUP].unflatten(1, (_GROUP, groups)).amax(1).topk(top, sorted=False).indices
            places = torch.cat([(best[:, :, None] + members).flatten(1), rest.expand(len(block), -1)], dim=1)
            values, chosen = scores.gather(1, places).topk(top)
            results.append((values, places.gather(1, chosen)))
        else:
            results.append(scores.topk(top))
    return torch.cat([own[0] for own in results]).cpu(), torch.cat([own[1] for own in results]).cpu()
