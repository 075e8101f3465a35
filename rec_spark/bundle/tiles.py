"""Store an embedding table as tiles in `.npy` files. Each rank writes the tiles that it holds, and none are merged."""

import io
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy

from rec_spark import storage
from rec_spark.bundle.manifest import DENSE, MANIFEST, Tile, Weights, table_shape
from rec_spark.bundle.tensors import read_tensors
from rec_spark.config.train import ExportType
from rec_spark.errors import RecSparkError

# A tile is written and read in chunks of this many numbers, which bounds the memory used.
_NUMBERS_PER_CHUNK = 4_000_000
_MAX_HEADER_BYTES = 256


def _row_chunks(start: int, stop: int, width: int) -> Iterator[slice]:
    step = max(_NUMBERS_PER_CHUNK // width, 1)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def _create_npy(path: str, shape: tuple[int, ...], dtype: str) -> IO[bytes]:
    """Open a `.npy` file and write its header. The caller appends the rows."""
    file = storage.open_file(path, "wb")
    npy.write_array_header_1_0(file, {"descr": np.dtype(dtype).str, "fortran_order": False, "shape": shape})
    return file


def write_tile(
    folder: str, table: str, tile: Tile, values: torch.Tensor, *, content: str = "weights", kind: ExportType = "float32"
) -> None:
    """Store `values`, [rows, width]. With int8, each row is quantized, and a second file has its scale and offset."""
    shape = tuple(values.shape)
    dtype = "uint8" if kind == "int8" else kind
    with ExitStack() as stack:
        file = stack.enter_context(_create_npy(storage.join(folder, tile.file(table, content)), shape, dtype))
        if kind == "int8":
            scales_path = storage.join(folder, tile.file(table, "scales"))
            scales_file = stack.enter_context(_create_npy(scales_path, (shape[0], 2), "float32"))
        for rows in _row_chunks(0, tile.rows, tile.width):
            chunk = values[rows].detach()
            if kind == "int8":
                low, high = chunk.aminmax(dim=1, keepdim=True)
                scale = ((high - low) / 255).clamp(min=1e-30)
                scales_file.write(torch.cat([scale, low], dim=1).cpu().numpy().tobytes())
                chunk = ((chunk - low) / scale).round()
            numbers = np.ascontiguousarray(chunk.cpu().numpy(), dtype)
            if not np.isfinite(numbers).all():
                raise RecSparkError(f"{table} has {content} that are not finite in {kind}. Lower the learning rates.")
            file.write(numbers.data.cast("B"))


def read_into(
    target: torch.Tensor, region: Tile, folder: str, table: str, tiles: Sequence[Tile], *, content: str = "weights"
) -> None:
    """Fill `target`, which holds `region` of its table, from tiles that any sharding plan may have written.

    Row-wise Adagrad keeps one number for each row of a tile: the mean, over its columns, of the summed squared
    gradients. A target of that shape gets the mean of the tiles that it spans, weighted by their columns.
    """
    is_row_wise = target.shape[1] != region.width
    if is_row_wise:
        target.zero_()
    for tile in tiles:
        # These are the edges of the overlap of the tile and the region, in the table's coordinates.
        top = max(tile.row, region.row)
        bottom = min(tile.row + tile.rows, region.row + region.rows)
        left = max(tile.column, region.column)
        right = min(tile.column + tile.width, region.column + region.width)
        if left >= right or top >= bottom:
            continue
        file = _NpyFile(storage.join(folder, tile.file(table, content)))
        scales_file = _NpyFile(storage.join(folder, tile.file(table, "scales"))) if file.dtype == np.uint8 else None
        for rows in _row_chunks(top, bottom, tile.width):
            tile_rows = slice(rows.start - tile.row, rows.stop - tile.row)
            numbers = file.read(tile_rows)
            if scales_file:
                scale_and_offset = scales_file.read(tile_rows)
                numbers = numbers * scale_and_offset[:, :1] + scale_and_offset[:, 1:]
            chunk = torch.from_numpy(numbers).to(target)
            # A tile with one number for each row is broadcast over the columns instead.
            if chunk.shape[1] > 1:
                chunk = chunk[:, left - tile.column : right - tile.column]
            target_rows = target[rows.start - region.row : rows.stop - region.row]
            if is_row_wise:
                target_rows += chunk.mean(1, keepdim=True) * ((right - left) / region.width)
            else:
                target_rows[:, left - region.column : right - region.column] = chunk


def whole_weights(folder: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """Read a small model's dense weights and its embedding tables, each put together from its tiles."""
    folder = os.fspath(folder)
    weights = read_tensors(storage.join(folder, DENSE))
    for name, tiles in Weights.read(storage.join(folder, MANIFEST)).tables.items():
        row_count, width = table_shape(tiles)
        weights[name] = torch.full((row_count, width), torch.nan)
        read_into(weights[name], Tile(row=0, column=0, rows=row_count, width=width), folder, name, tiles)
    return weights


class _NpyFile:
    """Reads ranges of a matrix's rows, and fetches no other bytes but its header."""

    def __init__(self, path: str) -> None:
        self._path = path
        header = io.BytesIO(storage.read_range(path, 0, _MAX_HEADER_BYTES))
        npy.read_magic(header)
        (_, self._width), _, self.dtype = npy.read_array_header_1_0(header)
        self.data_start = header.tell()

    def read(self, rows: slice) -> np.ndarray:
        start, stop = (self.data_start + row * self._width * self.dtype.itemsize for row in (rows.start, rows.stop))
        # A bytearray makes the array writable, which torch expects.
        data = bytearray(storage.read_range(self._path, start, stop))
        return np.frombuffer(data, self.dtype).reshape(-1, self._width)


def zero_rows(folder: str, table: str, tiles: Sequence[Tile], rows: np.ndarray) -> None:
    """Overwrite some rows of a stored table with zeros, in its weights, its scales and its accumulators."""
    for tile in tiles:
        inside = rows[(rows >= tile.row) & (rows < tile.row + tile.rows)] - tile.row
        paths = [storage.join(folder, tile.file(table, content)) for content in ("weights", "scales", "accumulator")]
        for path in filter(storage.exists, paths if len(inside) else ()):
            original = _NpyFile(path)
            with storage.atomic_write(path) as file:
                file.write(storage.read_range(path, 0, original.data_start))
                for chunk in _row_chunks(0, tile.rows, tile.width):
                    numbers = original.read(chunk)
                    numbers[inside[(inside >= chunk.start) & (inside < chunk.stop)] - chunk.start] = 0
                    file.write(numbers.tobytes())
