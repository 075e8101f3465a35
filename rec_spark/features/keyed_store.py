"""Arrow rows in memory-mapped files, found by a hash of their key. A host's processes share the pages."""

from collections.abc import Collection, Mapping, Sequence
from functools import cached_property
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark import storage
from rec_spark.features.hashing import hash_keys
from rec_spark.features.keys import canonical, crossed, id_text
from rec_spark.records import Document, Record

TABLES_FILE = "tables.json"


def write_keyed_rows(path: str, rows: pa.RecordBatch) -> None:
    """Write rows that have a column `hash`, sorted by it for binary search."""
    rows = rows.take(np.argsort(rows["hash"].to_numpy()))
    with storage.atomic_write(path) as file, pa.ipc.new_file(file, rows.schema) as writer:
        writer.write_batch(rows)


def vector_column(vectors: np.ndarray) -> pa.Array:
    flat_vectors = pa.array(np.ascontiguousarray(vectors, np.float32).ravel())
    return pa.FixedSizeListArray.from_arrays(flat_vectors, vectors.shape[1])


class KeyedRows:
    """One file, whose rows have a `hash`."""

    def __init__(self, path: Path) -> None:
        self.rows = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
        self.size: int = self.rows.num_rows
        self._hashes: np.ndarray = self.rows["hash"].to_numpy()

    @cached_property
    def vectors(self) -> np.ndarray:
        return self.rows["vector"].values.to_numpy().reshape(self.size, self.rows["vector"].type.list_size)

    def find(self, hashes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Return the indices of the hashes whose rows are in this file, and those rows' positions in it."""
        positions = np.searchsorted(self._hashes, hashes)
        if not self.size:
            # `forget` may have emptied the file.
            return positions[:0], positions[:0]
        matches = np.flatnonzero(self._hashes.take(positions, mode="clip") == hashes)
        return matches, positions[matches]


class KeyedTable(Record):
    """A table in files that have `hash`, `key`, and then each of `columns` by its position."""

    name: str
    key: tuple[str, ...]
    columns: tuple[str, ...]
    verbatim: tuple[str, ...] = ()
    """The columns of the key in which "1.0" and "1" are different ids."""
    holds_ids_of: dict[str, str] = {}
    """For a column whose values are the ids of a column with another name, that name."""
    shard_count: int = 1
    parts: tuple[int, ...] = ()
    """The numbers of the shards that have any row."""

    def file_name(self, number: int) -> str:
        return f"{self.name}-{number:05}.arrow"

    def keys_of(self, columns: Mapping[str, pa.Array]) -> tuple[pa.Array, np.ndarray]:
        """Return each row's key as one text, and its hash."""
        texts = [id_text(columns[name], name) for name in self.key]
        texts = [text if name in self.verbatim else canonical(text) for name, text in zip(self.key, texts, strict=True)]
        keys = texts[0] if len(texts) == 1 else crossed(texts)
        return keys, hash_keys(keys.fill_null("") if keys.null_count else keys, np.uint64(0))


class KeyedTables(Document):
    tables: tuple[KeyedTable, ...]
    time_zone: str = "UTC"
    """The zone in which their timestamps are written out as text."""


class KeyedStore:
    """The keyed tables in a folder."""

    def __init__(self, folder: str) -> None:
        local_folder = storage.local_copy(folder)
        manifest = KeyedTables.read(str(local_folder / TABLES_FILE))
        self.tables, self.time_zone = manifest.tables, manifest.time_zone
        self._shards = {
            table.name: {number: KeyedRows(local_folder / table.file_name(number)) for number in table.parts}
            for table in self.tables
        }

    def rows_of(self, table: KeyedTable, number: int) -> pa.RecordBatch:
        """Return all the rows of one shard."""
        return self._shards[table.name][number].rows

    def reachable_from(self, names: Collection[str]) -> list[str]:
        """Return the columns that `joined_to` can add to rows that have these."""
        found: list[str] = []
        for table in self.tables:
            if set(table.key) <= {*names, *found}:
                found += [name for name in table.columns if name not in names and name not in found]
        return found

    def joined_to(self, columns: Mapping[str, pa.Array], wanted: Collection[str]) -> dict[str, pa.Array]:
        """Add each `wanted` column that is absent, from the first table that has it and whose key is there."""
        joined = dict(columns)
        wanted = {*wanted, *(name for table in self.tables if set(table.columns) & set(wanted) for name in table.key)}
        for table in self.tables:
            names = [name for name in table.columns if name in wanted and name not in joined]
            if names and all(name in joined for name in table.key):
                joined |= self._look_up(table, joined, names)
        return joined

    def _look_up(self, table: KeyedTable, columns: Mapping[str, pa.Array], names: Sequence[str]) -> dict[str, pa.Array]:
        keys, hashes = table.keys_of(columns)
        shards = self._shards[table.name]
        if not shards:
            return dict.fromkeys(names, pa.nulls(len(keys)))
        fields = [0, *(1 + table.columns.index(name) for name in names)]
        shard_numbers = hashes % table.shard_count
        pieces: list[list[pa.Array]] = []
        found_at = np.full(len(keys), -1)
        found_count = 0
        # Some shard is always read, if only for the columns' types.
        for number in {*np.unique(shard_numbers).tolist()} & shards.keys() or table.parts[:1]:
            rows = np.flatnonzero(shard_numbers == number)
            matches, positions = shards[number].find(hashes[rows])
            indices = pa.array(positions)
            pieces.append([shards[number].rows.column(1 + field).take(indices) for field in fields])
            found_at[rows[matches]] = found_count + np.arange(len(matches))
            found_count += len(matches)
        stored_keys, *values = (
            pa.concat_arrays(arrays) if len(arrays) > 1 else arrays[0] for arrays in zip(*pieces, strict=True)
        )
        order = pa.array(found_at, mask=found_at < 0)
        # Two keys may share a hash, and one must never get the other's row.
        order = pc.if_else(pc.equal(stored_keys.take(order), keys), order, None)
        return {name: column.take(order) for name, column in zip(names, values, strict=True)}
