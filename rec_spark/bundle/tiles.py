"""A table as rectangles in `.npy` files. Each rank writes those that it holds, and nothing is merged."""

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

# Tiles pass through memory in pieces of this many numbers.
_PIECE = 4_000_000


def _pieces(start: int, stop: int, width: int) -> Iterator[slice]:
    step = max(_PIECE // width, 1)
    return (slice(first, min(first + step, stop)) for first in range(start, stop, step))


def _create(path: str, shape: tuple[int, ...], kind: str) -> IO[bytes]:
    file = storage.open_file(path, "wb")
    npy.write_array_header_1_0(file, {"descr": np.dtype(kind).str, "fortran_order": False, "shape": shape})
    return file


def write_tile(
    folder: str, table: str, tile: Tile, values: torch.Tensor, *, content: str = "weights", kind: ExportType = "float32"
) -> None:
    """Store `values`, [rows, width]. As int8, each row has its own scale and offset, in a second file."""
    shape = tuple(values.shape)
    with ExitStack() as stack:
        stored = "uint8" if kind == "int8" else kind
        file = stack.enter_context(_create(storage.join(folder, tile.file(table, content)), shape, stored))
        if kind == "int8":
            path = storage.join(folder, tile.file(table, "scales"))
            scales = stack.enter_context(_create(path, (shape[0], 2), "float32"))
        for rows in _pieces(0, tile.rows, tile.width):
            piece = values[rows].detach()
            if kind == "int8":
                low, high = piece.aminmax(dim=1, keepdim=True)
                scale = ((high - low) / 255).clamp(min=1e-30)
                scales.write(torch.cat([scale, low], dim=1).cpu().numpy().tobytes())
                piece = ((piece - low) / scale).round()
            numbers = np.ascontiguousarray(piece.cpu().numpy(), stored)
            if not np.isfinite(numbers).all():
                raise RecSparkError(f"{table} has {content} that are not finite in {kind}. Lower the learning rates.")
            file.write(numbers.data.cast("B"))


def read_into(
    target: torch.Tensor, place: Tile, folder: str, table: str, tiles: Sequence[Tile], *, content: str = "weights"
) -> None:
    """Fill `target`, which is `place` in its table, from tiles that any other plan may have written.

    Row-wise Adagrad keeps one number for each row of a tile: the mean, over its columns, of the summed squared
    gradients. A target of that shape gets the mean of the tiles that it spans, weighted by their columns.
    """
    one_per_row = target.shape[1] != place.width
    if one_per_row:
        target.zero_()
    for tile in tiles:
        top, bottom = max(tile.row, place.row), min(tile.row + tile.rows, place.row + place.rows)
        left, right = max(tile.column, place.column), min(tile.column + tile.width, place.column + place.width)
        for rows in _pieces(top, bottom, tile.width) if left < right else ():
            within = slice(rows.start - tile.row, rows.stop - tile.row)
            numbers = _read_rows(storage.join(folder, tile.file(table, content)), within)
            if numbers.dtype == np.uint8:
                scales = _read_rows(storage.join(folder, tile.file(table, "scales")), within)
                numbers = numbers * scales[:, :1] + scales[:, 1:]
            piece = torch.from_numpy(numbers).to(target)
            if piece.shape[1] > 1:
                piece = piece[:, left - tile.column : right - tile.column]
            own = target[rows.start - place.row : rows.stop - place.row]
            if one_per_row:
                own += piece.mean(1, keepdim=True) * ((right - left) / place.width)
            else:
                own[:, left - place.column : right - place.column] = piece


def _read_rows(path: str, rows: slice) -> np.ndarray:
    with storage.open_file(path) as file:
        npy.read_magic(file)
        (_, width), _, kind = npy.read_array_header_1_0(file)
        file.seek(rows.start * width * kind.itemsize, 1)
        return np.frombuffer(bytearray(file.read((rows.stop - rows.start) * width * kind.itemsize)), kind).reshape(
            -1, width
        )
