"""The embedded MLflow's database, when its making is interrupted, when it is damaged, and when its workspace moves."""

import shutil
import sqlite3
import sys
from contextlib import closing
from pathlib import Path
from signal import SIGKILL

import mlflow
import pytest
import sqlalchemy

from rec_spark import RecSparkError
from tests.commands import run, started
from tests.configs import context_of, ratings_config

OPEN = """
from pathlib import Path
from tests.configs import context_of, ratings_config
context_of(ratings_config(Path.cwd())).tracking.start_run({})
"""
KILL_AMID_MIGRATIONS = """
import os, sqlalchemy
@sqlalchemy.event.listens_for(sqlalchemy.Engine, "after_cursor_execute")
def kill(connection, cursor, statement, *rest):
    if "DROP TABLE metrics" in statement:
        os.kill(os.getpid(), 9)
"""


def tracking_of(folder, **settings):
    return context_of(ratings_config(folder, mlflow=settings)).tracking


def add_version(tracking, text):
    """Register a model whose one file holds `text`, from a run that has logged the same."""
    tracking.make_default()
    client = tracking.client
    run_id = tracking.start_run({})
    client.log_text(run_id, text, "note.txt")
    model = client.create_logged_model(client.get_run(run_id).info.experiment_id, source_run_id=run_id)
    client.log_model_artifact(model.model_id, client.download_artifacts(run_id, "note.txt"))
    mlflow.register_model(model.model_uri, "movies")
    return run_id


def file_of_version(tracking, version):
    tracking.make_default()
    return Path(mlflow.artifacts.download_artifacts(f"models:/movies/{version}/note.txt"))


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(autouse=True)
def forget_default_stores():
    yield
    mlflow.set_tracking_uri(None)
    mlflow.set_registry_uri(None)


@pytest.fixture(scope="module")
def empty_database(tmp_path_factory):
    folder = tmp_path_factory.mktemp("empty")
    tracking_of(folder)
    return folder / "work/mlflow.db"


@pytest.fixture
def database(tmp_path, empty_database):
    """That of the workspace in the folder `first`."""
    (tmp_path / "first/work").mkdir(parents=True)
    return shutil.copy(empty_database, tmp_path / "first/work/mlflow.db")


@pytest.mark.parametrize("name", ["second", "a b%41?c#d"])
def test_a_workspace_that_moves_twice_finds_its_runs_and_models(tmp_path, database, name):
    run_id = add_version(tracking_of(tmp_path / "first"), "one")

    moved = (tmp_path / "first").rename(tmp_path / name)
    add_version(tracking_of(moved), "two")
    tracking = tracking_of(moved.rename(tmp_path / "third"))

    assert [file_of_version(tracking, version).read_text() for version in (1, 2)] == ["one", "two"]
    assert Path(tracking.client.download_artifacts(run_id, "note.txt")).read_text() == "one"
    assert [path.name for path in tmp_path.iterdir()] == ["third"]


@pytest.mark.parametrize("file", [None, "work/mlflow.db", "beside.db"])
def test_a_copy_and_its_original_keep_apart_in_one_process(tmp_path, database, monkeypatch, file):
    first, second = tmp_path / "first", tmp_path / "second"
    settings = {"tracking_uri": f"sqlite:///{file}"} if file else {}
    database.rename(first / (file or "work/mlflow.db"))
    monkeypatch.chdir(first)
    original = tracking_of(first, **settings)
    logged = add_version(original, "one")
    unlogged = original.start_run({})
    shutil.copytree(first, second)
    before = contents(first)

    monkeypatch.chdir(second)
    copy = tracking_of(second, **settings)
    for run_id in (logged, unlogged):
        copy.client.log_text(run_id, "changed", "note.txt")
    add_version(copy, "two")

    assert contents(first) == before
    assert all(file_of_version(copy, version).is_relative_to(second) for version in (1, 2))
    assert file_of_version(original, 1).is_relative_to(first)
    assert Path(original.client.download_artifacts(logged, "note.txt")).read_text() == "one"


@pytest.mark.parametrize("file", ["shared.db", "first/work/mlflow.db"])
def test_workspaces_that_share_a_database_each_keep_their_files(tmp_path, database, file):
    uri = f"sqlite:///{database.rename(tmp_path / file)}"
    add_version(tracking_of(tmp_path / "first", tracking_uri=uri), "one")
    add_version(tracking_of(tmp_path / "second", tracking_uri=uri), "two")

    tracking_of((tmp_path / "second").rename(tmp_path / "third"), tracking_uri=uri)
    tracking = tracking_of(tmp_path / "first", tracking_uri=uri)
    add_version(tracking, "three")

    folders = [file_of_version(tracking, version).relative_to(tmp_path).parts[0] for version in (1, 2, 3)]
    assert folders == ["first", "third", "first"]


def interrupt_migrations(action):
    def interrupt(connection, cursor, statement, *rest):
        if "CREATE TABLE _alembic_tmp_" in statement:
            raise KeyboardInterrupt

    sqlalchemy.event.listen(sqlalchemy.Engine, "after_cursor_execute", interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            action()
    finally:
        sqlalchemy.event.remove(sqlalchemy.Engine, "after_cursor_execute", interrupt)


def test_a_database_that_mlflow_left_half_made_becomes_usable_even_after_another_interruption(tmp_path, monkeypatch):
    monkeypatch.setenv("REC_SPARK_CACHE", str(tmp_path / "cache"))
    interrupt_migrations(lambda: mlflow.MlflowClient(f"sqlite:///{tmp_path}/other/mlflow.db"))
    (tmp_path / "other").rename(tmp_path / "work")
    with closing(sqlite3.connect(tmp_path / "work/mlflow.db")) as connection:
        connection.execute("CREATE TABLE IF NOT EXISTS _alembic_tmp_metrics (key TEXT)")

    interrupt_migrations(lambda: tracking_of(tmp_path))
    tracking = tracking_of(tmp_path)
    add_version(tracking, "one")

    assert file_of_version(tracking, 1).read_text() == "one"


@pytest.mark.slow
def test_after_a_kill_amid_the_migrations_two_first_commands_start_together(tmp_path, monkeypatch):
    monkeypatch.setenv("REC_SPARK_CACHE", str(tmp_path / "cache"))
    run(sys.executable, "-c", KILL_AMID_MIGRATIONS + OPEN, cwd=tmp_path, status=-SIGKILL, TMPDIR=str(tmp_path))

    command = (sys.executable, "-c", OPEN)
    with started(*command, cwd=tmp_path) as first, started(*command, cwd=tmp_path) as second:
        assert (first.wait(), second.wait()) == (0, 0)

    client = tracking_of(tmp_path).client
    assert len(client.search_runs([client.get_experiment_by_name("movies").experiment_id])) == 2


def test_a_new_database_owes_nothing_to_the_directory_or_the_damage_of_the_cached_one(tmp_path, monkeypatch):
    monkeypatch.setenv("REC_SPARK_CACHE", str(tmp_path / "cache"))
    (tmp_path / "cache").mkdir()
    (tmp_path / f"cache/mlflow-{mlflow.__version__}.db").write_bytes(b"not a database" * 99)
    for name in ("first", "second"):
        (tmp_path / name).mkdir()
        monkeypatch.chdir(tmp_path / name)
        default_experiment = tracking_of(tmp_path / name).client.get_experiment("0")

        assert str(tmp_path / name) in default_experiment.artifact_location


@pytest.mark.parametrize(
    "damage",
    [
        lambda content: b"not a database" * 99,
        lambda content: content[: len(content) // 2],
        lambda content: content[:8192] + b"\xff" * 4096 + content[12288:],
    ],
    ids=["overwritten", "cut short", "one page"],
)
def test_a_damaged_database_gets_one_line_and_is_left_as_it_is(tmp_path, database, damage):
    damaged = damage(database.read_bytes())
    database.write_bytes(damaged)

    with pytest.raises(RecSparkError, match=r"^MLflow's database \S+mlflow.db is damaged: .* Restore it .*$"):
        tracking_of(tmp_path / "first")

    assert database.read_bytes() == damaged


def test_a_users_rows_in_a_database_with_no_experiments_are_kept(tmp_path, database):
    with closing(sqlite3.connect(database)) as connection:
        connection.executescript("DELETE FROM experiments; CREATE TABLE notes AS SELECT 'mine' AS note")

    tracking_of(tmp_path / "first")

    with closing(sqlite3.connect(database)) as connection:
        assert connection.execute("SELECT * FROM notes").fetchall() == [("mine",)]


@pytest.mark.parametrize("key", ["tracking_uri", "registry_uri"])
def test_a_missing_database_driver_is_named(tmp_path, database, monkeypatch, key):
    monkeypatch.setitem(sys.modules, "pg8000", None)

    with pytest.raises(RecSparkError, match=r"^MLflow needs a database driver for \S+//127.0.0.1/runs: .*pg8000.*$"):
        tracking_of(tmp_path / "first", **{key: "postgresql+pg8000://ann:pw@127.0.0.1/runs"})
