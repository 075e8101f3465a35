"""Plain requests skip MLflow's check of the inputs. Released models, which never skip it, give the expected answers."""

import gc
import json
import shutil
import weakref
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.pyfunc.scoring_server import invocations

import rec_spark

pytestmark = pytest.mark.core
PAIRS = {"userId": [18, None, 999], "movieId": [7, 4, 17]}
TOP = {"top": 3, "scores": True}


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    """Load a released model, by default with today's pyfunc in place of its own."""
    folder = tmp_path_factory.mktemp("models")
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/models-2-release.tar.xz", folder, filter="data")
    for model in shutil.copytree(folder / "models", folder / "today").iterdir():
        shutil.copyfile(Path(rec_spark.__file__).parent / "serving/pyfunc.py", model / "pyfunc.py")
    return lambda name, code="today": mlflow.pyfunc.load_model(str(folder / code / name), suppress_warnings=True)


@pytest.fixture
def checks(monkeypatch):
    """The requests whose inputs MLflow has checked."""
    checked, check = [], mlflow.pyfunc._enforce_schema
    monkeypatch.setattr(
        mlflow.pyfunc, "_enforce_schema", lambda data, *rest: checked.append(data) or check(data, *rest)
    )
    return checked


@pytest.mark.parametrize(
    ("name", "data", "params", "is_plain"),
    [
        ("lists", PAIRS, None, True),
        ("lists", {"userId": "18", "movieId": 7}, None, True),
        ("lists", {"userId": ["18", "13"], "movieId": ["7", "4"]}, None, True),
        ("lists", {"userId": [18.0, "13", float("nan"), 2**63], "movieId": [True, 4, None, 7]}, None, True),
        ("lists", {"userId": [], "movieId": []}, None, True),
        ("lists", pd.DataFrame(PAIRS, index=[5, 5, 1]), None, True),
        ("lists", {"userId": 18, "movieId": [7, 4]}, None, False),
        ("lists", {"userId": np.array([18]), "movieId": [7]}, None, False),
        ("lists", PAIRS | {"note": ["a", "b", "c"]}, None, False),
        ("lists", pd.DataFrame(PAIRS, dtype="category"), None, False),
        ("hstu", {"history": ["7", "4"]}, TOP, True),
        ("hstu", {"history": [[7, 4], [], None]}, TOP, True),
        ("shop", {"userId": [0], "seen": [[29]]}, TOP | {"where": "item.in_stock"}, True),
        ("shop", {"userId": [0, 12], "itemId": [29, 12], "price": [None, float("nan")]}, None, True),
    ],
)
def test_a_request_gets_the_same_answer_with_and_without_the_check(load, checks, name, data, params, is_plain):
    model, released = load(name), load(name, "models")
    first = model.predict(data, params)
    checks.clear()

    assert model.predict(data, params) == first
    assert len(checks) == (not is_plain)
    assert released.predict(data, params) == released.predict(data, params) == first
    assert len(checks) == (not is_plain) + 2


def test_a_large_id_beside_a_null_stays_exact_from_the_first_request_on(load):
    model, large = load("wide_deep"), 2**53 + 1
    expected = load("wide_deep", "models").predict({"userId": [str(large), str(large - 1), None], "movieId": [7] * 3})
    data = {"userId": [large, large - 1, None], "movieId": [7] * 3}

    assert model.predict(data) == model.predict(data) == expected
    assert len(set(expected)) == 3


@pytest.mark.parametrize(
    ("data", "params", "message"),
    [
        ({"userId": [1]}, None, r"missing inputs \['movieId'\]"),
        ({"userId": [1, 2], "movieId": [3]}, None, "must be of the same length"),
        ({"userId": ["1"], "movieId": ["3", "4"]}, None, r"movieId has 2 value\(s\), but userId has 1"),
        (PAIRS, {"top": 3}, "no param top. It takes none"),
    ],
)
def test_a_later_request_is_refused_as_the_first_would_be(load, data, params, message):
    model = load("lists")

    for _ in range(2):
        with pytest.raises(mlflow.MlflowException, match=message):
            model.predict(data, params)
        model.predict(PAIRS)


def test_the_signature_the_servers_formats_and_the_check_of_params_outlast_the_first_request(load):
    model, released = load("shop"), load("shop", "models")
    expected = model.predict({"userId": [0]}, {"top": 3})

    assert model.metadata.signature == released.metadata.signature
    for body in ({"inputs": {"userId": [0]}}, {"instances": [{"userId": 0}]}, {"dataframe_records": [{"userId": 0}]}):
        text = json.dumps(body | {"params": {"top": 3}})
        answer = invocations(text, "application/json", model, model.metadata.get_input_schema())
        assert json.loads(answer.response)["predictions"] == expected
    for params, message in (({"top": "many"}, "Invalid parameters"), ({"tpo": 3}, "no param tpo")):
        with pytest.raises(mlflow.MlflowException, match=message):
            model.predict({"userId": [0]}, params)


def test_a_model_that_has_answered_is_freed_without_a_garbage_collection(load):
    model = load("lists")
    model.predict(PAIRS)
    reference = weakref.ref(model)
    gc.disable()
    try:
        del model
        assert reference() is None
    finally:
        gc.enable()


def test_requests_leave_no_cycles_for_the_garbage_collector(load):
    model = load("shop")

    def serve(user):
        model.predict({"userId": [user], "itemId": [2]})
        model.predict({"userId": [user], "events": [[3]]}, TOP | {"where": "item.in_stock", "max_per": "brand=1"})
        model.predict(pd.DataFrame({"itemId": [user]}), TOP | {"similar": True})

    serve(0)
    gc.collect()
    gc.disable()
    try:
        for user in range(1, 21):
            serve(user)
        assert gc.collect() < 20
    finally:
        gc.enable()
