"""Each user's own items and each item's neighbours, against dense matrices."""

import numpy as np
import pandas as pd
import pytest
from pyspark.sql import functions as F

from rec_spark.past import proposals
from rec_spark.past.events import Events


def as_matrix(lists, like):
    rows = lists.toPandas().explode(["items", "scores"]).astype({"key": int, "items": int, "scores": float})
    return rows.pivot(index="key", columns="items", values="scores").reindex_like(like).fillna(0).to_numpy()


@pytest.mark.core
def test_taken_items_and_neighbours_are_right_in_several_buckets(spark, tmp_path, monkeypatch):
    monkeypatch.setattr(proposals, "_PAIRS_PER_BUCKET", 300)
    generator = np.random.default_rng(0)
    rows = pd.DataFrame({name: generator.integers(size, size=400) for name, size in [("user", 50), ("item", 12)]})
    rows["second"] = generator.permutation(400)
    frame = spark.createDataFrame(rows).withColumn("time", F.timestamp_seconds("second")).repartition(3)
    events = Events(frame, "user", "item", "time", F.lit(1.0))

    taken = proposals.taken_items(events, end=400 * 10**6, half_life=100, top=4, event_count=10**7)
    near = proposals.neighbours(taken, str(tmp_path))

    weights = rows.assign(weight=0.5 ** ((400 - rows.second) / 100)).pivot_table("weight", "user", "item", "sum")
    best = weights.where(weights.rank(axis=1, ascending=False) <= 4, 0)
    np.testing.assert_allclose(as_matrix(taken, best), best, rtol=1e-6)
    together = (best > 0).astype(int).T @ (best > 0).astype(int)
    cosines = together / (np.sqrt(np.outer(np.diag(together), np.diag(together))) + 10) * (1 - np.eye(12))
    np.testing.assert_allclose(as_matrix(near, cosines), cosines)
    assert all(row.scores == sorted(row.scores, reverse=True) for row in near.collect())
