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
from rec_spark.bundle.manifest import MANIFEST, Weights
from rec_spark.config.load import parse_config
from rec_spark.datasets.splitting import split_rows
from rec_spark.features.fitted import FittedFeatures
from rec_spark.readers.parquet import row_groups
from rec_spark.records import Document
from rec_spark.result import Result
from rec_spark.stages.placement import Placement
from rec_spark.stages.runs import job_for
from rec_spark.testing.jobs import train_here
from rec_spark.training.job import JOB, OUTCOME, Job, Outcome
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import (
    EvaluateManifest,
    IngestManifest,
    PrepareManifest,
    RefitManifest,
    RegisterManifest,
    TrainManifest,
)
from rec_spark.workspace.model_copies import model_with_alias
from tests.shop import assert_same_lists

FIXTURES = Path(__file__).parents[1] / "fixtures"
# These have a whole workspace with its registry, and the rows that made it. The last was written by the commit 8af8689.
WORKSPACES = ["format-1-registry.tar.xz", "format-2.tar.xz", "format-2-release.tar.xz"]
RELEASED_WORKSPACES = [WORKSPACES[0], WORKSPACES[-1]]
MODELS = ["format-1.tar.xz", *WORKSPACES, "models-2.tar.xz", "models-2-release.tar.xz"]


def unpacked(name, folder):
    shutil.unpack_archive(FIXTURES / name, folder, filter="data")
    return json.loads((folder / "expected.json").read_text())


@pytest.fixture(scope="module", params=["format-1.tar.xz", *WORKSPACES])
def stored(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stored")
    return folder, unpacked(request.param, folder)


@pytest.fixture
def open_pipeline(spark, tmp_path, monkeypatch, in_process):
    """A function that opens one of a fixture's pipelines with its rows, and returns it with what it once gave."""
    monkeypatch.chdir(tmp_path)

    def open_in(archive, name, overrides=None):
        if not (tmp_path / "expected.json").exists():
            unpacked(archive, tmp_path)
        case = json.loads((tmp_path / "expected.json").read_text())[name]
        # This is the one step that upgrades a config.
        for join in case["config"].get("data", {}).get("joins", ()):
            join["static"] = True
        return Pipeline(parse_config(case["config"], overrides), source=pd.read_parquet(f"{name}.parquet")), case

    return open_in


@pytest.mark.core
@pytest.mark.parametrize("archive", MODELS)
def test_each_model_gives_the_answers_that_it_gave(archive, tmp_path):
    for name, case in unpacked(archive, tmp_path).items():
        model = mlflow.pyfunc.load_model(str(tmp_path / "models" / name))

        answer = pd.DataFrame(model.predict(case["request"]))

        np.testing.assert_allclose(answer.select_dtypes("float"), case["answer"], rtol=1e-4, atol=1e-5, err_msg=name)
        if "served_lists" in case:
            assert_same_lists(model.predict(case["request"], params={"top": 3, "scores": True}), case["served_lists"])


def test_a_catalogue_is_searched_in_the_order_of_its_scores(stored):
    model = mlflow.pyfunc.load_model(str(stored[0] / "models/towers"))

    (items,) = model.predict({"userId": [1], "age": [3]}, params={"top": 99})

    rows = {"userId": [1] * len(items), "age": [3] * len(items), "movieId": items, "tags": ["a|b"] * len(items)}
    assert len(set(items)) == len(items) >= 12
    assert (np.diff(model.predict(rows)) <= 1e-6).all()


def test_a_moved_workspace_opens_and_its_checkpoint_scores_and_trains_on(spark, tmp_path, monkeypatch):
    case = unpacked("format-1.tar.xz", tmp_path)["dcn"]
    pipeline = Pipeline(case["config"] | {"workspace": str(tmp_path / "work")})
    context = Context(pipeline.config)
    ingested, prepared, trained, *_ = (
        context.last_manifest(stage)
        for stage in (IngestManifest, PrepareManifest, TrainManifest, EvaluateManifest, RegisterManifest)
    )

    scored = pipeline.score(pd.DataFrame(case["request"]), checkpoint="best")
    # A command would prepare again, since Spark wrote this table. Its files still fit the checkpoint.
    files = sorted(path.removeprefix("file:") for path in context.read(prepared.table).inputFiles())
    groups = {split: row_groups([path for path in files if f"={split}/" in path]) for split in ("train", "validation")}
    monkeypatch.setattr("rec_spark.stages.runs.partition_row_groups", lambda table: groups)
    job = job_for(context, prepared, pipeline.config.variants()["model"], Placement(1, True, False, False))
    run = context.path(trained.best.run)
    job.model_copy(update={"train": job.train.model_copy(update={"max_steps": 6})}).write(f"{run}/{JOB}")

    np.testing.assert_allclose(scored[["score"]], case["answer"], atol=1e-5)
    assert context.resolved(ingested.sources["train"].table).read(spark).count() == 300
    assert train_here(run).steps == 6
    progress = json.loads(Path(run, "checkpoints/step-000000006/progress.json").read_text())
    assert list(progress["validations"]) == ["2", "4", "6"]


@pytest.mark.parametrize("archive", RELEASED_WORKSPACES)
def test_a_workspace_gives_the_same_scores_and_lists(open_pipeline, archive):
    pipeline, case = open_pipeline(archive, "towers")
    expected, actual = (
        frame.sort_values(["userId", "rank"], ignore_index=True)
        for frame in (pd.DataFrame(case["lists"]), pipeline.recommend(top=3).toPandas())
    )
    pd.testing.assert_frame_equal(actual, expected, check_dtype=False, atol=1e-5)
    for name in ("ranker", "reviews"):
        pipeline, case = open_pipeline(archive, name)
        scored = pipeline.score(pd.DataFrame(case["request"]))
        np.testing.assert_allclose(
            scored[scored.columns[scored.dtypes == "float64"][-1:]], np.array(case["answer"])[:, -1:], atol=1e-5
        )


@pytest.mark.parametrize("archive", WORKSPACES)
def test_every_document_of_a_workspace_opens(archive, tmp_path):
    unpacked(archive, tmp_path)
    manifests = (IngestManifest, PrepareManifest, RefitManifest, TrainManifest, EvaluateManifest, RegisterManifest)
    documents = {f"{stage.STAGE}.json": stage for stage in manifests} | {"summary.json": Result}
    documents |= {JOB: Job, OUTCOME: Outcome, MANIFEST: Weights, "features.json": FittedFeatures}

    opened = {type(documents[path.name].read(str(path))) for path in tmp_path.rglob("*.json") if path.name in documents}

    assert opened >= set(documents.values()) - {RefitManifest}


def test_times_that_format_1_misread_are_ingested_again(open_pipeline):
    pipeline, _ = open_pipeline("ingest-1.tar.xz", "clicks")
    context = Context(pipeline.config)
    assert context.last_manifest(IngestManifest).newest == 45_299 * 10**6

    pipeline.ingest()

    assert pd.Timestamp(context.last_manifest(IngestManifest).newest, unit="us") == pd.Timestamp("2024-01-08")


@pytest.mark.slow
@pytest.mark.parametrize(("archive", "name"), [(WORKSPACES[0], "ranker"), (WORKSPACES[-1], "timed")])
def test_a_workspaces_champion_is_continued_and_passes_through_the_gate_on_rows_new_to_it(open_pipeline, archive, name):
    overrides = {"train.init_from": "champion", "train.refit": False, "split.seed": 3}
    pipeline, _ = open_pipeline(archive, name, overrides)
    context = Context(pipeline.config)
    old = context.with_config(pipeline.config.as_stored(model_with_alias(context, "champion").settings))
    old_split = split_rows(old, old.config, context.last_manifest(IngestManifest))
    trained_pairs = old_split.in_split("train").toPandas().filter(["userId", "movieId", "rating", "timestamp"])
    trained_pairs = trained_pairs.drop_duplicates()
    old_test_rows = context.last_manifest(PrepareManifest).rows["test"]
    assert old_split.in_split("test").count() == old_test_rows

    result = pipeline.run()

    context = Context(pipeline.config)
    prepared = context.last_manifest(PrepareManifest)
    rows = split_rows(context, context.config, context.last_manifest(IngestManifest), prepared.split)
    test = rows.in_split("test").toPandas()
    champions = mlflow.pyfunc.load_model(f"models:/{name}/1").predict(test.filter(["userId", "movieId", "year"]))
    assert prepared.parent.version == "1"
    assert len(test) > 0.1 * old_test_rows
    assert len(test.merge(trained_pairs)) < 0.15 * len(test)
    assert f"{log_loss(test.rating >= prepared.label.threshold, champions):.4f}" in result.reason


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
