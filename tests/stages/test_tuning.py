"""Hyperparameter search."""

import json

import mlflow
import pytest
import yaml

from rec_spark import Pipeline, RecSparkError, Result
from rec_spark.cli import main
from rec_spark.stages import runs
from rec_spark.stages.ingest import ingest
from rec_spark.stages.prepare import prepare
from rec_spark.stages.tune import tune
from rec_spark.synthetic.ratings import generate_ratings
from tests.configs import context_of, ratings_config
from tests.ranks import launch_here

RATINGS = generate_ratings(4000, users=40, items=40)
STRONG_THEN_WEAK = [0.1, 0.05, 1e-6]


def study_of(folder, choices, **settings):
    RATINGS.to_csv(folder / "ratings.csv", index=False)
    search = {"trials": len(choices), "space": {"train.embedding_learning_rate": choices}}
    return ratings_config(
        folder, folder / "ratings.csv", tune=search, train={"batch_size": 256, "epochs": 2} | settings
    )


def prepared(settings):
    context = context_of(settings)
    ingest(context)
    prepare(context)
    return context


def trials_of(folder):
    (path,) = (folder / "work/movies/studies").glob("*.json")
    return json.loads(path.read_text())["trials"]


@pytest.mark.slow
def test_a_killed_study_resumes_past_a_failed_trial_and_registers_the_best(spark, tmp_path, monkeypatch):
    launched = []

    def launch(run, *arguments, **options):
        launched.append(run)
        if len(launched) == 3:
            raise KeyboardInterrupt
        return launch_here(run, *arguments, **options)

    monkeypatch.setattr("rec_spark.stages.runs.launch", launch)
    settings = study_of(tmp_path, [1e-6, 1e38, 0.1])
    (conf := tmp_path / "conf.yaml").write_text(yaml.safe_dump(settings))

    with pytest.raises(KeyboardInterrupt):
        Pipeline(settings).tune()
    assert main(["tune", str(conf)]) == 0

    result = Result.read(str(tmp_path / "work/movies/summary.json"))
    trials = trials_of(tmp_path)
    assert [trial["state"] for trial in trials] == ["COMPLETE", "FAIL", "COMPLETE"]
    assert (len(launched), launched[2]) == (4, launched[3])
    assert len(list((tmp_path / "work/movies/features").iterdir())) == 1
    best = yaml.safe_load((tmp_path / "work/movies/best.yaml").read_text())
    assert Pipeline(best).config.train.embedding_learning_rate == 0.1
    run = mlflow.MlflowClient(result.tracking_uri).get_run(result.run_id)
    assert run.data.params["train.embedding_learning_rate"] == "0.1"
    assert mlflow.MlflowClient(result.tracking_uri).get_run(run.data.tags["mlflow.parentRunId"]).info.run_name == "tune"


@pytest.mark.slow
def test_a_weak_trial_is_stopped_while_its_rank_runs(spark, tmp_path, monkeypatch):
    # Only a rank in another process can be stopped midway.
    launchers = iter([launch_here, launch_here, runs.launch])
    monkeypatch.setattr(runs, "launch", lambda *arguments, **options: next(launchers)(*arguments, **options))
    settings = study_of(tmp_path, STRONG_THEN_WEAK, epochs=60, learning_rate=1e-5, patience=None)

    tune(prepared(settings))

    first, second, weak = trials_of(tmp_path)
    assert [trial["state"] for trial in (first, second, weak)] == ["COMPLETE", "COMPLETE", "PRUNED"]
    assert len(weak["curve"]) < len(first["curve"]) == 60


@pytest.mark.slow
@pytest.mark.parametrize(("prune", "state"), [(True, "PRUNED"), (False, "COMPLETE")])
def test_pruning_can_be_turned_off(in_process, tmp_path, prune, state):
    settings = study_of(tmp_path, STRONG_THEN_WEAK, learning_rate=1e-5)
    settings["tune"]["prune"] = prune

    tune(prepared(settings))

    assert trials_of(tmp_path)[-1]["state"] == state


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({}, "tune.space is empty"),
        ({"split.seed": [1, 2]}, "cannot be searched"),
        ({"train.learning_rat": [0.1]}, "Did you mean 'learning_rate'"),
        ({"model.dim": {"low": 6, "high": 64}}, "multiple of 4"),
    ],
)
def test_a_space_that_cannot_work_is_refused_before_any_data_is_read(tmp_path, space, message):
    with pytest.raises(RecSparkError, match=message):
        Pipeline(ratings_config(tmp_path, "missing.csv", tune={"space": space})).tune()
