"""Vectorized hashes of Arrow strings. Stored vocabularies depend on them, so they can never change."""

import hashlib
from functools import cache

import numpy as np
import pyarrow as pa

from rec_spark.features.keys import offsets_of

HASH_BITS = 63
_GOLDEN_RATIO = np.uint64(0x9E3779B97F4A7C15)
_ROOT_OF_TWO = np.uint64(0x6A09E667F3BCC909)
# The mask at index n keeps the n low bytes of a word.
_LOW_BYTE_MASKS = np.array([(1 << 8 * count) - 1 for count in range(9)], np.uint64)


@cache
def salt_of(feature: str) -> np.uint64:
    return np.uint64(int.from_bytes(hashlib.sha256(feature.encode()).digest()[:8], "little"))


def hash_keys(keys: pa.StringArray, salts: np.ndarray | np.uint64) -> np.ndarray:
    """Hash each key's bytes and its feature's salt to a non-negative int64. No key may be null."""
    hashes = mix(_folded(keys, _GOLDEN_RATIO) + salts)
    return (hashes >> np.uint64(64 - HASH_BITS)).astype(np.int64)


def digests_of(keys: pa.StringArray) -> np.ndarray:
    """Return the int64 that is stored in place of each key. It is independent of the key's hash. No key may be null."""
    folded = _folded(keys, _ROOT_OF_TWO)
    # Each step of `mix` can be undone, but this sum cannot.
    return (mix(folded) + folded).view(np.int64)


def _folded(keys: pa.StringArray, step: np.uint64) -> np.ndarray:
    """Fold each key's bytes into a uint64. Keys that collide with one `step` need not collide with another."""
    if len(keys) == 0:
        return np.empty(0, np.uint64)
    offsets = offsets_of(keys).astype(np.int64)
    lengths = np.diff(offsets)
    size = int(offsets[-1] - offsets[0])
    padded = np.zeros(size + 8, np.uint8)
    padded[:size] = np.frombuffer(keys.buffers()[2], np.uint8, size, int(offsets[0]))
    # With a stride of one byte, this view reads the 8-byte word that starts at any byte.
    word_at_byte: np.ndarray = np.ndarray((size + 1,), "<u8", padded.data, strides=(1,))

    # Every key is cut into 8-byte words, which are mixed with their positions in the key and summed.
    word_counts = np.maximum((lengths + 7) // 8, 1)
    first_words = np.cumsum(word_counts) - word_counts
    word_positions = np.arange(word_counts.sum()) - np.repeat(first_words, word_counts)
    words = word_at_byte[np.repeat(offsets[:-1] - offsets[0], word_counts) + 8 * word_positions]
    words &= _LOW_BYTE_MASKS[np.minimum(np.repeat(lengths, word_counts) - 8 * word_positions, 8)]
    sums = np.add.reduceat(mix(words ^ mix((word_positions + 1).astype(np.uint64) * step)), first_words)
    return sums + lengths.astype(np.uint64) * step


def mix(values: np.ndarray) -> np.ndarray:
    """Apply SplitMix64's finalizer, which is a bijection that scrambles 64-bit integers."""
    values = (values ^ (values >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    values = (values ^ (values >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return values ^ (values >> np.uint64(31))
