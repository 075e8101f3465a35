"""FAISS's inverted lists over one part of a catalogue."""

from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from rec_spark import storage
from rec_spark.serving.items import Approximate, Part, part_name

# FAISS is asked for this many more items than are wanted, to leave room for seen ones.
_SPARE = 50


def write_index(part: Part, folder: str) -> None:
    import faiss

    width, lists = part.vectors.shape[1], max(int(part.size**0.5), 1)
    index = faiss.IndexIVFFlat(faiss.IndexFlatIP(width), width, lists, faiss.METRIC_INNER_PRODUCT)
    index.cp.min_points_per_centroid, index.cp.max_points_per_centroid = 1, 100
    # What all the items have in common moves all of a query's scores alike, and would only crowd the clusters.
    centre = part.vectors.mean(axis=0)
    index.train(part.vectors - centre)
    index.add(part.vectors - centre)
    with storage.replacing(storage.join(folder, part_name(part.number, "centre.npy"))) as file:
        np.save(file, centre)
    with storage.replacing(storage.join(folder, part_name(part.number, "faiss"))) as file:
        file.write(faiss.serialize_index(index).tobytes())


@lru_cache(maxsize=4096)
def _index(folder: str, number: int) -> tuple[Any, np.ndarray]:
    import faiss

    local = storage.local_copy(folder)
    index = faiss.read_index(str(local / part_name(number, "faiss")), faiss.IO_FLAG_MMAP | faiss.IO_FLAG_READ_ONLY)
    return index, np.load(local / part_name(number, "centre.npy"))


def probe(
    settings: Approximate, part: Part, queries: np.ndarray, top: int, banned: tuple[np.ndarray, np.ndarray]
) -> tuple[Tensor, Tensor]:
    """Scores and places, [B, K], without the `banned` pairs of a query and an item. What is not found scores -inf."""
    index, centre = _index(settings.folder, part.number)
    index.nprobe = settings.probes
    scores, places = index.search(queries, top + _SPARE * bool(len(banned[0])))
    pairs = np.arange(len(queries))[:, None] * index.ntotal + places
    scores = np.where((places < 0) | np.isin(pairs, banned[0] * index.ntotal + banned[1]), -np.inf, scores)
    values, chosen = torch.from_numpy(scores + (queries @ centre)[:, None]).topk(top)
    return values, torch.from_numpy(places).gather(1, chosen)
