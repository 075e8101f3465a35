"""Store an embedding table as tiles in `.npy` files. Each rank writes the tiles that it holds, and none are merged."""

import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from typing import IO

import numpy as np
import torch
from numpy.lib import format as npy

from rec_spark import storage
from rec_spark.bundle.manifest import Tile
from rec_spark.config.train import ExportType
from rec_spark.errors import RecSparkError

# A tile is written and read in chunks of this many numbers, which bounds the memory used.
_NUMBERS_PER_CHUNK = 4_000_000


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
        if left >= right:
            continue
        for rows in _row_chunks(top, bottom, tile.width):
            tile_rows = slice(rows.start - tile.row, rows.stop - tile.row)
            numbers = _read_rows(storage.join(folder, tile.file(table, content)), tile_rows)
            if numbers.dtype == np.uint8:
                scale_and_offset = _read_rows(storage.join(folder, tile.file(table, "scales")), tile_rows)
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


def _read_rows(path: str, rows: slice) -> np.ndarray:
    with storage.open_file(path) as file:
        npy.read_magic(file)
        (_, width), _, dtype = npy.read_array_header_1_0(file)
        bytes_per_row = width * dtype.itemsize
        file.seek(rows.start * bytes_per_row, os.SEEK_CUR)
        # A bytearray makes the array writable, which torch expects.
        data = bytearray(file.read((rows.stop - rows.start) * bytes_per_row))
    return np.frombuffer(data, dtype).reshape(-1, width)
