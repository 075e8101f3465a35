"""A workspace's state: stale stages, backfills, side tables, moves, other stores and lost leases."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest

from rec_spark import Pipeline, RecSparkError
from rec_spark.workspace import locking
from rec_spark.workspace.model_copies import model_at
from tests.configs import context_of, ratings_config
from tests.ranks import launch_here

pytestmark = pytest.mark.slow
DAY, NEW_YEAR = 86_400, 1_704_067_200
# Each of four days brings ten new users, and a new item for each user so far.
EVENTS = pd.DataFrame(
    [
        (f"user{user}", f"item{(user + 3 * day + turn) % 20}", NEW_YEAR + day * DAY + user)
        for day in range(4)
        for user in range(10 * (day + 1))
        for turn in range(3)
    ],
    columns=["userId", "movieId", "timestamp"],
)
USERS = pd.DataFrame({"userId": EVENTS.userId.unique(), "age": np.arange(40) + 1234})


def settings_in(folder, **data):
    data = {
        "time": "timestamp",
        "joins": [{"source": str(folder / "users.csv"), "key": "userId", "static": True}],
        **data,
    }
    sections = {
        "label": {},
        "features": {"categorical": ["userId", "movieId"], "numeric": ["age"]},
        "model": {"type": "two_tower", "query": ["userId", "age"], "candidate": ["movieId"], "dim": 8},
        "train": {"epochs": 2, "batch_size": 32},
        "evaluate": {"als": False},
    }
    return ratings_config(folder, folder / "events.csv", data=data, **sections)


def lists(pipeline, **options):
    actual = pipeline.recommend(top=3, **options)
    actual = actual if isinstance(actual, pd.DataFrame) else actual.toPandas()
    return actual.sort_values(["userId", "rank"], ignore_index=True)


@pytest.fixture(scope="module")
def original(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("original")
    EVENTS.to_csv(folder / "events.csv", index=False)
    USERS.to_csv(folder / "users.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        Pipeline(settings_in(folder)).run()
    return folder, lists(Pipeline(settings_in(folder)))


@pytest.fixture
def copy(original, tmp_path, in_process):
    """The settings of a copy of the workspace, which reads the original's sources."""
    shutil.copytree(original[0], tmp_path, dirs_exist_ok=True)
    return settings_in(original[0]) | {"workspace": str(tmp_path / "work")}


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*") if path.is_file()}


def test_a_backfill_and_a_clean_after_it_change_nothing_that_recommend_reads(original, copy, tmp_path):
    backfill = Pipeline(settings_in(tmp_path, as_of="2024-01-02", where="movieId != 'item3'"))

    assert not backfill.run().promoted
    backfill.clean(keep=1)

    pd.testing.assert_frame_equal(lists(Pipeline(copy)), original[1])
    assert original[1].userId.nunique() == 40


def test_recommend_for_all_users_joins_the_side_tables_as_they_are_now(original, copy, tmp_path):
    USERS.assign(age=USERS.age[::-1].to_numpy()).to_csv(tmp_path / "users.csv", index=False)
    pipeline = Pipeline(settings_in(tmp_path))

    everyone = lists(pipeline)

    pd.testing.assert_frame_equal(everyone, lists(pipeline, queries=USERS[["userId"]]), check_dtype=False, atol=1e-5)
    assert not np.allclose(everyone.score, original[1].score)


def test_a_stage_after_a_stale_one_says_so(copy, tmp_path):
    pipeline = Pipeline(copy, source=EVENTS[:200])
    pipeline.ingest()

    for stage in (pipeline.train, pipeline.evaluate, pipeline.register):
        with pytest.raises(RecSparkError, match="has changed since prepare ran"):
            stage()


def test_a_copy_skips_every_stage_and_writes_nothing_in_the_original(original, copy, capsys):
    before = files_in(original[0])

    Pipeline(copy).run()
    skipped = capsys.readouterr().err.count("Nothing has changed")
    result = Pipeline(copy | {"train": {"epochs": 1}}).run()

    assert (skipped, result.model_uri) == (5, "models:/movies/2")
    assert files_in(original[0]) == before


def test_another_tracking_store_gets_the_model_without_a_second_training(copy, tmp_path, monkeypatch):
    store = f"sqlite:///{tmp_path}/other.db"
    monkeypatch.setattr(mlflow.tracking._tracking_service.utils, "_tracking_uri", None)
    monkeypatch.setenv("MLFLOW_TRACKING_URI", store)

    result = Pipeline(copy).run()

    assert (result.tracking_uri, result.model_uri, result.promoted) == (store, "models:/movies/1", True)
    assert len(list((tmp_path / "work/movies/runs").iterdir())) == 1


def test_commands_that_start_together_share_one_whole_copy_of_a_model(copy, tmp_path):
    shutil.rmtree(tmp_path / "work/movies/served")
    context = context_of(copy)
    _ = context.tracking

    with ThreadPoolExecutor(4) as pool:
        (folder,) = {served.folder for served in pool.map(lambda _: model_at(context, "models:/movies/1"), range(4))}

    assert [path.name for path in (tmp_path / "work/movies/served").iterdir()] == [Path(folder).name]
    assert Path(context.path(folder, "weights", "manifest.json")).exists()


def test_no_input_example_or_manifest_holds_a_real_row(original):
    work = original[0] / "work"
    examples = list(work.rglob("*input_example.json"))

    assert examples
    for path in [*examples, *work.glob("movies/*.json")]:
        text = path.read_text()
        assert not any(f'"{value}"' in text for value in {*EVENTS.userId, *EVENTS.movieId})


def test_a_run_that_has_lost_its_lease_writes_nothing(copy, tmp_path, monkeypatch):
    folder = tmp_path / "work/movies"
    monkeypatch.setattr("rec_spark.pipeline.exclusive", locking.leased)
    pipeline = Pipeline(copy, source=EVENTS[:200])

    def take_over(*_):
        shutil.rmtree(folder / "leases")

    monkeypatch.setattr("rec_spark.lake.joins.SideTable.with_unique_keys", take_over)
    before = files_in(folder)

    with pytest.raises(RecSparkError, match="another has taken over its lease"):
        pipeline.run()

    assert {path: time for path, time in files_in(folder).items() if path.name != "lock"}.items() <= before.items()
