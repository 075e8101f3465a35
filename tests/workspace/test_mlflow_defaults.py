"""MLflow's default stores and its logger are the user's, and one pipeline's stores are never another's."""

import logging
import os

import mlflow
import pytest

from rec_spark import Pipeline, RecSparkError
from rec_spark.workspace import mlflow_defaults
from tests.configs import context_of, ratings_config

# Nothing connects to these.
TEAM, OWN = "http://127.0.0.1:1/team", "http://127.0.0.1:1/own"


@pytest.fixture(autouse=True)
def fresh_process(monkeypatch):
    monkeypatch.setattr(mlflow_defaults.tracking_state, "_tracking_uri", None)
    monkeypatch.setattr(mlflow_defaults.registry_state, "_registry_uri", None)
    monkeypatch.setattr(mlflow_defaults, "_left", mlflow_defaults.Stores())
    for name in ("MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"):
        # This makes the patch undo whatever a test sets.
        monkeypatch.setenv(name, "")
        monkeypatch.delenv(name)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("stores")


def tracking_of(folder, **section):
    return context_of(ratings_config(folder, mlflow=section)).tracking


def defaults():
    return mlflow.get_tracking_uri(), mlflow.get_registry_uri()


def state():
    variables = {name: value for name, value in os.environ.items() if name.startswith("MLFLOW")}
    return defaults(), variables, logging.getLogger("mlflow").level


def test_a_call_that_fails_leaves_mlflow_and_its_logger_as_they_were(folder, caplog):
    caplog.set_level(logging.INFO, "mlflow")
    before = state()

    with pytest.raises(RecSparkError, match="There is no model at"):
        Pipeline(ratings_config(folder)).recommend(model="7")

    assert state() == before


def test_the_stores_that_a_pipeline_leaves_reach_neither_the_next_one_nor_a_child_process(folder):
    tracking_of(folder, tracking_uri=TEAM, registry_uri=f"{TEAM}/models").make_default()
    assert defaults() == (TEAM, f"{TEAM}/models")

    second = tracking_of(folder)

    assert second.uri == second.registry_uri == f"sqlite:///{folder}/work/mlflow.db"
    assert not {"MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI"} & set(os.environ)
    second.make_default()
    assert defaults() == (second.uri, second.uri)


@pytest.mark.parametrize("in_environment", [False, True])
def test_a_store_that_the_user_has_chosen_stays_the_default(folder, monkeypatch, in_environment):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", OWN) if in_environment else mlflow.set_tracking_uri(OWN)

    tracking_of(folder, tracking_uri=TEAM).make_default()

    assert defaults() == (OWN, OWN)
    assert tracking_of(folder).uri == OWN


def test_a_store_that_the_user_chooses_after_a_run_takes_the_registry_with_it(folder):
    tracking_of(folder, tracking_uri=TEAM).make_default()

    mlflow.set_tracking_uri(OWN)

    assert defaults() == (OWN, OWN)
    assert tracking_of(folder).registry_uri == OWN


def test_a_registry_that_the_user_has_chosen_is_used_and_kept(folder):
    mlflow.set_registry_uri(OWN)

    for _ in range(2):
        tracking_of(folder, tracking_uri=TEAM).make_default()

    assert defaults() == (TEAM, OWN)


def test_a_registry_that_knows_no_such_model_has_no_versions_of_it(folder, monkeypatch):
    def search(*_, **__):
        raise mlflow.exceptions.RestException({"error_code": "RESOURCE_DOES_NOT_EXIST", "message": "No such model."})

    monkeypatch.setattr(mlflow.MlflowClient, "search_model_versions", search)

    assert tracking_of(folder).versions() == []
