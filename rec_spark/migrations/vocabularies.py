"""Converts a shard of a vocabulary to the newest format, as the shard is read."""

from collections.abc import Callable

import pyarrow as pa


def upgraded_shard(entries: pa.RecordBatch, with_digests: Callable[[pa.Table], pa.Table]) -> pa.RecordBatch:
    """Formats 1 and 2 hold each entry's `key` as text, and no digests."""
    if "key" not in entries.schema.names:
        return entries
    table = with_digests(pa.Table.from_batches([entries]))
    return pa.record_batch([values.combine_chunks() for values in table.columns], schema=table.schema)
