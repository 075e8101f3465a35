"""Spark's workers and the driver must apply a function alike."""

import os

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from rec_spark.lake.settings import with_settings
from rec_spark.lake.shards import map_groups
from rec_spark.lake.workers import Workers, scratch_for_driver

pytestmark = pytest.mark.core


@pytest.mark.parametrize("workers", [Workers(), Workers(max_tasks=1), Workers(on_driver=True)])
@pytest.mark.parametrize("row_count", [0, 200])
def test_each_group_arrives_whole_and_once_across_batches_and_tasks(spark, tmp_path, workers, row_count):
    generator = np.random.default_rng(row_count)
    rows = pd.DataFrame(
        {"value": generator.integers(2**55, size=row_count), "key": generator.integers(9, size=row_count)}
    )
    frame = spark.createDataFrame(rows.to_numpy().tolist(), "value long, key long")

    def add_up(group):
        return pa.table({"key": group["key"][:1], "total": [sum(group["value"].to_pylist())], "pid": [os.getpid()]})

    with (
        with_settings(spark, {"spark.sql.execution.arrow.maxRecordsPerBatch": "7"}),
        scratch_for_driver(lambda: str(tmp_path)),
    ):
        results = map_groups(frame, add_up, "key long, total long, pid long", tasks=3, workers=workers).collect()

    assert sorted((key, total) for key, total, _ in results) == list(rows.groupby("key").value.sum().items())
    assert all((pid == os.getpid()) == workers.on_driver for *_, pid in results)
    assert not (tmp_path / "inputs").exists()
