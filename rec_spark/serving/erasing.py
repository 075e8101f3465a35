"""Finding some ids in a model's files, and erasing them. One shard is in memory at a time."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import numpy as np
import pyarrow as pa

from rec_spark import storage
from rec_spark.bundle.code import stored_class
from rec_spark.bundle.manifest import MANIFEST, Bundle, Weights
from rec_spark.bundle.tiles import zero_rows
from rec_spark.errors import RecSparkError
from rec_spark.features import fitted, vectors, vocabulary
from rec_spark.features.fitted import FittedFeatures, IdFeature
from rec_spark.features.keyed_store import TABLES_FILE, KeyedTable, KeyedTables
from rec_spark.features.keys import bags, uncrossed
from rec_spark.features.lists import is_list
from rec_spark.features.traces import Traces, entries_key
from rec_spark.members.row_member import ARRAYS_FILE, zero_ids
from rec_spark.models.network import build_network, tables_with_weights
from rec_spark.serving import items
from rec_spark.serving.items import Catalogue

Clean = Callable[[pa.RecordBatch], pa.RecordBatch]
_NONE = np.empty(0, np.int64)


class Eraser:
    def __init__(self, requests: Sequence[Traces], separators: Mapping[str, str]) -> None:
        """`separators` has that of each column whose text is a list of ids."""
        self._requests = [traces for traces in requests if traces.digests]
        self._separators = separators
        digests: dict[str, np.ndarray] = {}
        for traces in requests:
            digests |= {name: np.append(digests.get(name, _NONE), each) for name, each in traces.digests.items()}
        self._ids = Traces(digests)

    def is_in(self, folder: str) -> bool:
        """Return whether any vocabulary, bucket, frozen vector, catalogue or keyed table under a folder is the ids'."""
        if not self._requests:
            return False
        for path in _files_named(folder, fitted.FILE_NAME):
            for feature in FittedFeatures.read(path).ids:
                # Nothing tells whose a bucket's row is, so it always counts.
                if not self._is_traced(feature) or (feature.hashed and len(self._entries(feature))):
                    return True
        return any(not _is_same(clean(shard), shard) for _, shard, clean in self._shards(folder))

    def erased(self, bundle: Bundle, folder: str) -> Bundle:
        """Copy the bundle into `folder`, without the ids and with zeros for their embeddings."""
        copies = {name: storage.join(folder, name) for name in bundle.folders()}
        for name, original in bundle.folders().items():
            storage.copy_folder(original, copies[name])
        copy = Bundle.of(copies)
        for model in (copy, *copy.retrievers):
            self._zero_embeddings(model)
        self.erase_rows(folder)
        for path in _files_named(folder, items.FILE_NAME):
            catalogue = Catalogue.read(path)
            size = sum(_read(_beside(path, items.shard_file_name(part))).num_rows for part in catalogue.parts)
            if not size and posixpath.basename(posixpath.dirname(path)) != items.NEW_ITEMS:
                raise RecSparkError("These ids are all the items that the model can recommend. Train it again first.")
            catalogue.model_copy(update={"size": size}).write(path)
        return copy

    def erase_rows(self, folder: str) -> None:
        """Remove the ids from every vocabulary, catalogue and keyed table under a folder."""
        for path, shard, clean in self._shards(folder):
            if not _is_same(cleaned := clean(shard), shard):
                with storage.atomic_write(path) as file, pa.ipc.new_file(file, cleaned.schema) as writer:
                    writer.write_batch(cleaned)

    def _zero_embeddings(self, model: Bundle) -> None:
        path = storage.join(model.features, fitted.FILE_NAME)
        features = FittedFeatures.read(path)
        rows: dict[int, list[int]] = defaultdict(list)
        for position, feature in enumerate(features.ids):
            if not self._is_traced(feature):
                raise RecSparkError(
                    f"The model may hold forgotten ids in its feature {feature.name}, whose values for them are not "
                    "known, so they cannot be erased. Train a new model, without train.init_from."
                )
            if feature.hashed:
                rows[position] += self._entries(feature).tolist()
        for _, shard in _vocabulary_shards(path, features):
            entries = shard.filter(pa.array(self._is_entry_of_id(features, shard)))
            for position, index in zip(entries["feature"].to_pylist(), entries["index"].to_pylist(), strict=True):
                rows[position].append(index)
        for member in _files_named(model.selection, ARRAYS_FILE) if model.selection else ():
            zero_ids(member, rows)
        weights = Weights.read(storage.join(model.weights, MANIFEST))
        if not weights.has_network:
            return
        network = build_network(weights.model, features, network_type=stored_class(weights.model["type"], model.code))
        for name, table in tables_with_weights(network.tables).items():
            zero_rows(model.weights, name, weights.tables[name], np.array(rows[table.position], np.int64))

    def _is_traced(self, feature: IdFeature) -> bool:
        return all(entries_key(feature) in each.entries for each in self._requests if each.needs_entries_of(feature))

    def _entries(self, feature: IdFeature) -> np.ndarray:
        return np.concatenate([_NONE, *(each.entries.get(entries_key(feature), _NONE) for each in self._requests)])

    def _shards(self, folder: str) -> Iterator[tuple[str, pa.RecordBatch, Clean]]:
        """Yield each file that can hold ids, with its rows and the function that removes the ids from them."""
        shards: list[tuple[str, Clean]] = []
        for path in _files_named(folder, fitted.FILE_NAME):
            features = FittedFeatures.read(path)
            for shard_path, shard in _vocabulary_shards(path, features):
                yield shard_path, shard, partial(self._clean_vocabulary, features)
            shards += [
                (_beside(path, vectors.shard_file_name(position, part)), partial(self._clean_vectors, feature))
                for position, feature in enumerate(features.ids)
                if feature.kind == "vector" and len(self._entries(feature))
                for part in feature.parts
            ]
        for path in _files_named(folder, items.FILE_NAME):
            catalogue = Catalogue.read(path)
            if catalogue.column in self._ids.digests:
                shards += [
                    (_beside(path, items.shard_file_name(part)), partial(self._clean_items, catalogue.column))
                    for part in catalogue.parts
                ]
        for path in _files_named(folder, TABLES_FILE):
            for table in KeyedTables.read(path).tables:
                shards += [
                    (_beside(path, table.file_name(part)), partial(self._clean_table, table)) for part in table.parts
                ]
        # A folder that was being copied or removed when a run was killed lacks some.
        yield from ((path, _read(path), clean) for path, clean in shards if storage.exists(path))

    def _clean_vocabulary(self, features: FittedFeatures, shard: pa.RecordBatch) -> pa.RecordBatch:
        return shard.filter(pa.array(~self._is_entry_of_id(features, shard)))

    def _is_entry_of_id(self, features: FittedFeatures, shard: pa.RecordBatch) -> np.ndarray:
        is_found = np.zeros(shard.num_rows, bool)
        positions = shard["feature"].to_numpy()
        for position, feature in enumerate(features.ids):
            if self._ids.digests.keys().isdisjoint(feature.columns):
                continue
            rows = np.flatnonzero(positions == position)
            stored = shard["members"].take(rows).flatten() if len(feature.columns) > 1 else shard["digest"].take(rows)
            by_column = stored.to_numpy().reshape(-1, len(feature.columns)).T
            for name, digests in zip(feature.columns, by_column, strict=True):
                is_found[rows] |= np.isin(digests, self._ids.digests.get(name, _NONE))
        return is_found

    def _clean_vectors(self, feature: IdFeature, shard: pa.RecordBatch) -> pa.RecordBatch:
        return shard.filter(pa.array(~np.isin(shard["hash"].to_numpy(), self._entries(feature))))

    def _clean_items(self, column: str, shard: pa.RecordBatch) -> pa.RecordBatch:
        return shard.filter(pa.array(~self._is_id(column, shard["id"])))

    def _clean_table(self, table: KeyedTable, shard: pa.RecordBatch) -> pa.RecordBatch:
        """Drop the rows whose key has one of the ids. In the values it becomes null, so lists stay aligned."""
        shard = shard.filter(pa.array(~self._is_key_of_id(table.key, shard["key"])))
        columns = shard.columns
        for index, name in enumerate(table.columns, 2):
            column, values = table.holds_ids_of.get(name, name), columns[index]
            if column in self._ids.digests:
                flat = values.values if is_list(values.type) else values
                # `if_else` would only mask the id, and leave its bytes in the file.
                flat = flat.take(pa.array(np.arange(len(flat)), mask=self._is_id(column, flat)))
                columns[index] = pa.ListArray.from_arrays(values.offsets, flat) if is_list(values.type) else flat
        return pa.record_batch(columns, shard.schema.names)

    def _is_key_of_id(self, columns: tuple[str, ...], keys: pa.Array) -> np.ndarray:
        is_found = np.zeros(len(keys), bool)
        if not self._ids.digests.keys().isdisjoint(columns):
            for name, values in zip(
                columns, uncrossed(keys, len(columns)) if len(columns) > 1 else [keys], strict=True
            ):
                if name in self._ids.digests:
                    is_found |= self._is_id(name, values)
        return is_found

    def _is_id(self, column: str, values: pa.Array) -> np.ndarray:
        """A text that is a list of ids counts if any of them does."""
        if column not in self._separators or not len(values):
            return self._ids.is_id(column, values)
        ids, lengths = bags(values, column, self._separators[column], parses_lists=True)
        return np.logical_or.reduceat(self._ids.is_id(column, ids), np.cumsum(lengths) - lengths)


def _vocabulary_shards(features_path: str, features: FittedFeatures) -> Iterator[tuple[str, pa.RecordBatch]]:
    column_counts = [len(feature.columns) for feature in features.ids]
    paths = (_beside(features_path, vocabulary.shard_file_name(part)) for part in features.parts)
    for path in filter(storage.exists, paths):
        yield path, vocabulary.read_shard(pa.py_buffer(storage.read_bytes(path)), column_counts)


def _is_same(cleaned: pa.RecordBatch, shard: pa.RecordBatch) -> bool:
    """Cleaning only drops rows and makes nulls."""

    def nulls(batch: pa.RecordBatch) -> list[int]:
        return [(values.flatten() if is_list(values.type) else values).null_count for values in batch.columns]

    return cleaned.num_rows == shard.num_rows and nulls(cleaned) == nulls(shard)


def _read(path: str) -> pa.RecordBatch:
    return pa.ipc.open_file(pa.py_buffer(storage.read_bytes(path))).get_batch(0)


def _files_named(folder: str, name: str) -> list[str]:
    filesystem, root = storage.locate(folder)
    return [storage.path_of(path, beside=folder) for path in filesystem.find(root) if posixpath.basename(path) == name]


def _beside(path: str, name: str) -> str:
    return storage.join(posixpath.dirname(path), name)
