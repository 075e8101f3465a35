"""Blocks of many rows, which Spark shuffles as opaque bytes. A batch of blocks has the columns `bucket` and `block`."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.features.groups import ranks_within
from rec_spark.features.keys import offsets_of
from rec_spark.lake.arrow import concatenated
from rec_spark.lake.arrow_ipc import from_block, to_block

SLICES = "bucket int, position long, is_last boolean, slice binary"
"""Blocks travel in slices, since Spark puts 10,000 rows into a batch, and a worker must hold that."""
_SLICE_BYTES = 4096


def blocks_batch(blocks: Mapping[int, Any]) -> pa.RecordBatch:
    """Return a row for each bucket. A block is any object that has a buffer."""
    # `pa.array` never releases a memoryview, and so would keep every block alive.
    sizes = [memoryview(block).nbytes for block in blocks.values()]
    contents = _cut_at(pa.py_buffer(b"".join(blocks.values())), np.cumsum([0, *sizes]))
    return pa.record_batch([pa.array(blocks.keys(), pa.int32()), contents], ["bucket", "block"])


def blocks_by_bucket(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, Iterator[pa.Buffer]]]:
    """Yield each bucket with its blocks, which are read only as they are asked for."""
    rows = (row for batch in batches for row in zip(batch["bucket"].to_pylist(), batch["block"], strict=True))
    for bucket, bucket_rows in groupby(rows, key=lambda row: row[0]):
        yield bucket, (block.as_buffer() for _, block in bucket_rows)


def blocks_of(table: pa.Table, buckets: np.ndarray) -> pa.RecordBatch:
    """Cut a table into blocks, given each row's bucket. The rows of a block keep their order."""
    # NumPy sorts the narrowest integers in linear time.
    order = np.argsort(buckets.astype(np.min_scalar_type(buckets.max(initial=0))), kind="stable")
    table, sizes = pc.take(table, order, boundscheck=False), np.bincount(buckets)
    starts = np.cumsum(sizes) - sizes
    return blocks_batch({int(each): to_block(table.slice(starts[each], sizes[each])) for each in np.flatnonzero(sizes)})


def tables_by_bucket(batches: Iterable[pa.RecordBatch]) -> Iterator[tuple[int, pa.Table]]:
    """Yield each bucket with all the rows that `blocks_of` put into it."""
    for bucket, blocks in blocks_by_bucket(batches):
        yield bucket, pa.concat_tables(map(from_block, blocks)).combine_chunks()


def sliced(batches: Iterable[pa.RecordBatch], *, first_position: int) -> Iterator[pa.RecordBatch]:
    """Cut blocks into `SLICES`, without copying them."""
    for batch in (batch for batch in batches if batch.num_rows):
        offsets = offsets_of(batch["block"])
        counts = np.maximum(-(-np.diff(offsets) // _SLICE_BYTES), 1)
        blocks = np.repeat(np.arange(batch.num_rows), counts)
        places = ranks_within(blocks) - 1
        slices = _cut_at(batch["block"].buffers()[2], np.append(offsets[blocks] + _SLICE_BYTES * places, offsets[-1]))
        positions, first_position = first_position + np.arange(len(blocks)), first_position + len(blocks)
        columns = [batch["bucket"].take(blocks), positions, places == counts[blocks] - 1, slices]
        yield pa.record_batch(columns, ["bucket", "position", "is_last", "slice"])


def rejoined(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    """Turn `SLICES` that are sorted by bucket and position into blocks again."""
    unfinished: list[pa.RecordBatch] = []
    for batch in batches:
        ends = _ends_of_blocks(batch)
        if not len(ends):
            unfinished.append(batch)
            continue
        for whole in (concatenated([*unfinished, batch[: ends[0]]]), batch[ends[0] : ends[-1]]):
            slices, bounds = whole["slice"].cast(pa.binary()), np.append(0, _ends_of_blocks(whole))
            if whole.num_rows:
                blocks = _cut_at(slices.buffers()[2], offsets_of(slices)[bounds])
                yield pa.record_batch([whole["bucket"].take(bounds[:-1]), blocks], ["bucket", "block"])
        unfinished = [batch[ends[-1] :]] if ends[-1] < batch.num_rows else []


def _ends_of_blocks(slices: pa.RecordBatch) -> np.ndarray:
    return np.flatnonzero(slices["is_last"].to_numpy(zero_copy_only=False)) + 1


def _cut_at(content: pa.Buffer, offsets: np.ndarray) -> pa.Array:
    buffers = [None, pa.py_buffer(offsets.astype(np.int32)), content]
    return pa.Array.from_buffers(pa.binary(), len(offsets) - 1, buffers)
