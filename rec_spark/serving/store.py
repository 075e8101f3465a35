"""Embedding tables for inference: memory-mapped tiles, with the most frequent rows cached on the device."""

import mmap
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from numpy.lib import format as npy
from torch import Tensor

from rec_spark.bundle.manifest import Tile
from rec_spark.config.train import ExportType
from rec_spark.models.network import Table
from rec_spark.serving.devices import to_device

_ROWS_PER_COPY = 100_000


def _memory_map(path: Path) -> np.ndarray:
    """Map a `.npy` file's array into pages that all the host's processes share."""
    with path.open("rb") as file:
        npy.read_magic(file)
        shape, _, dtype = npy.read_array_header_1_0(file)
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(shape, dtype, pages, file.tell())


class StoredTable:
    """An embedding table in memory-mapped tiles."""

    def __init__(self, folder: Path, table: Table, tiles: Sequence[Tile], kind: ExportType) -> None:
        self.rows, self.width = table.rows, table.width
        self._tiles: list[tuple[Tile, np.ndarray, np.ndarray | None]] = []
        for tile in tiles:
            values = _memory_map(folder / tile.file(table.name))
            scales = _memory_map(folder / tile.file(table.name, "scales")) if kind == "int8" else None
            self._tiles.append((tile, values, scales))

    def gather(self, ids: np.ndarray) -> np.ndarray:
        """Read the rows of some ids: [K] -> float32 [K, D]."""
        if len(self._tiles) == 1:
            _, values, scales = self._tiles[0]
            return _decode(values, scales, ids)
        rows = np.empty((len(ids), self.width), np.float32)
        for tile, values, scales in self._tiles:
            inside = np.flatnonzero((ids >= tile.row) & (ids < tile.row + tile.rows))
            rows[inside, tile.column : tile.column + tile.width] = _decode(values, scales, ids[inside] - tile.row)
        return rows


def _decode(values: np.ndarray, scales: np.ndarray | None, ids: np.ndarray) -> np.ndarray:
    """Read a tile's rows as float32. `scales` holds the scale and the offset of each row of an int8 tile."""
    rows = values.take(ids, axis=0).astype(np.float32, copy=False)
    if scales is not None:
        scale_and_offset = scales.take(ids, axis=0)
        rows *= scale_and_offset[:, :1]
        rows += scale_and_offset[:, 1:]
    return rows


class TieredTable:
    """A stored table whose first rows are cached on a device. Ids are numbered by frequency, so those rows are hot."""

    def __init__(self, stored: StoredTable, device: torch.device, *, cache_share: float) -> None:
        self._stored = stored
        self._device = device
        self._cached_rows = int(np.ceil(stored.rows * cache_share))
        self._cache = torch.empty(self._cached_rows, stored.width, device=device)
        for start in range(0, self._cached_rows, _ROWS_PER_COPY):
            stop = min(start + _ROWS_PER_COPY, self._cached_rows)
            self._cache[start:stop] = self._to_device(stored.gather(np.arange(start, stop)))

    def look_up(self, ids: np.ndarray, lengths: np.ndarray | None) -> Tensor:
        """Return each row's embedding, [B, D]. With `lengths`, a row has that many ids, which are mean-pooled."""
        rows = self._rows(ids)
        if lengths is None:
            return rows
        return torch.segment_reduce(rows, "mean", lengths=self._to_device(lengths), unsafe=True)

    def _rows(self, ids: np.ndarray) -> Tensor:
        if not self._cached_rows:
            return self._to_device(self._stored.gather(ids))
        # Cache misses are found on the host, which avoids a synchronization with the device.
        misses = np.flatnonzero(ids >= self._cached_rows)
        rows = self._cache.index_select(0, self._to_device(np.minimum(ids, self._cached_rows - 1)))
        return rows.index_copy_(0, self._to_device(misses), self._to_device(self._stored.gather(ids[misses])))

    def _to_device(self, array: np.ndarray) -> Tensor:
        return to_device(array, self._device)
