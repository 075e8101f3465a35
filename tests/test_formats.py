"""What earlier releases stored. `tools/write_fixtures.py` made these files, and they never change."""

import json
import shutil
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss

from rec_spark import Pipeline, RecSparkError
from rec_spark.config.load import parse_config
from rec_spark.datasets.splitting import split_rows
from rec_spark.lake.splits import SPLIT
from rec_spark.records import Document
from rec_spark.stages.placement import Placement
from rec_spark.stages.runs import job_for
from rec_spark.testing.jobs import train_here
from rec_spark.training.job import JOB
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import (
    EvaluateManifest,
    IngestManifest,
    PrepareManifest,
    RegisterManifest,
    TrainManifest,
)

FIXTURES = Path(__file__).parent / "fixtures"
# These have a whole workspace with its registry, and the rows that made it.
WORKSPACES = [path.name for path in sorted(FIXTURES.glob("format-*.tar.xz")) if path.name != "format-1.tar.xz"]


def unpacked(name, folder):
    shutil.unpack_archive(FIXTURES / name, folder, filter="data")
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture(scope="module", params=["format-1.tar.xz", *WORKSPACES])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    return folder, unpacked(request.param, folder)


@pytest.fixture(params=[WORKSPACES[0], *(pytest.param(name, marks=pytest.mark.slow) for name in WORKSPACES[1:])])
def workspace(request, spark, tmp_path, monkeypatch, in_process):
    """A function that opens one of a fixture's pipelines with its rows, and returns it with what it once gave."""
    cases = unpacked(request.param, tmp_path)
    monkeypatch.chdir(tmp_path)

    def open_pipeline(name, overrides=None):
        config = parse_config(cases[name]["config"], overrides)
        return Pipeline(config, source=pd.read_parquet(f"{name}.parquet")), cases[name]

    return open_pipeline


@pytest.mark.parametrize("archive", [path.name for path in sorted(FIXTURES.glob("*.tar.xz"))])
def test_each_model_gives_the_answers_that_it_gave(archive, tmp_path):
    for name, case in unpacked(archive, tmp_path).items():
        answer = pd.DataFrame(mlflow.pyfunc.load_model(str(tmp_path / "models" / name)).predict(case["request"]))

        np.testing.assert_allclose(answer.select_dtypes("float"), case["answer"], rtol=1e-4, atol=1e-5, err_msg=name)


def test_a_catalogue_is_searched_in_the_order_of_its_scores(stored):
    model = mlflow.pyfunc.load_model(str(stored[0] / "models/towers"))

    (items,) = model.predict({"userId": [1], "age": [3]}, params={"top": 99})

    rows = {"userId": [1] * len(items), "age": [3] * len(items), "movieId": items, "tags": ["a|b"] * len(items)}
    assert len(set(items)) == len(items) >= 12
    assert (np.diff(model.predict(rows)) <= 1e-6).all()


def test_a_moved_workspace_opens_and_its_checkpoint_scores_and_trains_on(spark, tmp_path):
    case = unpacked("format-1.tar.xz", tmp_path)["dcn"]
    pipeline = Pipeline(case["config"] | {"workspace": str(tmp_path / "work")})
    context = Context(pipeline.config)
    ingested, prepared, trained, *_ = (
        context.last_manifest(stage)
        for stage in (IngestManifest, PrepareManifest, TrainManifest, EvaluateManifest, RegisterManifest)
    )

    scored = pipeline.score(pd.DataFrame(case["request"]), checkpoint="best")
    job = job_for(context, prepared, pipeline.config.variants()["model"], Placement(1, True, False, False))
    run = context.path(trained.best.run)
    job.model_copy(update={"train": job.train.model_copy(update={"max_steps": 6})}).write(f"{run}/{JOB}")

    np.testing.assert_allclose(scored[["score"]], case["answer"], atol=1e-5)
    assert context.resolved(ingested.sources["train"].table).read(spark).count() == 300
    assert train_here(run).steps == 6
    progress = json.loads(Path(run, "checkpoints/step-000000006/progress.json").read_text())
    assert list(progress["validations"]) == ["2", "4", "6"]


def test_a_workspace_skips_every_stage_and_gives_the_same_scores_and_lists(workspace, capsys):
    for name in ("towers", "ranker", "demand", "reviews"):
        pipeline, case = workspace(name)

        assert pipeline.run().metrics == case["metrics"]
        assert capsys.readouterr().err.count("Nothing has changed") == 5, name

    pipeline, case = workspace("towers")
    expected, actual = (
        frame.sort_values(["userId", "rank"], ignore_index=True)
        for frame in (pd.DataFrame(case["lists"]), pipeline.recommend(top=3).toPandas())
    )
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-5)
    pipeline, case = workspace("ranker")
    np.testing.assert_allclose(pipeline.score(pd.DataFrame(case["request"]))[["score"]], case["answer"], atol=1e-5)
    metrics = pipeline.evaluate(force=True)
    assert {name: metrics[name] for name in case["metrics"]} == pytest.approx(case["metrics"], abs=1e-6)


def test_a_workspaces_interrupted_run_resumes(workspace, capsys):
    pipeline, case = workspace("ranker")
    (run,) = Path("work/ranker/runs").iterdir()
    for finished in (run / "outcome.json", Path("work/ranker/train.json")):
        finished.unlink()
    for finished in (run / "checkpoints/step-000000040", run / "model-float32"):
        shutil.rmtree(finished)

    result = pipeline.run()

    assert "from the checkpoint of step 20" in capsys.readouterr().err
    assert {name: result.metrics[name] for name in case["metrics"]} == pytest.approx(case["metrics"], abs=1e-4)


def test_a_workspaces_champion_is_continued_and_passes_through_the_gate_on_rows_new_to_it(workspace):
    pipeline, _ = workspace("ranker")
    context = Context(pipeline.config)
    old_split = split_rows(context, context.config, context.last_manifest(IngestManifest)).frame.toPandas()
    trained_pairs = old_split[old_split[SPLIT] == "train"][["userId", "movieId", "rating"]].drop_duplicates()
    pipeline, _ = workspace("ranker", {"train.init_from": "champion", "split.seed": 3, "mlflow.gate": {}})

    result = pipeline.run()

    context = Context(pipeline.config)
    prepared = context.last_manifest(PrepareManifest)
    test = (
        split_rows(context, context.config, context.last_manifest(IngestManifest), prepared.split)
        .in_split("test")
        .toPandas()
    )
    champions = mlflow.pyfunc.load_model("models:/ranker/1").predict(test[["userId", "movieId"]])
    assert prepared.parent.version == "1"
    assert len(test) > 500
    assert len(test.merge(trained_pairs)) < 0.1 * len(test)
    assert f"that of version 1 is {log_loss(test.rating >= 3.5, champions):.4f}" in result.reason


class Note(Document):
    text: str
    colour: str = "black"


def test_a_document_is_written_whole_in_the_newest_format(tmp_path):
    path = tmp_path / "note.json"

    Note(text="a").write(str(path))

    assert json.loads(path.read_text()) == {"format": 3, "text": "a", "colour": "black"}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ('{"format": 99, "text": "a"}', r"note\.json is in format 99.*Upgrade rec_spark"),
        ('{"format": 1, "text": "a", "size": 3}', r"note\.json is damaged.*size"),
        ('{"form', r"note\.json is damaged"),
    ],
)
def test_a_later_format_or_a_damaged_file_is_refused_by_name(tmp_path, content, message):
    (tmp_path / "note.json").write_text(content)

    with pytest.raises(RecSparkError, match=message):
        Note.read(str(tmp_path / "note.json"))
