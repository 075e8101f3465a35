"""The main job, from a CSV file through two real ranks to the registry."""

import json
import re
from pathlib import Path

import mlflow
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from rec_spark import Pipeline, RecSparkError
from rec_spark.cli import main
from rec_spark.datasets.splitting import split_rows
from rec_spark.synthetic.criteo import CARDINALITIES, criteo_rows, write_criteo
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest, PrepareManifest, TrainManifest
from tests.configs import ratings_config

pytestmark = pytest.mark.core


def test_the_summary_has_the_metrics_that_scikit_learn_finds_on_the_test_rows(movies):
    context = Context(movies.pipeline.config)
    test = split_rows(context, context.config, context.last_manifest(IngestManifest)).in_split("test").toPandas()
    liked, rate = (
        test.rating >= context.last_manifest(PrepareManifest).label.threshold,
        context.last_manifest(PrepareManifest).label.mean,
    )
    context.tracking.make_default()

    scores = mlflow.pyfunc.load_model(movies.result.model_uri).predict(test[["userId", "movieId"]])

    summary = json.loads((movies.folder / "work/movies/summary.json").read_text())
    assert (summary["model_uri"], summary["tracking_uri"]) == (
        "models:/movies/1",
        f"sqlite:///{movies.folder}/work/mlflow.db",
    )
    expected = {"auroc": roc_auc_score(liked, scores), "log_loss": log_loss(liked, scores)}
    expected |= {"baseline_auroc": 0.5, "baseline_log_loss": log_loss(liked, [rate] * len(liked))}
    assert {name: summary["metrics"][name] for name in expected} == pytest.approx(expected, abs=1e-4)
    # Each user's and each item's mean is all that biases can learn.
    rated = movies.ratings.rating.groupby
    additive = test.userId.astype(int).map(rated(movies.ratings.userId).mean())
    additive += test.movieId.astype(int).map(rated(movies.ratings.movieId).mean())
    assert expected["auroc"] > roc_auc_score(liked, additive) + 0.05


def test_mlflow_has_the_parameters_the_curves_and_the_sharding_plan(movies):
    client = mlflow.MlflowClient(movies.result.tracking_uri)
    run = client.get_run(movies.result.run_id)

    assert run.info.status == "FINISHED"
    assert {
        "train.processes": "2",
        "data.delta_version": "0",
        "model.type": "two_tower",
    }.items() <= run.data.params.items()
    assert {"train/loss", "train/learning_rate", "device/memory_gb", "evaluation/auroc"} <= set(run.data.metrics)
    for name in ("train/epoch_loss", "validation/auroc", "validation/log_loss"):
        assert len(client.get_metric_history(run.info.run_id, name)) == 6
    plan = Path(client.download_artifacts(run.info.run_id, "sharding_plan.txt")).read_text()
    assert set(re.findall(r"table_wise +host +(\d)", plan)) == {"0", "1"}
    assert client.get_model_version_by_alias("movies", "champion").run_id == run.info.run_id


def test_running_again_skips_every_stage(movies, capsys):
    assert main(["run", str(movies.conf)]) == 0

    assert capsys.readouterr().err.count("Nothing has changed") == 5


def test_a_stage_says_which_stage_must_come_first(movies, capsys):
    assert main(["train", str(movies.conf), "--set", "name=other"]) == 1
    assert "has no result of prepare. Run `rec-spark prepare` first" in capsys.readouterr().err
    assert main(["train", str(movies.conf), "--set", "split.seed=5"]) == 1
    assert "has changed since prepare ran" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("train", "message"),
    [
        ({"processes": 3, "on_driver": False}, "train.processes is 3, but the cluster can run only 2 task"),
        ({"processes": 99, "accelerator": "gpu"}, "Training needs 99 GPU"),
        ({"sharding": "row_wise", "accelerator": "cpu"}, "row_wise, which needs CUDA"),
    ],
)
def test_what_cannot_run_is_refused_before_the_launch(movies, train, message):
    with pytest.raises(RecSparkError, match=message):
        Pipeline.from_yaml(movies.conf, overrides={"train": train}).train()


@pytest.mark.slow
def test_a_nan_loss_on_a_real_rank_is_shown_by_the_driver_and_registers_nothing(movies):
    diverging = Pipeline.from_yaml(movies.conf, overrides={"train.optimizer": "sgd", "train.learning_rate": 1e20})

    with pytest.raises(RecSparkError, match=r"Rank \d failed: The loss became NaN"):
        diverging.run()

    client = mlflow.MlflowClient(movies.result.tracking_uri)
    assert [int(version.version) for version in client.search_model_versions()] == [1]
    assert client.search_runs([client.get_experiment_by_name("movies").experiment_id])[0].info.status == "FAILED"
    assert Context(movies.pipeline.config).last_manifest(TrainManifest).best.mlflow_run == movies.result.run_id


@pytest.mark.slow
def test_the_criteo_recipe_trains_exports_int8_and_scores_a_file_with_no_label(spark, in_process, tmp_path):
    write_criteo(tmp_path / "day_0.gz", 12_000)
    write_criteo(tmp_path / "day_1", 2_000, seed=1)
    lines = (tmp_path / "day_1").read_text().splitlines(keepends=True)
    (tmp_path / "test.txt").write_text("".join(line.partition("\t")[2] for line in lines))
    small = {
        "model.layers": [32],
        "train.batch_size": 256,
        "train.max_steps": 120,
        "train.eval_every": 40,
        "train.learning_rate": 0.01,
    }
    locations = {
        "workspace": str(tmp_path),
        "data.source": str(tmp_path / "day_0.gz"),
        "data.test": str(tmp_path / "day_1"),
    }
    settings = small | locations | {"mlflow.model_name": "main.ads.clicks"}
    exact = Pipeline.from_yaml("conf/criteo_wide_deep.yaml", overrides=settings).run()
    pipeline = Pipeline.from_yaml("conf/criteo_wide_deep.yaml", overrides=settings | {"train.export": "int8"})

    result = pipeline.run()
    pipeline.score(tmp_path / "test.txt", tmp_path / "scores.csv")

    assert (result.model_uri, result.run_id) == ("models:/main.ads.clicks/2", exact.run_id)
    assert result.metrics["float32_auroc"] == exact.metrics["auroc"] > 0.65
    assert 0 < abs(result.metrics["auroc"] - exact.metrics["auroc"]) < 0.001
    scored = pd.read_csv(tmp_path / "scores.csv")
    assert roc_auc_score([int(line[0]) for line in lines], scored.score) == pytest.approx(
        result.metrics["auroc"], abs=1e-4
    )


@pytest.mark.slow
def test_a_users_own_class_ranks_lists_and_travels_with_the_registered_model(spark, in_process, tmp_path):
    from tests.isolated import predict_in_isolation

    sections = {
        "label": {"column": "rating", "group": "userId"},
        "features": {"categorical": ["movieId"]},
        "model": {"type": "tests.outside_ranker.Factorization", "loss": "listnet", "scale": 0.5},
    }
    frame = spark.createDataFrame(generate_ratings(8000, users=400, items=30))

    result = Pipeline(ratings_config(tmp_path, **sections), source=frame).run()

    assert result.metrics["ndcg_at_10"] > result.metrics["baseline_ndcg_at_10"] + 0.05
    request = {"movieId": [1, 2, 999]}
    here = mlflow.pyfunc.load_model(result.model_uri).predict(request)
    assert predict_in_isolation(mlflow.artifacts.download_artifacts(result.model_uri), request, tmp_path) == here


def test_generated_clicks_are_long_tailed_and_walk_through_every_value():
    rows = criteo_rows(150_000).to_pandas()

    for position, cardinality in enumerate(CARDINALITIES, 1):
        distinct = rows[f"C{position}"].nunique()
        assert min(cardinality, len(rows) // 7) <= distinct <= cardinality
    assert rows.C1.value_counts().head(100).sum() > len(rows) / 5
