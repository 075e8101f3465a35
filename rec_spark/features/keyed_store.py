"""Arrow rows in memory-mapped files, found by a hash of their key. A host's processes share the pages."""

from pathlib import Path

import numpy as np
import pyarrow as pa

from rec_spark import storage


def write_keyed_rows(path: str, rows: pa.RecordBatch) -> None:
    """Write rows that have a column `hash`, sorted by it for binary search."""
    rows = rows.take(np.argsort(rows["hash"].to_numpy()))
    with storage.atomic_write(path) as file, pa.ipc.new_file(file, rows.schema) as writer:
        writer.write_batch(rows)


def vector_column(vectors: np.ndarray) -> pa.Array:
    flat_vectors = pa.array(np.ascontiguousarray(vectors, np.float32).ravel())
    return pa.FixedSizeListArray.from_arrays(flat_vectors, vectors.shape[1])


class KeyedRows:
    """One file, whose rows have a `hash` and a `vector`."""

    def __init__(self, path: Path) -> None:
        self.rows = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
        self.size: int = self.rows.num_rows
        self.vectors: np.ndarray = self.rows["vector"].values.to_numpy().reshape(self.size, -1)
        self._hashes: np.ndarray = self.rows["hash"].to_numpy()

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the hashes whose rows are in this file, and those rows' positions in it."""
        positions = np.searchsorted(self._hashes, hashes)
        matches = np.flatnonzero(self._hashes.take(positions, mode="clip") == hashes)
        return matches, positions[matches]
