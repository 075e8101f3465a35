"""Embedding tables for inference: memory-mapped tiles, with the most frequent rows also kept on the device."""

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

_ROWS_PER_COPY = 100_000


def _mapped(path: Path) -> np.ndarray:
    """A `.npy` file's array, in pages that all the host's processes share."""
    with path.open("rb") as file:
        npy.read_magic(file)
        shape, _, kind = npy.read_array_header_1_0(file)
        pages = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
        return np.ndarray(shape, kind, pages, file.tell())


class StoredTable:
    """One table on disk."""

    def __init__(self, folder: Path, table: Table, tiles: Sequence[Tile], kind: ExportType) -> None:
        self.rows, self.width = table.rows, table.width
        self._tiles = [
            (
                tile,
                _mapped(folder / tile.file(table.name)),
                _mapped(folder / tile.file(table.name, "scales")) if kind == "int8" else None,
            )
            for tile in tiles
        ]

    def gather(self, ids: np.ndarray) -> np.ndarray:
        """[K] -> float32 [K, D]."""
        if len(self._tiles) == 1:
            return _decode(*self._tiles[0][1:], ids)
        rows = np.empty((len(ids), self.width), np.float32)
        for tile, values, scales in self._tiles:
            inside = np.flatnonzero((ids >= tile.row) & (ids < tile.row + tile.rows))
            rows[inside, tile.column : tile.column + tile.width] = _decode(values, scales, ids[inside] - tile.row)
        return rows


def _decode(values: np.ndarray, scales: np.ndarray | None, ids: np.ndarray) -> np.ndarray:
    rows = values.take(ids, axis=0).astype(np.float32, copy=False)
    if scales is not None:
        scale_and_offset = scales.take(ids, axis=0)
        rows *= scale_and_offset[:, :1]
        rows += scale_and_offset[:, 1:]
    return rows


class TieredTable:
    """A stored table whose first rows are cached on a device. Ids are numbered by falling count, so those are hot."""

    def __init__(self, stored: StoredTable, device: torch.device, *, cache_share: float) -> None:
        self._stored, self._device = stored, device
        self._cached = int(np.ceil(stored.rows * cache_share))
        self._cache = torch.empty(self._cached, stored.width, device=device)
        for start in range(0, self._cached, _ROWS_PER_COPY):
            stop = min(start + _ROWS_PER_COPY, self._cached)
            self._cache[start:stop] = self._tensor(stored.gather(np.arange(start, stop)))

    def look_up(self, ids: np.ndarray, lengths: np.ndarray | None) -> Tensor:
        """Each row's embedding, [B, D]: the mean of its ids' where it has `lengths` of them."""
        rows = self._rows(ids)
        if lengths is None:
            return rows
        return torch.segment_reduce(rows, "mean", lengths=self._tensor(lengths), unsafe=True)

    def _rows(self, ids: np.ndarray) -> Tensor:
        if not self._cached:
            return self._tensor(self._stored.gather(ids))
        # The host knows which ids miss, so the device is never asked.
        missed = np.flatnonzero(ids >= self._cached)
        rows = self._cache.index_select(0, self._tensor(np.minimum(ids, self._cached - 1)))
        return rows.index_copy_(0, self._tensor(missed), self._tensor(self._stored.gather(ids[missed])))

    def _tensor(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)
