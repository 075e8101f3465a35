"""The one encoder. Spark runs it to write the training table, and the served model runs it on each request."""

from functools import lru_cache

import numpy as np
import pyarrow as pa

from rec_spark import storage
from rec_spark.features import layout
from rec_spark.features.fitted import FILE_NAME, LARGEST_NUMBER, Columns, FittedFeatures, numbers
from rec_spark.features.hashing import hash_keys, salt_of
from rec_spark.features.layout import Encoded
from rec_spark.features.vocabulary import FIRST_INDEX, NULL_INDEX, Vocabulary


class Encoder:
    """Applies the fitted features in a folder to raw columns."""

    def __init__(self, folder: str) -> None:
        local = storage.local_copy(folder)
        self.features = FittedFeatures.read(str(local / FILE_NAME))
        self._vocabulary = Vocabulary(local, part_bits=self.features.part_bits, parts=self.features.parts)
        self._keyed = [(place, feature) for place, feature in enumerate(self.features.ids) if feature.kind != "buckets"]
        self._salts = np.array([salt_of(feature.shares or feature.name) for _, feature in self._keyed], np.uint64)
        self._buckets = np.array([feature.hashed * (feature.rows - FIRST_INDEX) for _, feature in self._keyed])
        # Each numeric setting as a column vector, to transform all the features at once.
        self._settings = {
            key: np.array([[getattr(feature, key)] for feature in self.features.numeric])
            for key in ("low", "high", "log", "fill", "mean", "deviation", "bound")
        }

    def encode(self, columns: Columns) -> Encoded:
        encoded = self._encode_ids(columns) if self._keyed else {}
        return encoded | self._encode_numbers(columns) if self.features.numeric else encoded

    def _encode_ids(self, columns: Columns) -> Encoded:
        encoded: Encoded = {}
        distinct, codes = [], []
        for place, feature in self._keyed:
            keys, lengths = feature.keys(columns)
            if lengths is not None:
                encoded[layout.lengths_column(place)] = lengths
            # Ids are long-tailed, so looking up only the distinct ones saves most of the work.
            coded = keys.dictionary_encode()
            distinct.append(coded.dictionary)
            codes.append((coded.indices.fill_null(-1) if keys.null_count else coded.indices).to_numpy())

        sizes = [len(keys) for keys in distinct]
        indices = self._indices(pa.concat_arrays(distinct), np.repeat(np.arange(len(sizes)), sizes))
        start = 0
        for (place, _), code, size in zip(self._keyed, codes, sizes, strict=True):
            # The code of null, -1, picks the last element.
            encoded[layout.ids_column(place)] = np.append(indices[start : start + size], np.int32(NULL_INDEX))[code]
            start += size
        return encoded

    def _indices(self, keys: pa.StringArray, owners: np.ndarray) -> np.ndarray:
        hashes, buckets = hash_keys(keys, self._salts[owners]), self._buckets[owners]
        if not buckets.any():
            return self._vocabulary.look_up(keys, hashes)
        indices = (FIRST_INDEX + hashes % np.maximum(buckets, 1)).astype(np.int32)
        counted = np.flatnonzero(buckets == 0)
        indices[counted] = self._vocabulary.look_up(keys.take(counted), hashes[counted])
        return indices

    def _encode_numbers(self, columns: Columns) -> Encoded:
        names = [feature.name for feature in self.features.numeric]
        settings = self._settings
        clipped = np.clip(np.stack([numbers(columns[name], name) for name in names]), settings["low"], settings["high"])
        missing = ~np.isfinite(clipped)
        clipped = np.clip(clipped, -LARGEST_NUMBER, LARGEST_NUMBER)
        values = np.where(missing, settings["fill"], np.where(settings["log"], signed_log(clipped), clipped))
        values = np.clip((values - settings["mean"]) / settings["deviation"], -settings["bound"], settings["bound"])

        encoded = {layout.number_column(place): row for place, row in enumerate(values.astype(np.float32))}
        for place, feature in enumerate(self.features.ids):
            if feature.kind == "buckets":
                row = names.index(feature.name)
                buckets = FIRST_INDEX + np.searchsorted(feature.boundaries, clipped[row], side="right")
                encoded[layout.ids_column(place)] = np.where(missing[row], NULL_INDEX, buckets).astype(np.int32)
        return encoded


def signed_log(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


@lru_cache(maxsize=2)
def shared_encoder(folder: str) -> Encoder:
    """The encoder of a folder, opened once in a Spark worker for all its tasks."""
    return Encoder(folder)


def columns_of(batch: pa.RecordBatch, names: list[str]) -> Columns:
    """The first columns of a batch under their real names, which Spark is never asked to carry through Arrow."""
    return dict(zip(names, batch.columns, strict=False))
