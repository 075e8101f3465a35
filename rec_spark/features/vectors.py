"""Frozen vectors. Each distinct one is stored once, and an encoded row holds only its index."""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.errors import RecSparkError
from rec_spark.features.fitted import IdFeature
from rec_spark.features.hashing import hash_keys, mix
from rec_spark.features.keyed_store import KeyedRows
from rec_spark.features.keys import id_text
from rec_spark.features.lists import is_list
from rec_spark.features.vocabulary import FIRST_INDEX, NULL_INDEX, UNKNOWN_INDEX


def shard_file_name(position: int, number: int) -> str:
    return f"vectors{position}-{number:05}.arrow"


def encoder_folder_name(position: int) -> str:
    return f"encoder{position}"


def as_matrix(values: pa.Array, feature: IdFeature) -> np.ndarray:
    """Return a column of arrays as [rows, length], with zeros for a null."""
    matrix = np.zeros((len(values), feature.length), np.float32)
    if values.null_count == len(values):
        return matrix
    try:
        if not is_list(values.type) or (pc.list_value_length(values).drop_null().to_numpy() != feature.length).any():
            raise ValueError
        numbers = values.flatten().cast(pa.float32(), safe=False).to_numpy(zero_copy_only=False)
        if not np.isfinite(numbers).all():
            raise ValueError
    except (ValueError, pa.ArrowException):
        raise RecSparkError(f"{feature.name} must hold null, or a list of {feature.length} finite numbers.") from None
    matrix[values.is_valid().to_numpy(zero_copy_only=False)] = numbers.reshape(-1, feature.length)
    return matrix


def content_hashes(values: pa.Array, feature: IdFeature) -> tuple[np.ndarray, np.ndarray]:
    """Return a hash of each row's text or vector, and whether the row has one."""
    if feature.pretrained:
        texts = id_text(values, feature.name)
        return hash_keys(texts.fill_null(""), np.uint64(0)), texts.is_valid().to_numpy(zero_copy_only=False)
    multipliers = mix(np.arange(1, feature.length + 1, dtype=np.uint64)) | np.uint64(1)
    hashes = mix(as_matrix(values, feature).view(np.uint32) @ multipliers) >> np.uint64(1)
    return hashes.astype(np.int64), values.is_valid().to_numpy(zero_copy_only=False)


class VectorStore:
    """The vectors of the feature at `position`. An index counts through the shards, in order."""

    def __init__(self, folder: Path, position: int, feature: IdFeature) -> None:
        self._feature = feature
        self._shards = [KeyedRows(folder / shard_file_name(position, number)) for number in feature.parts]
        self._starts = FIRST_INDEX + np.cumsum([0, *(shard.size for shard in self._shards)])

    def indices(self, values: pa.Array) -> np.ndarray:
        hashes, is_valid = content_hashes(values, self._feature)
        indices = np.full(len(values), UNKNOWN_INDEX, np.int32)
        for shard, start in zip(self._shards, self._starts, strict=False):
            rows, positions = shard.find(hashes)
            indices[rows] = start + positions
        return np.where(is_valid, indices, NULL_INDEX).astype(np.int32)

    def gather(self, indices: np.ndarray) -> np.ndarray:
        """Return [rows, length], with zeros for the null and the unknown index."""
        vectors = np.zeros((len(indices), self._feature.length), np.float32)
        for shard, start in zip(self._shards, self._starts, strict=False):
            rows = np.flatnonzero((indices >= start) & (indices < start + shard.size))
            vectors[rows] = shard.vectors[indices[rows] - start]
        return vectors
