"""`train.callbacks`."""

import json

import mlflow
import pytest
import torch

from rec_spark import Pipeline, RecSparkError
from rec_spark.bundle.tiles import whole_weights
from rec_spark.config.load import parse_config
from rec_spark.config.root import without_credentials
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.testing.jobs import make_job, train_here
from tests.configs import ratings_config
from tests.ranks import measurements

COUNT_STEPS = "tests.user_callbacks.CountSteps"
# `make_job` has 600 rows in batches of 64.
STEPS_PER_EPOCH = 10


def test_lightnings_early_stopping_ends_the_run_and_another_export_does_not_train_on(tmp_path):
    arguments = {"monitor": "validation/log_loss", "min_delta": 10, "patience": 2}
    callbacks = [{"class_path": "lightning.pytorch.callbacks.EarlyStopping", "init_args": arguments}]
    make_job(tmp_path, epochs=9, patience=None, callbacks=callbacks)
    stopped = train_here(tmp_path)

    make_job(tmp_path, epochs=9, patience=None, callbacks=callbacks, export="float16")

    assert (stopped.steps, train_here(tmp_path).steps) == (3 * STEPS_PER_EPOCH, 3 * STEPS_PER_EPOCH)


def test_a_callbacks_state_and_the_step_survive_a_resume_and_the_weights_are_as_without_it(tmp_path):
    settings = {"epochs": 3, "decay": "linear", "checkpoint_every": 4}
    callback = {"class_path": COUNT_STEPS, "init_args": {"name": "steps (seen)", "fail_at": 14}}
    make_job(tmp_path / "with", callbacks=[callback, "lightning.pytorch.callbacks.ModelCheckpoint"], **settings)
    make_job(tmp_path / "without", **settings)
    with pytest.raises(RuntimeError, match="planned failure"):
        train_here(tmp_path / "with")

    weights = [whole_weights(tmp_path / run / train_here(tmp_path / run).weights) for run in ("with", "without")]

    assert measurements(tmp_path / "with", "steps _seen_") == [(9, 10), (19, 20), (29, 30)]
    assert list((tmp_path / "with").glob("callbacks/output/checkpoints/*step=30.ckpt/manifest.json"))
    torch.testing.assert_close(*weights, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("callback", "message"),
    [
        ("no_such_module.Timer", "train.callbacks cannot import 'no_such_module.Timer'"),
        ("collections.Counter", "not a subclass of lightning.pytorch.Callback"),
        ({"class_path": COUNT_STEPS, "init_args": {"name": "a", "nane": 1}}, "wrong init_args.*'nane'"),
        ({"type": COUNT_STEPS}, "Write a callback as {class_path"),
    ],
)
def test_a_wrong_callback_is_refused_before_any_data_is_read(tmp_path, callback, message):
    with pytest.raises(RecSparkError, match=message):
        Pipeline(ratings_config(tmp_path, tmp_path / "missing.csv", train={"callbacks": [callback]})).run()


@pytest.mark.slow
def test_a_pipeline_packs_its_callback_logs_its_values_and_records_none_of_its_credentials(spark, tmp_path, in_process):
    callback = {"class_path": COUNT_STEPS, "init_args": {"name": "steps seen", "api_token": "hunter2"}}
    monitor = {
        "class_path": "lightning.pytorch.callbacks.LearningRateMonitor",
        "init_args": {"logging_interval": "epoch"},
    }
    train = {"epochs": 1, "batch_size": 100, "callbacks": [callback, monitor]}
    ratings = generate_ratings(1000, users=20, items=20)

    result = Pipeline(ratings_config(tmp_path, None, train=train), source=ratings).run()

    run = mlflow.get_run(result.run_id).data
    training_rows = int(run.params["data.train_rows"])
    assert run.metrics["steps seen"] == -(-training_rows // 100)
    assert run.metrics["lr-Adam"] == pytest.approx(0.001)
    assert list(tmp_path.glob("work/*/runs/*/callback_code/tests/user_callbacks.py"))
    recorded = json.dumps([run.params, mlflow.models.Model.load(result.model_uri).metadata])
    assert COUNT_STEPS in recorded
    assert "hunter2" not in recorded


def test_no_argument_of_a_callback_is_shared_and_a_config_to_run_again_loses_only_the_credentials(tmp_path):
    arguments = {"client": {"token": "hunter2"}, "headers": {"Authorization": "hunter2"}, "monitor": "loss"}
    train = {"callbacks": [{"class_path": COUNT_STEPS, "init_args": arguments}]}
    config = parse_config(ratings_config(tmp_path, train=train))

    shared, to_run = config.shareable(), without_credentials(config.model_dump(mode="json"), to_run_again=True)

    assert shared["train"]["callbacks"][0]["init_args"] == dict.fromkeys(arguments, "***")
    assert to_run["train"]["callbacks"][0]["init_args"] == {"client": "***", "headers": "***", "monitor": "loss"}
