"""Spark's `xxhash64` in NumPy, so that a task gives a row the very hashes that Spark gives it."""

import numpy as np
import pyarrow as pa

from rec_spark.features.keys import offsets_of

_P1, _P2, _P3, _P4, _P5 = map(
    np.uint64, (0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9, 0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5)
)
_SPARKS_SEED = 42


def xxhash64(*columns: pa.StringArray | np.ndarray | str | int) -> np.ndarray:
    """Hash text, int32, int64 and float32 columns with no nulls. A `str` or an `int` is a literal."""
    row_count = next(len(values) for values in columns if not isinstance(values, str | int))
    hashes = np.full(row_count, _SPARKS_SEED, np.uint64)
    for values in columns if row_count else ():
        if isinstance(values, str):
            values = pa.repeat(values, row_count)
        elif isinstance(values, int):
            values = np.full(row_count, values, np.int32 if -(2**31) <= values < 2**31 else np.int64)
        hashes = _avalanche(_of_numbers(values, hashes) if isinstance(values, np.ndarray) else _of_text(values, hashes))
    return hashes.view(np.int64)


def _of_numbers(values: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    start = seeds + (_P5 + np.uint64(values.itemsize))
    if values.dtype == np.float32:
        # Spark hashes one of the two zeros, and one of all the NaNs.
        values = np.where(np.isnan(values), np.float32(np.nan), values + np.float32(0))
    if values.itemsize == 4:
        return _with_half_word(start, values.view(np.uint32).astype(np.uint64))
    return _with_word(start, values.view(np.uint64))


def _of_text(values: pa.StringArray, seeds: np.ndarray) -> np.ndarray:
    offsets = offsets_of(values).astype(np.int64)
    size = int(offsets[-1] - offsets[0])
    content = np.zeros(size + 8, np.uint8)
    if size:
        content[:size] = np.frombuffer(values.buffers()[2], np.uint8, size, int(offsets[0]))
    # With a stride of one byte, this view reads the word that starts at any byte.
    word_at: np.ndarray = np.ndarray((size + 1,), "<u8", content.data, strides=(1,))
    positions, lengths = offsets[:-1] - offsets[0], np.diff(offsets)
    hashes = seeds + _P5
    if len(long_rows := np.flatnonzero(lengths >= 32)):
        hashes[long_rows] = _of_stripes(word_at, positions[long_rows], lengths[long_rows] // 32, seeds[long_rows])
        positions += lengths & ~31
    hashes += lengths.view(np.uint64)
    remaining = lengths & 31
    for step_size, step in ((8, _with_word), (4, _with_half_word), (1, _with_byte)):
        mask = np.uint64(2 ** (8 * step_size) - 1)
        while (has_more := remaining >= step_size).any():
            hashes = np.where(has_more, step(hashes, word_at[positions] & mask), hashes)
            taken = has_more * step_size
            positions += taken
            remaining -= taken
    return hashes


def _of_stripes(word_at: np.ndarray, positions: np.ndarray, counts: np.ndarray, seeds: np.ndarray) -> np.ndarray:
    """Hash the whole stripes of 32 bytes, which four accumulators take a word each of."""
    lanes = np.stack([seeds + _P1 + _P2, seeds + _P2, seeds, seeds - _P1])
    rows = np.arange(len(seeds))
    for stripe in range(counts.max()):
        rows = rows[counts[rows] > stripe]
        words = word_at[positions[rows] + 32 * stripe + 8 * np.arange(4)[:, None]]
        lanes[:, rows] = _rotated(lanes[:, rows] + words * _P2, 31) * _P1
    hashes = _rotated(lanes[0], 1) + _rotated(lanes[1], 7) + _rotated(lanes[2], 12) + _rotated(lanes[3], 18)
    for lane in lanes:
        hashes = (hashes ^ _rotated(lane * _P2, 31) * _P1) * _P1 + _P4
    return hashes


def _with_word(hashes: np.ndarray, words: np.ndarray) -> np.ndarray:
    return _rotated(hashes ^ _rotated(words * _P2, 31) * _P1, 27) * _P1 + _P4


def _with_half_word(hashes: np.ndarray, halves: np.ndarray) -> np.ndarray:
    return _rotated(hashes ^ halves * _P1, 23) * _P2 + _P3


def _with_byte(hashes: np.ndarray, values: np.ndarray) -> np.ndarray:
    return _rotated(hashes ^ values * _P5, 11) * _P1


def _avalanche(hashes: np.ndarray) -> np.ndarray:
    hashes ^= hashes >> np.uint64(33)
    hashes *= _P2
    hashes ^= hashes >> np.uint64(29)
    hashes *= _P3
    hashes ^= hashes >> np.uint64(32)
    return hashes


def _rotated(values: np.ndarray, bits: int) -> np.ndarray:
    rotated = values << np.uint64(bits)
    rotated |= values >> np.uint64(64 - bits)
    return rotated
