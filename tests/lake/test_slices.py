import weakref

import numpy as np
import pyarrow as pa
import pytest

from rec_spark.lake.blocks import blocks_batch, blocks_by_bucket, rejoined, sliced


@pytest.mark.parametrize("slices_per_batch", [1, 2, 7, 1000])
def test_blocks_come_back_whole_however_spark_batches_their_slices(slices_per_batch):
    generator = np.random.default_rng(0)
    sent = [
        {bucket: generator.bytes(size) for bucket, size in enumerate(generator.permutation([1, 4096, 4097, 30_000]))}
        for _ in range(3)
    ]

    slices = pa.Table.from_batches(list(sliced(map(blocks_batch, sent), first_position=2**40)))
    shuffled = slices.take(generator.permutation(len(slices))).sort_by(
        [("bucket", "ascending"), ("position", "ascending")]
    )
    received = blocks_by_bucket(rejoined(shuffled.to_batches(slices_per_batch)))

    assert max(map(len, slices["slice"].to_pylist())) == 4096
    assert {bucket: [block.to_pybytes() for block in blocks] for bucket, blocks in received} == {
        bucket: [each[bucket] for each in sent] for bucket in range(4)
    }


def test_a_batch_keeps_no_block_alive():
    block = np.zeros((3, 2), np.int32)
    reference = weakref.ref(block)

    blocks_batch({0: block})
    del block

    assert reference() is None
