"""Approximate search with a FAISS inverted file (IVF) index for each shard of a catalogue."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rec_spark import storage
from rec_spark.serving.items import ExcludedPairs, FaissIndex, ItemShard, shard_file_name
from rec_spark.serving.rules import Offsets

# FAISS is asked for this many more items than are wanted, to make up for the seen ones that are then removed.
_EXTRA_RESULTS = 50


def dimension_weights(queries: np.ndarray) -> np.ndarray:
    """Return how much each dimension of an item counts in these queries' scores: [B, D] -> [D].

    The bias counts by far the most. The median is a floor, so that an index built for a few queries also serves others.
    """
    squares = np.square(queries).mean(axis=0)
    return np.sqrt(squares + np.median(squares) + 1e-12)


def write_index(shard: ItemShard, folder: str, weights: np.ndarray) -> None:
    """Build and store a shard's index. Items are centred and weighted first, so they cluster by what moves scores."""
    import faiss

    width = shard.vectors.shape[1]
    list_count = max(int(shard.size**0.5), 1)
    centre = shard.vectors.mean(axis=0)
    vectors = (shard.vectors - centre) * weights
    quantizer = faiss.IndexFlatL2(width)
    index = faiss.IndexIVFFlat(quantizer, width, list_count, faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid = 1
    index.cp.max_points_per_centroid = 100
    index.cp.spherical = False
    index.train(vectors)
    index.add(vectors)
    # A query probes the inverted lists whose centroids it scores highest, which need not be the nearest ones.
    quantizer.metric_type = faiss.METRIC_INNER_PRODUCT
    with storage.atomic_write(storage.join(folder, shard_file_name(shard.number, "scaling.npy"))) as file:
        np.save(file, np.array([centre, weights], np.float32))
    with storage.atomic_write(storage.join(folder, shard_file_name(shard.number, "faiss"))) as file:
        file.write(faiss.serialize_index(index).tobytes())


@lru_cache(maxsize=4096)
def _load_index(folder: str, shard_number: int) -> tuple[Any, np.ndarray]:
    """Return a shard's memory-mapped index, and the centre and the weights that it was built with, as [2, D]."""
    import faiss

    local_folder = storage.local_copy(folder)
    index_path = local_folder / shard_file_name(shard_number, "faiss")
    index = faiss.read_index(str(index_path), faiss.IO_FLAG_MMAP | faiss.IO_FLAG_READ_ONLY)
    return index, np.load(local_folder / shard_file_name(shard_number, "scaling.npy"))


def approximate_top_k(
    settings: FaissIndex,
    shard: ItemShard,
    queries: np.ndarray,
    top: int,
    excluded: ExcludedPairs,
    offsets: Offsets | None = None,
) -> tuple[Tensor, Tensor]:
    """Return the scores and the positions of each query's best items, [B, K]. A missing result scores -inf."""
    index, (centre, weights) = _load_index(settings.folder, shard.number)
    index.nprobe = settings.probes
    requested = top + _EXTRA_RESULTS if len(excluded.queries) or offsets else top
    scores, positions = index.search(queries / weights, requested)
    # Each pair of a query and an item is numbered, so that one `isin` finds the excluded ones.
    result_pairs = np.arange(len(queries))[:, None] * index.ntotal + positions
    excluded_pairs = excluded.queries * index.ntotal + excluded.items
    scores = np.where((positions < 0) | np.isin(result_pairs, excluded_pairs), -np.inf, scores)
    if offsets:
        scores += np.stack([offsets(row)[found] for row, found in enumerate(positions)])
    top_scores, best = torch.from_numpy(scores + (queries @ centre)[:, None]).topk(top)
    return top_scores, torch.from_numpy(positions).gather(1, best)
