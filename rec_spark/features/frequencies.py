"""Counts of ids, as Arrow tables that can be cut by the ids' hashes, merged, and ranked."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.features.hashing import hash_keys, salt_of

SCHEMA = pa.schema([("hash", pa.int64()), ("feature", pa.int32()), ("key", pa.large_string()), ("count", pa.int64())])


def count_keys(keys: pa.StringArray, *, feature: int, name: str) -> pa.Table:
    """Count the distinct keys of the feature with this index and name. Nulls are left out."""
    coded = keys.dictionary_encode()
    distinct = coded.dictionary
    counts = np.bincount(coded.indices.drop_null().to_numpy(), minlength=len(distinct))
    features = np.full(len(distinct), feature, np.int32)
    return pa.table(
        [hash_keys(distinct, salt_of(name)), features, distinct.cast(pa.large_string()), counts], schema=SCHEMA
    )


def merged(tables: Sequence[pa.Table]) -> pa.Table:
    """Add up the counts of equal ids. The result is sorted by hash, then by feature and key."""
    counts = pa.concat_tables([SCHEMA.empty_table(), *tables]).combine_chunks()
    if not counts.num_rows:
        return counts
    counts = pc.take(counts, np.argsort(counts["hash"].to_numpy()), boundscheck=False)
    has_new_hash = np.diff(counts["hash"].to_numpy()) != 0
    if (_is_new_id(counts) & ~has_new_hash).any():
        # Two ids share a hash, so their entries may alternate.
        counts = counts.sort_by([(name, "ascending") for name in ("hash", "feature", "key")])
        has_new_hash |= _is_new_id(counts)
    starts = np.flatnonzero(np.concatenate([[True], has_new_hash]))
    totals = np.add.reduceat(counts["count"].to_numpy(), starts)
    return counts.drop_columns(["count"]).take(starts).append_column("count", [totals])


def _is_new_id(counts: pa.Table) -> np.ndarray:
    """Return, for each entry after the first, whether its feature or its key differs from the one before."""
    keys = counts["key"].combine_chunks()
    has_new_key = pc.not_equal(keys[1:], keys[:-1]).to_numpy(zero_copy_only=False)
    return has_new_key | (np.diff(counts["feature"].to_numpy()) != 0)


def frequency_classes(counts: pa.Table) -> tuple[pa.Table, np.ndarray]:
    """Group the ids that have one feature and one count.

    Return each class's `feature`, `count` and `size`, ordered by feature and by falling count. Also return the order of
    the ids that puts them in those classes, and otherwise leaves them as they are.
    """
    features, frequencies = counts["feature"].to_numpy(), counts["count"].to_numpy()
    order = np.lexsort((-frequencies, features))
    features, frequencies = features[order], frequencies[order]
    starts = np.flatnonzero((np.diff(features, prepend=-1) != 0) | (np.diff(frequencies, prepend=0) != 0))
    sizes = np.diff(starts, append=len(order))
    return pa.table({"feature": features[starts], "count": frequencies[starts], "size": sizes}), order
