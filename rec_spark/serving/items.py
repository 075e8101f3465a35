"""A catalogue as vectors, in memory-mapped parts that a host's processes share."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pyarrow as pa

from rec_spark import storage
from rec_spark.features.hashing import hash_keys
from rec_spark.features.keys import id_text
from rec_spark.records import Document

FILE_NAME = "items.json"
ITEMS_PER_PART = 250_000


class Catalogue(Document):
    column: str
    """The name of the items' id."""
    id_type: str
    """Its type, in Spark's words."""
    parts: tuple[int, ...]
    size: int


def part_name(number: int, suffix: str = "arrow") -> str:
    return f"items-{number:05}.{suffix}"


def id_hashes(ids: pa.Array) -> np.ndarray:
    return hash_keys(id_text(ids, "An item").fill_null(""), np.uint64(0))


def write_part(folder: str, number: int, ids: pa.Array, shares: np.ndarray, vectors: np.ndarray) -> None:
    """`shares` are of the training rows. The items are sorted by their ids' hashes, which is how they are found."""
    hashes = id_hashes(ids)
    flat = pa.array(np.ascontiguousarray(vectors, np.float32).ravel())
    columns = [ids, hashes, shares.astype(np.float32), pa.FixedSizeListArray.from_arrays(flat, vectors.shape[1])]
    part = pa.record_batch(columns, ["id", "hash", "share", "vector"]).take(np.argsort(hashes))
    path = storage.join(folder, part_name(number))
    with storage.replacing(path) as file, pa.ipc.new_file(file, part.schema) as writer:
        writer.write_batch(part)


class ItemShard:
    def __init__(self, folder: Path, number: int) -> None:
        items = pa.ipc.open_file(pa.memory_map(str(folder / part_name(number)))).get_batch(0)
        self.number, self.size = number, items.num_rows
        self.ids: pa.Array = items["id"]
        self.shares: np.ndarray = items["share"].to_numpy()
        self.vectors: np.ndarray = items["vector"].values.to_numpy().reshape(self.size, -1)
        self._hashes: np.ndarray = items["hash"].to_numpy()

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Which of the hashes are of this part's items, and those items' places."""
        places = np.searchsorted(self._hashes, hashes)
        found = np.flatnonzero(self._hashes.take(places, mode="clip") == hashes)
        return found, places[found]


@dataclass(frozen=True)
class FaissIndex:
    """FAISS's inverted lists, one index for each part."""

    folder: str
    probes: int


@dataclass(frozen=True)
class SearchResults:
    """The results, flat, with each query's best first."""

    queries: np.ndarray
    ranks: np.ndarray
    ids: pa.Array
    scores: np.ndarray
