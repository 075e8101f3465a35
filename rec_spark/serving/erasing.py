"""Finding some ids in a model's files, and erasing them. One shard is in memory at a time."""

import posixpath
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark import storage
from rec_spark.bundle.code import stored_class
from rec_spark.bundle.manifest import MANIFEST, Bundle, Weights
from rec_spark.bundle.tiles import zero_rows
from rec_spark.errors import RecSparkError
from rec_spark.features import fitted, vocabulary
from rec_spark.features.fitted import FittedFeatures
from rec_spark.features.keyed_store import TABLES_FILE, KeyedTable, KeyedTables
from rec_spark.features.keys import canonical, id_text, uncrossed
from rec_spark.features.lists import is_list
from rec_spark.models.network import build_network, tables_with_weights
from rec_spark.serving import items
from rec_spark.serving.items import Catalogue

Clean = Callable[[pa.RecordBatch], pa.RecordBatch]


@dataclass(frozen=True)
class Eraser:
    ids: Mapping[str, pa.Array]
    """Each column's ids, as canonical text."""
    verbatim: frozenset[str]

    def is_in(self, folder: str) -> bool:
        """Return whether any vocabulary, catalogue or keyed table under a folder has one of the ids."""
        for path, clean in self._shards(folder):
            shard = _read(path)
            if not _is_same(clean(shard), shard):
                return True
        return False

    def erased(self, bundle: Bundle, folder: str) -> Bundle:
        """Copy the bundle into `folder`, without the ids and with zeros for their embeddings."""
        copies = {name: storage.join(folder, name) for name in bundle.folders()}
        for name, original in bundle.folders().items():
            storage.copy_folder(original, copies[name])
        copy = Bundle.of(copies)
        for model in (copy, *copy.retrievers):
            self._zero_embeddings(model)
        for path, clean in self._shards(folder):
            shard = _read(path)
            if not _is_same(cleaned := clean(shard), shard):
                with storage.atomic_write(path) as file, pa.ipc.new_file(file, cleaned.schema) as writer:
                    writer.write_batch(cleaned)
        for path in _files_named(folder, items.FILE_NAME):
            catalogue = Catalogue.read(path)
            size = sum(_read(_beside(path, items.shard_file_name(part))).num_rows for part in catalogue.parts)
            if not size and posixpath.basename(posixpath.dirname(path)) != items.NEW_ITEMS:
                raise RecSparkError("These ids are all the items that the model can recommend. Train it again first.")
            catalogue.model_copy(update={"size": size}).write(path)
        return copy

    def _zero_embeddings(self, model: Bundle) -> None:
        path = storage.join(model.features, fitted.FILE_NAME)
        features = FittedFeatures.read(path)
        rows: dict[int, list[int]] = defaultdict(list)
        for part in features.parts:
            shard = _read(_beside(path, vocabulary.shard_file_name(part)))
            entries = shard.filter(pa.array(self._is_entry_of_id(features, shard)))
            for position, index in zip(entries["feature"].to_pylist(), entries["index"].to_pylist(), strict=True):
                rows[position].append(index)
        weights = Weights.read(storage.join(model.weights, MANIFEST))
        network = build_network(weights.model, features, network_type=stored_class(weights.model["type"], model.code))
        for name, table in tables_with_weights(network.tables).items():
            zero_rows(model.weights, name, weights.tables[name], np.array(rows[table.position], np.int64))

    def _shards(self, folder: str) -> Iterator[tuple[str, Clean]]:
        """Yield each file that can hold ids, with the function that removes them from its rows."""
        shards: list[tuple[str, Clean]] = []
        for path in _files_named(folder, fitted.FILE_NAME):
            features = FittedFeatures.read(path)
            shards += [
                (_beside(path, vocabulary.shard_file_name(part)), partial(self._clean_vocabulary, features))
                for part in features.parts
            ]
        for path in _files_named(folder, items.FILE_NAME):
            catalogue = Catalogue.read(path)
            if catalogue.column in self.ids:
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
        return ((path, clean) for path, clean in shards if storage.exists(path))

    def _clean_vocabulary(self, features: FittedFeatures, shard: pa.RecordBatch) -> pa.RecordBatch:
        return shard.filter(pa.array(~self._is_entry_of_id(features, shard)))

    def _is_entry_of_id(self, features: FittedFeatures, shard: pa.RecordBatch) -> np.ndarray:
        is_found = np.zeros(shard.num_rows, bool)
        positions = shard["feature"].to_numpy()
        for position, feature in enumerate(features.ids):
            if not self.ids.keys().isdisjoint(feature.columns):
                rows = np.flatnonzero(positions == position)
                is_found[rows] = self._is_key_of_id(feature.columns, shard["key"].take(rows).cast(pa.string()))
        return is_found

    def _clean_items(self, column: str, shard: pa.RecordBatch) -> pa.RecordBatch:
        return shard.filter(pa.array(~self._is_id(column, shard["id"])))

    def _clean_table(self, table: KeyedTable, shard: pa.RecordBatch) -> pa.RecordBatch:
        """Drop the rows whose key has one of the ids. In the values it becomes null, so lists stay aligned."""
        shard = shard.filter(pa.array(~self._is_key_of_id(table.key, shard["key"])))
        columns = shard.columns
        for index, name in enumerate(table.columns, 2):
            column, values = table.holds_ids_of.get(name, name), columns[index]
            if column in self.ids:
                flat = values.values if is_list(values.type) else values
                flat = pc.if_else(pa.array(self._is_id(column, flat)), pa.scalar(None, flat.type), flat)
                columns[index] = pa.ListArray.from_arrays(values.offsets, flat) if is_list(values.type) else flat
        return pa.record_batch(columns, shard.schema.names)

    def _is_key_of_id(self, columns: tuple[str, ...], keys: pa.Array) -> np.ndarray:
        is_found = np.zeros(len(keys), bool)
        if not self.ids.keys().isdisjoint(columns):
            for name, values in zip(
                columns, uncrossed(keys, len(columns)) if len(columns) > 1 else [keys], strict=True
            ):
                if name in self.ids:
                    is_found |= self._is_id(name, values)
        return is_found

    def _is_id(self, column: str, values: pa.Array) -> np.ndarray:
        text = id_text(values, column)
        return pc.is_in(text if column in self.verbatim else canonical(text), self.ids[column]).to_numpy(
            zero_copy_only=False
        )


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
