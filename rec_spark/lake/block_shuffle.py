"""Shuffle encoded rows of a fixed width in blocks. Spark would serialize and sort them one at a time."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from rec_spark.lake.blocks import blocks_batch, blocks_by_bucket
from rec_spark.lake.tasks import ArrowRows, batch_of

_ROWS_PER_BATCH = 16_384


def shuffled_in_blocks(
    encoded: ArrowRows,
    types: Mapping[str, str],
    partition: str,
    partitions: tuple[str, ...],
    *,
    buckets: int,
    tasks: int,
    has_lists: bool = False,
) -> ArrowRows:
    """Return the rows in buckets by their keys, each sorted by partition and key. A task holds one bucket at a time.

    The rows have columns of `int` and `float`, then one of `partitions`, and then `order` and `key`, which are dropped.
    With `has_lists`, the rows of a list share a key, which is kept, and are sorted by their order.
    """
    shuffle = _BlockShuffle([*types.items(), (partition, "string")], partitions, buckets, has_lists)
    return encoded.then(shuffle.pack).shuffled(tasks).then(shuffle.unpack)


@dataclass(frozen=True)
class _BlockShuffle:
    """A block is a matrix of 32-bit words. Each row has its numbers, its partition's number, and its sort keys."""

    fields: list[tuple[str, str]]
    partitions: tuple[str, ...]
    bucket_count: int
    has_lists: bool

    def pack(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        for batch in (batch for batch in batches if batch.num_rows):
            *numbers, partition, list_order, key = batch.columns
            keys = key.to_numpy()
            buckets = (keys % self.bucket_count).astype(np.min_scalar_type(self.bucket_count))
            order = np.argsort(buckets, kind="stable")
            columns = [values.to_numpy().view(np.int32) for values in numbers]
            columns.append(pc.index_in(partition, pa.array(self.partitions)).to_numpy())
            for values in [keys, list_order.to_numpy()] if self.has_lists else [keys]:
                columns += [values.astype(np.int32), (values >> 32).astype(np.int32)]
            rows = _transposed(np.stack(columns)).take(order, axis=0)
            blocks = np.split(rows, np.cumsum(np.bincount(buckets))[:-1])
            yield blocks_batch({bucket: block for bucket, block in enumerate(blocks) if len(block)})

    def unpack(self, batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        names = [name for name, _ in self.fields]
        for _, blocks in blocks_by_bucket(batches):
            rows = np.concatenate([np.frombuffer(block, np.int32) for block in blocks])
            rows = rows.reshape(-1, len(names) + (4 if self.has_lists else 2))
            keys, *list_order = rows[:, len(names) :].copy().view("<i8").T
            order = np.lexsort((*list_order, keys)) if self.has_lists else np.argsort(keys)
            order = order[np.argsort(rows[order, len(names) - 1].astype(np.int8), kind="stable")]
            for start in range(0, len(order), _ROWS_PER_BATCH):
                taken = order[start : start + _ROWS_PER_BATCH]
                *numbers, partition = _transposed(rows.take(taken, axis=0))[: len(names)]
                arrays = [
                    values.view(np.float32) if sql_type == "float" else values
                    for values, (_, sql_type) in zip(numbers, self.fields, strict=False)
                ]
                columns = dict(zip(names, [*arrays, pa.array(self.partitions).take(partition)], strict=True))
                yield batch_of(columns | {"key": keys[taken]} if self.has_lists else columns)


def _transposed(matrix: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(matrix.T)
