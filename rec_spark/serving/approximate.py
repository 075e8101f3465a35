"""FAISS's inverted lists over one part of a catalogue."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rec_spark import storage
from rec_spark.serving.items import FaissIndex, ItemShard, part_name

# FAISS is asked for this many more items than are wanted, to leave room for seen ones.
_SPARE = 50


def weights_in(queries: np.ndarray) -> np.ndarray:
    """[B, D] -> [D]: how much each number of an item counts in these queries' scores. The bias counts by far the most.

    The median is a floor, so that an index which is built for a few queries also serves others.
    """
    squares = np.square(queries).mean(axis=0)
    return np.sqrt(squares + np.median(squares) + 1e-12)


def write_index(part: ItemShard, folder: str, weights: np.ndarray) -> None:
    """Items are clustered by what moves their scores: by their weighted distance from the centre of them all."""
    import faiss

    width, lists = part.vectors.shape[1], max(int(part.size**0.5), 1)
    centre, centroids = part.vectors.mean(axis=0), faiss.IndexFlatL2(width)
    vectors = (part.vectors - centre) * weights
    index = faiss.IndexIVFFlat(centroids, width, lists, faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid, index.cp.max_points_per_centroid, index.cp.spherical = 1, 100, False
    index.train(vectors)
    index.add(vectors)
    # A query probes the lists whose centroids it scores best, which need not be the nearest.
    centroids.metric_type = faiss.METRIC_INNER_PRODUCT
    with storage.replacing(storage.join(folder, part_name(part.number, "scaling.npy"))) as file:
        np.save(file, np.array([centre, weights], np.float32))
    with storage.replacing(storage.join(folder, part_name(part.number, "faiss"))) as file:
        file.write(faiss.serialize_index(index).tobytes())


@lru_cache(maxsize=4096)
def _index(folder: str, number: int) -> tuple[Any, np.ndarray]:
    import faiss

    local = storage.local_copy(folder)
    index = faiss.read_index(str(local / part_name(number, "faiss")), faiss.IO_FLAG_MMAP | faiss.IO_FLAG_READ_ONLY)
    return index, np.load(local / part_name(number, "scaling.npy"))


def probe(
    settings: FaissIndex, part: ItemShard, queries: np.ndarray, top: int, banned: tuple[np.ndarray, np.ndarray]
) -> tuple[Tensor, Tensor]:
    """Scores and places, [B, K], without the `banned` pairs of a query and an item. What is not found scores -inf."""
    index, (centre, weights) = _index(settings.folder, part.number)
    index.nprobe = settings.probes
    scores, places = index.search(queries / weights, top + _SPARE * bool(len(banned[0])))
    pairs = np.arange(len(queries))[:, None] * index.ntotal + places
    scores = np.where((places < 0) | np.isin(pairs, banned[0] * index.ntotal + banned[1]), -np.inf, scores)
    values, chosen = torch.from_numpy(scores + (queries @ centre)[:, None]).topk(top)
    return values, torch.from_numpy(places).gather(1, chosen)
