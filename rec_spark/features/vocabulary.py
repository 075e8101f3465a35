"""Every feature's known ids, in memory-mapped files that a host's processes share.

Entries are sorted by the hash of the feature and the key, and sharded by the hash's leading bits. So Spark
writes the shards in parallel, and one binary search looks up all the features of a request.

An entry holds a digest of its key, and never the key, so a model's vocabulary does not list who its users are.
"""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark import storage
from rec_spark.features.hashing import HASH_BITS, digests_of, hash_keys
from rec_spark.features.keys import other_spellings, uncrossed
from rec_spark.migrations.vocabularies import upgraded_shard

NULL_INDEX, UNKNOWN_INDEX, FIRST_INDEX = 0, 1, 2
SCHEMA = pa.schema(
    [
        ("hash", pa.int64()),
        ("feature", pa.int32()),
        ("digest", pa.int64()),
        # For a cross, the digest of each of its values, by which `forget` finds the crosses of an id. Otherwise empty.
        ("members", pa.list_(pa.int64())),
        ("index", pa.int32()),
    ]
)
# A vocabulary whose ids can retire also has these. `last_seen` is in microseconds, and `is_new` marks a row that the
# parent model did not have, or had for another id.
ACTIVITY_SCHEMA = pa.schema([*SCHEMA, ("count", pa.int64()), ("last_seen", pa.int64()), ("is_new", pa.bool_())])


def shard_file_name(number: int) -> str:
    return f"vocabulary-{number:05}.arrow"


def with_digests(entries: pa.Table, column_counts: Sequence[int]) -> pa.Table:
    """Replace `key` by `digest` and `members`. `column_counts` has the number of columns of each feature."""
    keys = entries["key"].combine_chunks().cast(pa.string())
    sizes = np.array([count if count > 1 else 0 for count in column_counts], np.int64)[entries["feature"].to_numpy()]
    offsets = np.append(0, np.cumsum(sizes))
    members = np.empty(offsets[-1], np.int64)
    for size in np.unique(sizes[sizes > 0]).tolist():
        rows = np.flatnonzero(sizes == size)
        for place, values in enumerate(uncrossed(keys.take(rows), size)):
            members[offsets[rows] + place] = digests_of(values)
    position = entries.column_names.index("key")
    entries = entries.set_column(position, "digest", [digests_of(keys)])
    return entries.add_column(position + 1, "members", pa.ListArray.from_arrays(offsets.astype(np.int32), members))


def read_shard(content: pa.NativeFile | pa.Buffer, column_counts: Sequence[int]) -> pa.RecordBatch:
    return upgraded_shard(pa.ipc.open_file(content).get_batch(0), partial(with_digests, column_counts=column_counts))


def write_shard(folder: str, number: int, entries: pa.Table) -> None:
    schema = ACTIVITY_SCHEMA if "last_seen" in entries.column_names else SCHEMA
    entries = entries.select(schema.names).cast(schema).sort_by("hash").combine_chunks()
    with (
        storage.atomic_write(storage.join(folder, shard_file_name(number))) as file,
        pa.ipc.new_file(file, schema) as writer,
    ):
        writer.write_table(entries)


class _Shard:
    def __init__(self, path: Path, column_counts: Sequence[int]) -> None:
        entries = self.entries = read_shard(pa.memory_map(str(path)), column_counts)
        self.hashes: np.ndarray = entries["hash"].to_numpy()
        self.indices: np.ndarray = entries["index"].to_numpy()
        self.digests: np.ndarray = entries["digest"].to_numpy()

    def look_up(self, digests: np.ndarray, hashes: np.ndarray) -> np.ndarray:
        indices = np.full(len(hashes), UNKNOWN_INDEX, np.int32)
        pending = np.arange(len(hashes))
        positions = np.searchsorted(self.hashes, hashes)
        # Keys whose hashes collide are adjacent, so each round tries the next entry. One round is nearly always enough.
        while len(pending):
            same_hash = (positions < len(self.hashes)) & (self.hashes.take(positions, mode="clip") == hashes[pending])
            pending, positions = pending[same_hash], positions[same_hash]
            same_key = self.digests[positions] == digests[pending]
            indices[pending[same_key]] = self.indices[positions[same_key]]
            pending, positions = pending[~same_key], positions[~same_key] + 1
        return indices


class Vocabulary:
    """The shards in a local folder. Of the 2**`part_bits` possible shards, `parts` lists those that hold any entry."""

    def __init__(self, folder: Path, *, part_bits: int, parts: tuple[int, ...], column_counts: Sequence[int]) -> None:
        self._shift = HASH_BITS - part_bits
        self._shards = {number: _Shard(folder / shard_file_name(number), column_counts) for number in parts}

    def look_up(self, keys: pa.StringArray, hashes: np.ndarray) -> np.ndarray:
        """Return the index of each key, or `UNKNOWN_INDEX`."""
        indices = np.full(len(hashes), UNKNOWN_INDEX, np.int32)
        if not len(hashes):
            return indices
        digests = digests_of(keys)
        # Sorting groups the keys by shard, and also keeps each search near the pages that the last one touched.
        order = np.argsort(hashes)
        shard_numbers = hashes[order] >> self._shift
        for in_shard in np.split(order, np.flatnonzero(np.diff(shard_numbers)) + 1):
            shard = self._shards.get(int(hashes[in_shard[0]]) >> self._shift)
            if shard is not None and len(shard.hashes):
                indices[in_shard] = shard.look_up(digests[in_shard], hashes[in_shard])
        return indices

    def look_up_any_spelling(self, keys: pa.StringArray, salts: np.ndarray) -> np.ndarray:
        """Return the index of each key as it is spelled, or else in another spelling, or else `UNKNOWN_INDEX`."""
        indices = self.look_up(keys, hash_keys(keys, salts))
        unknown = np.flatnonzero(indices == UNKNOWN_INDEX)
        if not len(unknown):
            return indices
        for positions, respelled in other_spellings(keys.take(unknown)):
            rows = unknown[positions]
            found = self.look_up(respelled, hash_keys(respelled, salts[rows]))
            indices[rows] = np.where(indices[rows] == UNKNOWN_INDEX, found, indices[rows])
        return indices

    def entries_of(self, part: int, *, part_bits: int) -> pa.Table:
        """Return the entries that belong to one shard of a vocabulary with `part_bits`."""
        first_hash = part << (HASH_BITS - part_bits)
        last_hash = first_hash + 2 ** (HASH_BITS - part_bits) - 1
        pieces = [
            shard.entries[np.searchsorted(shard.hashes, first_hash) : np.searchsorted(shard.hashes, last_hash, "right")]
            for shard in self._shards.values()
        ]
        return pa.Table.from_batches([piece.select(SCHEMA.names) for piece in pieces], SCHEMA)

    def activity_in(self, part: int) -> pa.Table:
        """Return a shard's entries in `ACTIVITY_SCHEMA`, with nulls for what it does not record."""
        return with_activity_columns(pa.Table.from_batches([self._shards[part].entries]))

    def new_indices(self, feature: int) -> np.ndarray:
        """Return the rows of a feature's table that are marked `is_new`."""
        tables = map(self.activity_in, self._shards)
        rows = [
            table["index"].filter(pc.and_(pc.equal(table["feature"], feature), table["is_new"])) for table in tables
        ]
        return np.concatenate([np.empty(0, np.int64), *(each.to_numpy() for each in rows)])


def with_activity_columns(entries: pa.Table) -> pa.Table:
    for field in ACTIVITY_SCHEMA:
        if field.name not in entries.column_names:
            entries = entries.append_column(field, [pa.nulls(entries.num_rows, field.type)])
    return entries
