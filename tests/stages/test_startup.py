"""What a command decides about its own process before the first stage."""

import os

import pytest

from rec_spark.config.load import parse_config
from rec_spark.lake import session
from rec_spark.stages import startup
from tests.configs import ratings_config


@pytest.mark.parametrize(
    ("source", "megabytes", "is_small"), [("a.csv", 1, True), ("a.csv", 20, False), ("*.csv", 1, False)]
)
def test_only_small_files_make_a_small_job(tmp_path, monkeypatch, source, megabytes, is_small):
    monkeypatch.setattr(session, "_job_settings", {})
    (tmp_path / "a.csv").touch()
    os.truncate(tmp_path / "a.csv", megabytes * 10**6)

    startup.suit_spark_to_sources(parse_config(ratings_config(tmp_path, tmp_path / source)))

    assert ("TieredStopAtLevel=1" in str(session._job_settings)) == is_small


def test_the_ranks_imports_start_early_only_if_training_is_certain(tmp_path, monkeypatch):
    learners = []
    monkeypatch.setattr(startup.forking, "preload", learners.append)
    monkeypatch.setattr(startup, "usable_cores", lambda: 2)
    monkeypatch.setattr(startup, "would_start_local_session", lambda: True)
    config = parse_config(ratings_config(tmp_path))

    startup.start_imports_of_ranks(config, force=False)
    assert len(learners) == 1

    (tmp_path / "work/movies").mkdir(parents=True)
    (tmp_path / "work/movies/train.json").write_text("{}")
    startup.start_imports_of_ranks(config, force=False)
    assert len(learners) == 1
    startup.start_imports_of_ranks(config, force=True)
    assert learners == [config.task.learner] * 2
