"""`register` beside the user's own use of MLflow, and against what Unity Catalog does differently."""

import os
import shutil
import sqlite3
from pathlib import Path

import mlflow
import pytest

from rec_spark import Pipeline, RecSparkError, storage
from rec_spark.cli import main
from rec_spark.config.load import parse_config
from rec_spark.stages import register
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.workspace import layout
from rec_spark.workspace.model_copies import model_at, model_with_alias
from rec_spark.workspace.tracking import Tracking
from tests.configs import ratings_config
from tests.ranks import launch_here

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def pipeline(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("registry")
    settings = ratings_config(
        folder, train={"max_steps": 2, "reader": "arrow"}, mlflow={"gate": False, "experiment": "the team's"}
    )
    pipeline = Pipeline(settings, source=generate_ratings(500, users=20, items=20))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        pipeline.run()
    return pipeline


def version_of(result):
    return result.model_uri.rpartition("/")[2]


def test_register_leaves_the_users_experiment_and_run_as_they_are(pipeline, monkeypatch):
    pipeline._context.tracking.make_default()
    monkeypatch.setattr(mlflow.tracking.fluent, "_active_experiment_id", None)
    monkeypatch.setenv("MLFLOW_EXPERIMENT_ID", "0")
    own_experiment = mlflow.set_experiment("the user's").experiment_id

    with mlflow.start_run() as own_run:
        result = pipeline.register(force=True)
        assert mlflow.active_run() is own_run

    client = mlflow.MlflowClient()
    assert own_run.info.experiment_id == own_experiment != client.get_run(result.run_id).info.experiment_id
    assert client.get_model_version("movies", version_of(result)).run_id == result.run_id


def test_a_run_is_logged_in_the_experiment_that_the_config_names(pipeline):
    result = pipeline.register()

    client = mlflow.MlflowClient(result.tracking_uri)
    assert client.get_experiment(client.get_run(result.run_id).info.experiment_id).name == "the team's"


def test_load_model_finds_the_new_version_though_the_environment_names_no_store(pipeline):
    uri = pipeline.register().model_uri

    assert len(mlflow.pyfunc.load_model(uri).predict({"userId": [1], "movieId": [1]})) == 1
    assert "MLFLOW_TRACKING_URI" not in os.environ


def test_the_layout_names_all_that_a_run_and_a_repeated_output_leave_and_clean_keeps_the_run(pipeline, tmp_path):
    folder = Path(pipeline._context.folder)
    for _ in range(2):
        pipeline.score(generate_ratings(9, users=3, items=3), tmp_path / "scores.csv")
    before = sorted(folder.glob("*/*"))
    (conf := tmp_path / "conf.yaml").write_text(pipeline.config.model_dump_json(exclude_unset=True))

    assert main(["clean", str(conf), "--keep", "1"]) == 0

    assert set(os.listdir(folder)) <= set(layout.PIPELINE_ENTRIES)
    subfolders = [path.name for path in folder.iterdir() if path.is_dir()]
    assert sorted(folder / path for name in subfolders for path in layout.own_entries(str(folder), name)) == before


def test_a_version_whose_upload_was_cut_short_is_not_taken(pipeline):
    cut_short = version_of(pipeline.register())
    with sqlite3.connect(Path(pipeline.config.workspace, "mlflow.db")) as database:
        database.execute("UPDATE model_versions SET status = 'PENDING_REGISTRATION'")

    assert int(version_of(pipeline.register())) == int(cut_short) + 1


def test_a_long_verdict_is_cut_in_the_tag_and_whole_in_the_result(pipeline, monkeypatch):
    monkeypatch.setattr(register, "decide_promotion", lambda *_: (False, "x" * 2000))

    result = pipeline.register(force=True)

    assert len(mlflow.MlflowClient().get_model_version("movies", version_of(result)).tags["verdict"]) == 250
    assert len(result.reason) == 2000


def test_in_unity_catalog_an_alias_is_found_whatever_its_case(pipeline, monkeypatch):
    context = pipeline._context
    assert model_with_alias(context, "Champion") is None

    monkeypatch.setattr(context.tracking, "is_unity_catalog", True)

    assert model_with_alias(context, "Champion").version == context.tracking.aliases()["champion"]


def test_a_model_is_registered_and_served_with_no_copy_on_the_drivers_disk(pipeline, monkeypatch):
    context, staged_files = pipeline._context, []
    upload, download = mlflow.MlflowClient.log_model_artifacts, mlflow.artifacts.download_artifacts

    def recording_upload(client, model_id, folder):
        staged_files.extend(path.is_symlink() for path in Path(folder, "artifacts").rglob("*") if path.is_file())
        upload(client, model_id, folder)

    monkeypatch.setattr(mlflow.MlflowClient, "log_model_artifacts", recording_upload)
    monkeypatch.setattr(mlflow.artifacts, "download_artifacts", None)
    uri = pipeline.register(force=True).model_uri
    copy = Path(context.path(model_at(context, uri).folder))
    assert len(staged_files) > 5 and all(staged_files)
    assert not any(path.is_symlink() for path in Path(context.workspace).rglob("*"))

    # Once a part of the original is gone, the registry's files are used.
    monkeypatch.setattr(mlflow.artifacts, "download_artifacts", download)
    size, tile = storage.size(str(copy)), next(Path(context.path("runs")).glob("*/model-float32/tiles/*"))
    shutil.rmtree(copy)
    hidden = tile.rename(Path(context.folder, tile.name))
    model_at(context, uri)
    hidden.rename(tile)
    assert storage.size(str(copy)) == size


def tracking_of(folder, **section):
    config = parse_config(ratings_config(folder, mlflow=section))
    return Tracking(config, config.workspace)


def test_the_open_source_unity_catalog_is_refused(tmp_path):
    with pytest.raises(RecSparkError, match="has no aliases or tags"):
        tracking_of(tmp_path, registry_uri="uc:http://127.0.0.1:1")
