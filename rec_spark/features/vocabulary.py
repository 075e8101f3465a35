"""Every feature's known ids, in memory-mapped files that a host's processes share.

Entries are sorted by the hash of the feature and the key, and cut into parts by the hash's first bits. So Spark
writes the parts in parallel, and one search looks up all the features of a request.
"""

from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark import storage
from rec_spark.features.hashing import HASH_BITS

NULL_INDEX, UNKNOWN_INDEX, FIRST_INDEX = 0, 1, 2
SCHEMA = pa.schema([("hash", pa.int64()), ("feature", pa.int32()), ("key", pa.large_string()), ("index", pa.int32())])


def part_name(number: int) -> str:
    return f"vocabulary-{number:05}.arrow"


def write_part(folder: str, number: int, entries: pa.Table) -> None:
    entries = entries.select(SCHEMA.names).cast(SCHEMA).sort_by("hash").combine_chunks()
    with storage.replacing(storage.join(folder, part_name(number))) as file, pa.ipc.new_file(file, SCHEMA) as writer:
        writer.write_table(entries)


class _Part:
    def __init__(self, path: Path) -> None:
        entries = pa.ipc.open_file(pa.memory_map(str(path))).get_batch(0)
        self.hashes: np.ndarray = entries["hash"].to_numpy()
        self.indices: np.ndarray = entries["index"].to_numpy()
        self.keys: pa.Array = entries["key"]

    def look_up(self, keys: pa.Array, hashes: np.ndarray) -> np.ndarray:
        indices = np.full(len(hashes), UNKNOWN_INDEX, np.int32)
        sought, places = np.arange(len(hashes)), np.searchsorted(self.hashes, hashes)
        # Keys that share a hash stand side by side. Nearly always, one round is enough.
        while len(sought):
            same_hash = (places < len(self.hashes)) & (self.hashes.take(places, mode="clip") == hashes[sought])
            sought, places = sought[same_hash], places[same_hash]
            found = pc.equal(self.keys.take(places), keys.take(sought)).to_numpy(zero_copy_only=False)
            indices[sought[found]] = self.indices[places[found]]
            sought, places = sought[~found], places[~found] + 1
        return indices


class Vocabulary:
    """The parts in a local folder: those of the 2**`part_bits` that hold any entry."""

    def __init__(self, folder: Path, *, part_bits: int, parts: tuple[int, ...]) -> None:
        self._shift = HASH_BITS - part_bits
        self._parts = {number: _Part(folder / part_name(number)) for number in parts}

    def look_up(self, keys: pa.StringArray, hashes: np.ndarray) -> np.ndarray:
        """The index of each key, or `UNKNOWN_INDEX`."""
        indices = np.full(len(hashes), UNKNOWN_INDEX, np.int32)
        # Searching in order also keeps to pages that the last search touched.
        order = np.argsort(hashes)
        numbers = hashes[order] >> self._shift
        for chosen in np.split(order, np.flatnonzero(np.diff(numbers)) + 1):
            if len(chosen) and (part := self._parts.get(int(hashes[chosen[0]]) >> self._shift)):
                indices[chosen] = part.look_up(keys.take(chosen).cast(pa.large_string()), hashes[chosen])
        return indices
