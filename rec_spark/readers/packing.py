"""Pack several numbers into each cell of a binary column, since Petastorm refuses lists of unequal length."""

import numpy as np
import pyarrow as pa

from rec_spark.features.keys import offsets_of


def pack(values: np.ndarray, lengths: np.ndarray) -> pa.BinaryArray:
    """Return a cell for each of `lengths`, which holds the bytes of that many consecutive values."""
    offsets = pa.array(np.concatenate([[0], np.cumsum(lengths, dtype=np.int64) * values.itemsize]), pa.int32())
    return pa.Array.from_buffers(pa.binary(), len(lengths), [None, offsets.buffers()[1], pa.py_buffer(values)])


def unpack(values: np.ndarray | pa.Array, dtype: str) -> np.ndarray:
    """Return all the numbers of a column, packed or not, as a flat array."""
    if isinstance(values, np.ndarray):
        return values
    if not pa.types.is_binary(values.type):
        return values.to_numpy()
    offsets = offsets_of(values)
    return np.frombuffer(values.buffers()[2][int(offsets[0]) : int(offsets[-1])], dtype)
