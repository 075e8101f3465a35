"""Every command, with the limits of Databricks's serverless compute. The tests run in order, on one server."""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest
import yaml

from rec_spark import Pipeline, RecSparkError
from rec_spark.cli import main
from rec_spark.synthetic.ratings import generate_ratings
from tests.commands import CHECKOUT
from tests.configs import ratings_config
from tests.families import check_storefront, write_forecaster, write_retriever, write_text_classifier
from tests.notebooks import run_notebook
from tests.serverless import serverless_session
from tests.shop import assert_same_lists, lists_of

pytestmark = [pytest.mark.serverless, pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")]


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("server")
    with serverless_session(folder) as (spark, peaks), pytest.MonkeyPatch.context() as patch:
        # The workspace's own MLflow is not there.
        for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
            patch.setenv(name, f"sqlite:///{folder}/mlflow.db")
        yield SimpleNamespace(spark=spark, peaks=peaks)


@pytest.fixture(scope="module")
def spark(server):
    return server.spark


@pytest.fixture(scope="module")
def shop(spark, tmp_path_factory):
    """A retriever, trained on two ranks by one command for each stage."""
    folder = tmp_path_factory.mktemp("shop")
    conf = write_retriever(folder, processes=2)
    for stage in ("ingest", "prepare", "train", "evaluate", "register"):
        assert main([stage, conf]) == 0
    summary = json.loads((folder / "work/shop/summary.json").read_text())
    return SimpleNamespace(folder=folder, conf=conf, pipeline=Pipeline.from_yaml(conf), summary=summary)


@pytest.fixture
def too_large_for_a_worker(monkeypatch):
    """Return a function after which every model counts as that."""
    return lambda: monkeypatch.setattr("rec_spark.lake.inference._MOST_BYTES_ON_SERVERLESS", 0)


def test_a_retriever_learns_on_two_ranks_of_the_notebooks_machine(shop):
    (outcome,) = (shop.folder / "work/shop/runs").glob("*/outcome.json")

    assert len(json.loads(outcome.read_text())["peak_memory"]) == 2
    assert shop.summary["metrics"]["ndcg_at_10"] > shop.summary["metrics"]["baseline_ndcg_at_10"]


def test_workers_and_the_driver_give_the_registered_models_lists(shop, too_large_for_a_worker):
    on_workers = lists_of(shop.pipeline.recommend(top=3))
    too_large_for_a_worker()
    on_driver = lists_of(shop.pipeline.recommend(top=3))

    model = mlflow.pyfunc.load_model(shop.summary["model_uri"])
    served = model.predict({"userId": list(on_workers)}, {"top": 3, "scores": True})
    assert_same_lists(served, list(on_workers.values()))
    assert_same_lists(served, [on_driver[user] for user in on_workers])


def test_every_item_has_a_vector_and_a_similar_item(shop):
    assert main(["similar", shop.conf, "--top", "1", "--output", str(shop.folder / "similar.csv")]) == 0
    vectors = shop.pipeline.vectors("candidate").toPandas()

    similar = pd.read_csv(shop.folder / "similar.csv", dtype=str)
    assert sorted(similar.itemId) == sorted(vectors.itemId) == sorted(map(str, range(48)))
    assert (similar.itemId != similar.similar_itemId).all()


def test_the_commands_that_look_after_a_model(shop, in_process, capsys):
    user = pd.read_csv(shop.folder / "purchases.csv").userId[:1]
    user.to_csv(shop.folder / "gone.csv", index=False)

    assert main(["plan", shop.conf, "--gpus", "8"]) == 0
    assert main(["promote", shop.conf, "--version", "1"]) == 0
    assert shop.pipeline.refresh().startswith("models:/shop/")
    assert main(["clean", shop.conf, "--keep", "1"]) == 0
    assert main(["forget", shop.conf, "--input", str(shop.folder / "gone.csv")]) == 0
    assert user[0] not in set(shop.pipeline.recommend(top=1).toPandas().userId)
    assert main(["forget", shop.conf, "--input", str(shop.folder / "gone.csv"), "--purge", "--yes"]) == 0
    assert not list((shop.folder / "work/shop").glob("runs/*"))


def test_a_ranker_is_tuned_measured_and_scored_on_the_driver(spark, in_process, tmp_path, too_large_for_a_worker):
    too_large_for_a_worker()
    ratings = generate_ratings(6000, users=60, items=40)
    spark.createDataFrame(ratings).write.format("delta").saveAsTable("default.ratings")
    tune = {"trials": 2, "space": {"model.dim": [8, 16]}}
    pipeline = Pipeline(ratings_config(tmp_path, "default.ratings", train={"epochs": 4}, tune=tune))

    result = pipeline.tune()
    pipeline.score("default.ratings", "default.scores")

    scored = spark.table("default.scores").toPandas()
    served = mlflow.pyfunc.load_model(result.model_uri).predict(scored[["userId", "movieId"]])
    assert result.metrics["auroc"] > 0.7
    assert len(scored) == len(ratings)
    np.testing.assert_allclose(scored.score, served, atol=1e-5)


def test_the_bundles_serverless_notebook(spark, in_process, tmp_path):
    job = yaml.safe_load((CHECKOUT / "databricks.yml").read_text())["targets"]["serverless"]["resources"]["jobs"]
    path = CHECKOUT / job["two_tower"]["tasks"][0]["notebook_task"]["notebook_path"]
    spark.createDataFrame(generate_ratings(600, users=20, items=90)).write.format("delta").saveAsTable("default.few")

    result, shown = run_notebook(path, spark, volumes_root=tmp_path, source="few", settings={"mlflow.gate": False})

    assert (result.model_uri, shown.count()) == ("models:/spark_catalog.default.retriever/1", 20 * 10)


def test_a_forecaster(spark, in_process, tmp_path):
    pipeline = Pipeline.from_yaml(write_forecaster(tmp_path))

    result = pipeline.run()

    forecasts = pipeline.forecast().toPandas().sort_values(["store", "day"])
    served = mlflow.pyfunc.load_model(result.model_uri).predict(pd.read_csv(tmp_path / "demand.csv"))
    assert len(forecasts) == 4 * 7
    np.testing.assert_allclose(forecasts.forecast, served.sort_values(["store", "day"]).forecast, rtol=1e-4)


def test_a_blend_answers_a_shops_questions_and_follows_a_stream(spark, tmp_path):
    check_storefront(spark, tmp_path, ["trending", "repeats", "neighbours"])


def test_a_text_classifier(spark, in_process, tmp_path):
    conf = write_text_classifier(tmp_path)

    assert main(["run", conf]) == 0
    assert main(["score", conf, "--input", str(tmp_path / "reviews.csv"), "--output", str(tmp_path / "out.csv")]) == 0

    scored = pd.read_csv(tmp_path / "out.csv")
    assert len(scored) == 600
    assert (scored.prediction == scored.label).mean() > 0.8


def test_init_and_doctor(spark, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    generate_ratings(500, users=20, items=40).to_csv("ratings.csv", index=False)

    assert main(["init", "ratings.csv"]) == 0
    assert main(["doctor"]) == 0

    assert "type: auto" in next(Path().glob("*.yaml")).read_text()
    report = capsys.readouterr().out
    assert 'Databricks serverless, where this installs rec_spark: %pip install "WHEEL[torch211]"' in report
    assert f"the server is Spark {spark.version}" in report


def test_what_serverless_cannot_do_is_refused_with_advice(spark, tmp_path):
    (tmp_path / "rows.json").write_text('{"userId": 1, "movieId": 2, "rating": 3, "note": 1, "Note": 2}\n')
    generate_ratings(500, users=20, items=40).to_csv(tmp_path / "ratings.csv", index=False)

    with pytest.raises(RecSparkError, match="Rename them, or save the rows as Parquet"):
        Pipeline(ratings_config(tmp_path, tmp_path / "rows.json")).ingest()
    with pytest.raises(RecSparkError, match=r"Remove train\.on_driver"):
        Pipeline(ratings_config(tmp_path, tmp_path / "ratings.csv", train={"on_driver": False})).run()


def test_no_worker_took_more_than_a_gigabyte(server, shop, capsys):
    with capsys.disabled():
        print(f"\nEach Python worker's peak memory, in MB: {sorted(server.peaks.values(), reverse=True)}")

    assert 300 < max(server.peaks.values()) < 1024
