"""The only feature encoder. Spark runs it to write the training table, and the served model runs it on each request."""

from functools import lru_cache
from itertools import accumulate

import numpy as np
import pyarrow as pa

from rec_spark import storage
from rec_spark.features import layout
from rec_spark.features.fitted import FILE_NAME, LARGEST_NUMBER, Columns, FittedFeatures, numbers
from rec_spark.features.hashing import hash_keys, salt_of
from rec_spark.features.histories import seconds_since_first
from rec_spark.features.keys import id_text, offsets_of
from rec_spark.features.layout import Encoded
from rec_spark.features.vectors import VectorStore
from rec_spark.features.vocabulary import FIRST_INDEX, NULL_INDEX, Vocabulary

_FEW_KEYS = 512
_TEXT = pa.string()


class Encoder:
    """Applies the fitted features in a folder to raw columns."""

    def __init__(self, folder: str) -> None:
        local_folder = storage.local_copy(folder)
        self.features = FittedFeatures.read(str(local_folder / FILE_NAME))
        column_counts = [len(feature.columns) for feature in self.features.ids]
        self.vocabulary = Vocabulary(
            local_folder, part_bits=self.features.part_bits, parts=self.features.parts, column_counts=column_counts
        )
        # These features, by their positions, have text keys.
        self._keyed_features = {
            position: feature
            for position, feature in enumerate(self.features.ids)
            if feature.kind not in ("buckets", "vector") and not feature.is_times
        }
        self.vector_stores = {
            position: VectorStore(local_folder, position, feature)
            for position, feature in enumerate(self.features.ids)
            if feature.kind == "vector"
        }
        keyed = self._keyed_features.values()
        self._salts = np.array([salt_of(feature.shares or feature.name) for feature in keyed], np.uint64)
        self._hash_bucket_counts = np.array([feature.rows - FIRST_INDEX if feature.hashed else 0 for feature in keyed])
        self._numeric_settings = _numeric_settings(self.features)

    def encode(self, columns: Columns) -> Encoded:
        encoded: Encoded = {}
        if self._keyed_features:
            encoded |= self._encode_ids(columns)
        if self.features.numeric:
            encoded |= encode_numbers(self.features, columns, self._numeric_settings)
        for position, store in self.vector_stores.items():
            encoded[layout.ids_column(position)] = store.indices(columns[self.features.ids[position].name])
        for position, feature in enumerate(self.features.ids):
            if feature.is_times:
                times, lengths = feature.values_of_events(columns)
                encoded[layout.ids_column(position)] = seconds_since_first(times, lengths, feature.name)
                encoded[layout.lengths_column(position)] = lengths
        return encoded

    def indices_of(self, name: str, ids: pa.Array) -> np.ndarray:
        """Return the row of each id in the table of one categorical feature."""
        number, feature = next(
            (number, each) for number, each in enumerate(self._keyed_features.values()) if each.name == name
        )
        keys, _ = feature.keys({name: ids})
        return self._look_up(keys.fill_null(""), np.full(len(keys), number))

    def _encode_ids(self, columns: Columns) -> Encoded:
        encoded: Encoded = {}
        keys = []
        for position, feature in self._keyed_features.items():
            # Text that needs no respelling is its own key, and `_look_up_each` takes empty text for null.
            if feature.kind == "categorical" and not feature.canonical_columns:
                values = columns[feature.columns[0]]
                keys.append(values if values.type == _TEXT else id_text(values, feature.columns[0]))
                continue
            feature_keys, lengths = feature.keys(columns)
            keys.append(feature_keys)
            if lengths is not None:
                encoded[layout.lengths_column(position)] = lengths
        look_up = self._look_up_distinct if sum(map(len, keys)) > _FEW_KEYS else self._look_up_each
        return encoded | dict(zip(map(layout.ids_column, self._keyed_features), look_up(keys), strict=True))

    def _look_up_distinct(self, keys: list[pa.StringArray]) -> list[np.ndarray]:
        """Ids are long-tailed, so among many, looking up only the distinct ones saves most of the work."""
        coded = [each.dictionary_encode("encode") for each in keys]
        indices = self._look_up_each([each.dictionary for each in coded])
        return [found[each.indices.to_numpy()] for found, each in zip(indices, coded, strict=True)]

    def _look_up_each(self, keys: list[pa.StringArray]) -> list[np.ndarray]:
        """Return the rows of every feature's keys, from one search."""
        sizes, joined = [len(each) for each in keys], pa.concat_arrays(keys)
        offsets = offsets_of(joined.fill_null("") if joined.null_count else joined)
        present = np.flatnonzero(offsets[1:] != offsets[:-1])
        feature_of_key = np.repeat(np.arange(len(sizes)), sizes)[present]
        indices = np.full(len(joined), NULL_INDEX, np.int32)
        indices[present] = self._look_up(joined.take(present) if len(present) < len(joined) else joined, feature_of_key)
        return [indices[stop - size : stop] for size, stop in zip(sizes, accumulate(sizes), strict=True)]

    def _look_up(self, keys: pa.StringArray, feature_of_key: np.ndarray) -> np.ndarray:
        """Return each key's row in its embedding table: its hash bucket, or else its index in the vocabulary."""
        salts = self._salts[feature_of_key]
        bucket_counts = self._hash_bucket_counts[feature_of_key]
        if not bucket_counts.any():
            return self.vocabulary.look_up_any_spelling(keys, salts)
        indices = (FIRST_INDEX + hash_keys(keys, salts) % np.maximum(bucket_counts, 1)).astype(np.int32)
        unhashed = np.flatnonzero(bucket_counts == 0)
        indices[unhashed] = self.vocabulary.look_up_any_spelling(keys.take(unhashed), salts[unhashed])
        return indices


def _numeric_settings(features: FittedFeatures) -> dict[str, np.ndarray]:
    """Return each numeric setting as a column vector, so that all the features are transformed at once."""
    keys = ("low", "high", "log", "fill", "mean", "deviation", "bound")
    return {key: np.array([[getattr(feature, key)] for feature in features.numeric]) for key in keys}


def encode_numbers(
    features: FittedFeatures, columns: Columns, settings: dict[str, np.ndarray] | None = None
) -> Encoded:
    names = [feature.name for feature in features.numeric]
    settings = settings or _numeric_settings(features)
    clipped = np.clip(np.stack([numbers(columns[name], name) for name in names]), settings["low"], settings["high"])
    missing = ~np.isfinite(clipped)
    clipped = np.clip(clipped, -LARGEST_NUMBER, LARGEST_NUMBER)
    values = np.where(settings["log"], signed_log(clipped), clipped)
    values = np.where(missing, settings["fill"], values)
    values = np.clip((values - settings["mean"]) / settings["deviation"], -settings["bound"], settings["bound"])

    encoded = {layout.number_column(position): row for position, row in enumerate(values.astype(np.float32))}
    for position, feature in enumerate(features.ids):
        if feature.kind == "buckets":
            row = names.index(feature.name)
            buckets = FIRST_INDEX + np.searchsorted(feature.boundaries, clipped[row], side="right")
            encoded[layout.ids_column(position)] = np.where(missing[row], NULL_INDEX, buckets).astype(np.int32)
    return encoded


def signed_log(values: np.ndarray) -> np.ndarray:
    return np.copysign(np.log1p(np.abs(values)), values)


@lru_cache(maxsize=2)
def shared_encoder(folder: str) -> Encoder:
    """Return a folder's encoder, which a Spark worker opens once for all its tasks."""
    return Encoder(folder)


def columns_of(batch: pa.RecordBatch, names: list[str]) -> Columns:
    """Return a batch's first columns under their real names. Spark passes only generated names through Arrow."""
    return dict(zip(names, batch.columns, strict=False))
