"""Ids that come and go: who keeps a row, who gives one up, and what the next holder starts from."""

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from pyspark.sql import functions as F

from rec_spark import Pipeline
from rec_spark.bundle.tiles import whole_weights
from rec_spark.config.features import Features
from rec_spark.features.encoder import Encoder
from rec_spark.features.fitted import Turnover
from rec_spark.features.vocabulary import UNKNOWN_INDEX
from rec_spark.recommenders.fitting.features import fit_features
from rec_spark.recommenders.fitting.turnover import Churn
from rec_spark.training.recommenders import learner
from rec_spark.workspace.manifests import TrainManifest

DAY = 86_400
FEATURES = Features(categorical=[{"column": "idle", "max_idle": "3d"}, {"column": "capped", "max_size": 4}, "plain"])


def fit(spark, events, folder, parent=None):
    """Fit three features on the same pairs of an id and a day."""
    rows = spark.createDataFrame(events, "id string, day long").select(
        *(F.col("id").alias(name) for name in FEATURES.names),
        F.timestamp_seconds(F.col("day") * DAY).alias("time"),
        F.lit(1.0).alias("one"),
    )
    others, scratch = f"{folder}-others", f"{folder}-scratch"
    features, _ = fit_features(
        rows,
        FEATURES,
        label="one",
        min_count=1,
        max_rows=20,
        folder=others,
        scratch=scratch,
        parent_folder=parent,
        skipped=(0, 1),
    )
    churn = Churn(dict(enumerate(FEATURES.categorical[:2])), 1, "time", parent, scratch)
    churn.renumber(rows, features, others, str(folder), keys_per_shard=4)
    encoder = Encoder(str(folder))
    indices = {name: encoder.indices_of(name, pa.array(list("abcdefg"))).tolist() for name in FEATURES.names}
    return encoder, indices


@pytest.mark.core
def test_idle_and_stale_ids_give_up_their_rows_and_living_ones_stay(spark, tmp_path):
    first = [("a", 1)] * 4 + [("b", 3)] * 3 + [("c", 2)] * 2 + [("d", 3)]
    _, before = fit(spark, first, tmp_path / "first")

    encoder, after = fit(
        spark, [*first, ("d", 5), ("e", 5), ("e", 4), ("f", 5)], tmp_path / "second", str(tmp_path / "first")
    )

    unknown = UNKNOWN_INDEX
    assert before["idle"] == before["capped"] == before["plain"] == [2, 3, 4, 5, unknown, unknown, unknown]
    # Only a has been idle for over three days. The full table gives up its two stalest, a and c.
    assert after["idle"] == [unknown, 3, 4, 5, 2, 6, unknown]
    assert after["capped"] == [unknown, 3, unknown, 5, 2, 4, unknown]
    assert after["plain"] == [2, 3, 4, 5, 6, 7, unknown]
    assert [(feature.rows, feature.turnover) for feature in encoder.features.ids] == [
        (7, Turnover(added=2, retired=1)),
        (6, Turnover(added=2, retired=2)),
        (8, None),
    ]
    assert sorted(encoder.vocabulary.new_indices(1)) == [2, 4]


def night(number, generator):
    """Forty items are on sale, and each night the four oldest make way for new ones, which everyone wants."""
    items = 4 * number + np.concatenate([np.arange(40).repeat(10), np.arange(36, 40).repeat(60)])
    seconds = 1_700_000_000 + number * DAY + generator.integers(DAY // 2, size=len(items))
    return pd.DataFrame({"userId": generator.integers(30, size=len(items)), "itemId": items, "timestamp": seconds})


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_a_new_item_starts_from_a_reset_row_of_a_full_table_and_is_recommended(spark, tmp_path, monkeypatch):
    generator, started = np.random.default_rng(0), {}
    settings = {
        "name": "nights",
        "mlflow": {"gate": False},
        "workspace": str(tmp_path),
        "split": {"method": "random"},
        "data": {"time": "timestamp", "window": "1d", "repeats": True},
        "features": {"categorical": ["userId", {"column": "itemId", "max_size": 40}]},
        "model": {"type": "two_tower", "query": ["userId"], "candidate": ["itemId"], "dim": 8},
        "train": {"epochs": 3, "init_from": "champion"},
        "evaluate": {"als": False},
    }
    original = learner.warm_start_tables

    def watched(sharded, *arguments):
        original(sharded, *arguments)
        started.update({name: (weights.clone(), state.clone()) for name, _, weights, state in sharded.local_shards()})

    monkeypatch.setattr(learner, "warm_start_tables", watched)
    Pipeline(settings, source=night(0, generator)).run()
    parent = TrainManifest.read(str(tmp_path / "nights/train.json"))

    result = Pipeline(settings, source=night(1, generator)).run()

    assert (result.ids_added, result.ids_retired) == ({"userId": 0, "itemId": 4}, {"userId": 0, "itemId": 4})
    earlier = whole_weights(tmp_path / "nights" / parent.best.weights)["table1"]
    reused = Encoder(str(tmp_path / "nights" / parent.features)).indices_of("itemId", pa.array([0, 1, 2, 3])).tolist()
    living = [row for row in range(2, 42) if row not in reused]
    weights, state = started["table1"]
    assert weights.shape == earlier.shape
    assert (weights[reused] == earlier[UNKNOWN_INDEX]).all()
    assert (weights[living] == earlier[living]).all()
    assert (state[reused] == 0).all()
    assert (state[living] > 0).all()
    (best,) = mlflow.pyfunc.load_model(result.model_uri).predict({"userId": [1]}, params={"top": 8})
    assert len(set(best) & {40, 41, 42, 43}) >= 2
