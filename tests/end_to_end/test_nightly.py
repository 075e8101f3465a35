"""One pipeline, night after night."""

import json
import re
import shutil
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from sklearn.metrics import log_loss

from rec_spark import Pipeline, RecSparkError
from rec_spark.datasets.splitting import split_rows
from rec_spark.features.encoder import Encoder
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.workspace import locking
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, PrepareManifest
from rec_spark.workspace.model_copies import model_with_alias
from tests.ranks import launch_here

pytestmark = pytest.mark.slow
DAY, NEW_YEAR = 86_400, 1_704_067_200


def nightly(folder, **overrides):
    locations = {
        "workspace": str(folder),
        "data.source": str(folder / "in"),
        "data.joins": [{"source": str(folder / "movies.csv"), "key": "movieId", "static": True}],
    }
    small = {
        "split": {},
        "data.window": "3d",
        "train.batch_size": 256,
        "train.epochs": 4,
    }
    features = {"features.numeric": ["year"], "model.candidate": ["movieId", "genres", "year"]}
    return Pipeline.from_yaml("conf/nightly.yaml", overrides=locations | small | features | overrides)


@pytest.fixture(scope="module")
def nights(spark, tmp_path_factory):
    """Three nights that each bring new users and items, then one whose labels are shuffled."""
    folder, played = tmp_path_factory.mktemp("nightly"), []
    (folder / "in").mkdir()
    movies = pd.DataFrame({"movieId": range(2, 61), "genres": ["a|b", "c"] * 29 + ["a"], "year": range(1952, 2011)})
    movies.to_csv(folder / "movies.csv", index=False)
    ratings = generate_ratings(24_000, users=90, items=60)
    for night in range(4):
        rows = ratings[night::4].query(f"userId <= {50 + 20 * night} and movieId <= {40 + 10 * night}")
        rows = rows.assign(timestamp=NEW_YEAR + night * DAY + np.arange(len(rows)))
        if night == 3:
            rows["rating"] = np.random.default_rng(0).permutation(rows.rating)
        rows.to_csv(folder / f"in/{night}.csv", index=False)
        pipeline = nightly(folder, **{"data.window": "12h"} if night == 3 else {})
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("rec_spark.stages.runs.launch", launch_here)
            result = pipeline.run()
        if night == 0:
            first_scores = pipeline.score(ratings[["userId", "movieId"]].drop_duplicates(), checkpoint="best")
        context = Context(pipeline.config)
        ingested, prepared = context.last_manifest(IngestManifest), context.last_manifest(PrepareManifest)
        validation = (
            split_rows(context, context.config, ingested).in_split("validation").toPandas() if night == 1 else None
        )
        played.append(
            SimpleNamespace(result=result, rows=rows, ingested=ingested, prepared=prepared, validation=validation)
        )
    client = mlflow.MlflowClient(result.tracking_uri)
    return SimpleNamespace(played=played, folder=folder, client=client, context=context, first_scores=first_scores)


@pytest.fixture
def copied(nights, tmp_path):
    """Opens the pipeline in a copy of the workspace, which a test may change. It reads the original's sources."""
    workspace = shutil.copytree(nights.folder, tmp_path / "work")
    return partial(nightly, nights.folder, workspace=str(workspace))


def test_indices_and_scaling_stay_put_while_the_tables_grow(nights):
    encoders = [Encoder(nights.context.path(night.prepared.features)) for night in nights.played[:3]]
    ids = {
        "userId": pa.array(range(1, 91)),
        "movieId": pa.array(range(1, 91)),
        "genres": pa.nulls(90),
        "year": pa.array([1990] * 90),
    }

    first, second, third = (encoder.encode(ids) for encoder in encoders)

    for name, sizes in (("ids0", (50, 70, 90)), ("ids1", (40, 50, 60))):
        for encoded, size in zip((first, second, third), sizes, strict=True):
            assert sorted(encoded[name][:size]) == list(range(2, size + 2))
            assert encoded[name][:size].tolist() == third[name][:size].tolist()
    assert first["number0"][0] == third["number0"][0]


def test_the_warm_start_begins_at_the_scores_that_the_champion_gave_before_its_refit(nights):
    second = nights.played[1]

    rows = second.validation.astype({"userId": int, "movieId": int}).merge(nights.first_scores)

    logged = {
        point.step: point.value
        for point in nights.client.get_metric_history(second.result.run_id, "validation/log_loss")
    }
    assert logged[0] == pytest.approx(log_loss(rows.rating >= 3.5, rows.score), abs=1e-5)
    assert min(logged.values()) < logged[0]


def test_a_night_with_shuffled_labels_is_not_promoted_and_the_old_version_serves(nights):
    summary = json.loads((nights.folder / "nightly/summary.json").read_text())

    scored = nightly(nights.folder).score(pd.DataFrame({"userId": [1, 1], "movieId": [2, 1]}))

    assert [night.result.promoted for night in nights.played] == [True, True, True, False]
    assert (summary["promoted"], summary["model_uri"]) == (False, "models:/nightly/4")
    assert (list(scored), set(scored.model_version)) == (["userId", "movieId", "score", "model_version"], {"3"})
    joined = {"userId": [1, 1], "movieId": [2, 1], "genres": ["a|b", None], "year": [1952, None]}
    with nights.context.tracking.as_default():
        expected = mlflow.pyfunc.load_model("models:/nightly@champion").predict(joined)
    assert scored.sort_values("movieId", ascending=False).score.tolist() == pytest.approx(expected, abs=1e-6)


def test_a_challenger_meets_the_champion_from_before_its_refit_with_the_configs_margin(nights):
    assert re.search(r"version 2 before its refit is 0\.\d+, with a min_delta of 0\b", nights.played[2].result.reason)


def test_each_file_is_read_once_and_unmatched_rows_are_counted_and_kept(spark, nights):
    sizes, third = np.cumsum([len(night.rows) for night in nights.played]), nights.played[2]
    history = spark.sql(f"DESCRIBE HISTORY delta.`{nights.folder}/nightly/tables/raw`").orderBy("version").collect()

    assert [int(commit.operationMetrics["numOutputRows"]) for commit in history] == [
        len(night.rows) for night in nights.played
    ]
    assert sum(third.prepared.rows.values()) == sizes[2]
    assert list(third.result.unmatched.values()) == [
        sum((night.rows.movieId == 1).sum() for night in nights.played[:3])
    ]


def test_a_version_records_where_it_came_from_and_a_run_its_drift(nights):
    second, third = nights.played[1:3]
    version = nights.client.get_model_version("nightly", "3")

    assert (version.tags["started_from"], json.loads(version.tags["delta_versions"])["train"]) == ("2", 2)
    with nights.context.tracking.as_default():
        assert mlflow.models.Model.load(version.source).metadata["rec_spark"]["config"]["data"]["window"] == "3d"
    shares = [
        next(feature.null_share for feature in night.prepared.report if feature.name == "year")
        for night in (second, third)
    ]
    assert third.result.drift["year"]["null_share"] == pytest.approx(shares[1] - shares[0]) != 0


def test_an_output_replaces_one_partition_and_promote_rolls_back(spark, copied, tmp_path):
    pipeline, output = copied(), tmp_path / "scores"
    rows = spark.createDataFrame([(1, 2, "a", 1990)], "userId long, movieId long, genres string, year long")

    for day, version in (("it's monday", 3), ("tuesday", 2), ("it's monday", 1)):
        pipeline.promote(version)
        pipeline.score(rows, output, partition=f"day={day}")

    written = spark.read.format("delta").load(str(output)).select("day", "model_version").collect()
    assert sorted(map(tuple, written)) == [("it's monday", "1"), ("tuesday", "2")]


def test_a_changed_architecture_is_refused_with_the_difference(copied):
    pipeline = copied(**{"data.window": "12h", "model.dim": 64})

    with pytest.raises(RecSparkError, match=r"model\.dim was 32, and is 64"):
        pipeline.run()


def test_a_backfill_sees_nothing_later_starts_cold_and_leaves_the_alias(nights, copied, in_process):
    pipeline = copied(**{"data.as_of": "2024-01-02", "mlflow.gate": False, "train.epochs": 1, "train.refit": False})

    result = pipeline.run()

    context = Context(pipeline.config)
    prepared = context.last_manifest(PrepareManifest)
    assert (sum(prepared.rows.values()), prepared.parent) == (sum(len(night.rows) for night in nights.played[:2]), None)
    assert (result.promoted, context.tracking.aliases()) == (False, {"champion": "3"})


def test_clean_frees_old_runs_and_keeps_what_the_alias_and_the_last_run_need(spark, nights, copied):
    pipeline = copied()
    context = Context(pipeline.config)
    folder = Path(context.folder)
    last = json.loads((folder / "train.json").read_text())["fits"]["model"]["run"]

    pipeline.clean(keep=1)

    kept = {json.loads(path.read_text())["mlflow_run"]: path for path in (folder / "attempts").iterdir()}
    assert nights.played[2].result.run_id in kept
    # They are the champion's run, and the last run with its refit.
    assert (len(kept), len(list((folder / "runs").iterdir())), (folder / last).exists()) == (3, 3, True)
    pinned = model_with_alias(context, "champion").lineage.delta_versions["encoded"]
    champions = context.resolved(pinned).read(spark)
    assert len(champions.collect()) == sum(nights.played[2].prepared.rows.values())


def test_a_second_run_is_refused_while_the_first_is_at_work(tmp_path):
    with locking.exclusive(str(tmp_path / "nightly")), pytest.raises(RecSparkError, match="Another run is at work"):
        nightly(tmp_path).run()


def test_on_an_object_store_a_live_lease_refuses_and_a_dead_one_is_taken_over(tmp_path, monkeypatch):
    monkeypatch.setattr(locking, "HEARTBEAT_SECONDS", 0.2)
    (tmp_path / "leases").mkdir()
    (tmp_path / "leases/killed").write_text("its last beat")

    with locking.leased(str(tmp_path)):
        assert "killed" not in [path.name for path in (tmp_path / "leases").iterdir()]
        with pytest.raises(RecSparkError, match="Another run is at work"), locking.leased(str(tmp_path)):
            pass

    assert not list((tmp_path / "leases").iterdir())
