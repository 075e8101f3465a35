"""`train.refit`: with warm starts, resuming and the gate, and for every family."""

import json
import shutil

import mlflow
import numpy as np
import pandas as pd
import pytest

from rec_spark import Pipeline
from rec_spark.config.load import parse_config
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.synthetic.reviews import generate_reviews
from rec_spark.training.module import TrainingModule
from tests.configs import ratings_config
from tests.tiny_bert import write_tiny_bert

pytestmark = pytest.mark.slow
DAY = 86_400


def manifest(folder, stage):
    return json.loads(next(folder.glob(f"**/{stage}.json")).read_text())


def test_nights_with_a_refit_resume_continue_and_pass_the_gate_on_rows_that_no_measured_model_trained_on(
    spark, in_process, tmp_path, monkeypatch, capsys
):
    ratings = generate_ratings(12_000, users=60, items=40)
    is_first_night = ratings.timestamp < ratings.timestamp.max() - 10 * DAY
    # Everyone loves the item 999, which appears only in the first night's test rows.
    ratings.loc[ratings[is_first_night].index[-60:], ["movieId", "rating"]] = 999, 5
    (tmp_path / "ratings").mkdir()
    ratings[is_first_night].to_parquet(tmp_path / "ratings/0.parquet")
    settings = ratings_config(
        tmp_path,
        tmp_path / "ratings",
        split={"method": "time", "validation": "10d", "test": "10d"},
        train={"refit": True, "init_from": "champion", "epochs": 6, "checkpoint_every": 20},
        mlflow={"gate": {"metric": "auroc", "min_delta": -0.05}},
    )

    def fail_in_the_refit(module):
        if module.job.stop_at_share and module.global_step == 30:
            raise RuntimeError("killed")

    with monkeypatch.context() as patch, pytest.raises(RuntimeError, match="killed"):
        patch.setattr(TrainingModule, "on_after_backward", fail_in_the_refit)
        Pipeline(settings).run()
    capsys.readouterr()
    first = Pipeline(settings).run()

    output = capsys.readouterr().err
    assert (output.count("Starting 1 rank"), output.count("from the checkpoint of step")) == (1, 1)
    prepared, refit = manifest(tmp_path, "prepare"), manifest(tmp_path, "refit")
    assert refit["rows"] == {"train": is_first_night.sum(), "validation": 0, "test": 0}
    assert refit["label"]["threshold"] == prepared["label"]["threshold"]
    request = {"userId": list(range(1, 61)), "movieId": [999] * 60}
    refit_scores = pd.Series(mlflow.pyfunc.load_model(first.model_uri).predict(request))
    chosen_scores = Pipeline(settings).score(pd.DataFrame(request), checkpoint="best").score
    assert refit_scores.mean() > chosen_scores.mean() + 0.15
    assert "999" in Pipeline(settings).recommend(top=41, keep_seen=True).toPandas().movieId.astype(str).values

    ratings[~is_first_night].to_parquet(tmp_path / "ratings/1.parquet")
    Pipeline(settings).clean(keep=1)
    second = Pipeline(settings).run()

    assert second.promoted
    assert second.metrics_before_refit
    assert "version 1 before its refit" in second.reason
    prepared = manifest(tmp_path, "prepare")
    assert (prepared["parent"]["version"], prepared["rows"]["validation"] > 1000) == ("1", True)

    # Without the chosen model, only the refit is left, and it has trained on every row.
    for folder in [*tmp_path.glob("work/movies/runs/*"), *tmp_path.glob("work/movies/served/*-before-refit")]:
        shutil.rmtree(folder)
    third = Pipeline(parse_config(settings, {"train.init_from": None, "train.refit": False})).run()

    assert not third.promoted
    assert "no test rows that neither it nor version 2 trained on" in third.reason


def test_a_forecaster_is_refit_on_its_held_out_steps(spark, in_process, tmp_path):
    """The series drift upward only in their held-out steps."""
    rows = pd.DataFrame(
        [(f"s{series}", step) for series in range(4) for step in range(60)], columns=["unique_id", "ds"]
    )
    rows["y"] = 10.0 + rows.ds % 3 + (rows.ds - 40).clip(lower=0) + np.random.default_rng(0).normal(0, 0.1, len(rows))
    settings = {
        "name": "demand",
        "mlflow": {"gate": False},
        "workspace": str(tmp_path),
        "series": {"frequency": 1, "horizon": 3, "season": 3, "validation": 10, "test": 10, "fallback": False},
        "model": {"type": "nhits", "width": 16, "input_size": 6, "windows": 64},
        "train": {"max_steps": 150, "learning_rate": 0.01},
    }
    truth = 10 + pd.Series([60, 61, 62] * 4) % 3 + [20, 21, 22] * 4
    errors = {}
    for refit in (False, True):
        pipeline = Pipeline(parse_config(settings, {"train.refit": refit}), source=rows)
        pipeline.run()
        forecasts = pipeline.forecast(rows).sort_values(["unique_id", "ds"], ignore_index=True)
        errors[refit] = (forecasts.forecast - truth).abs().mean()

    assert errors[True] < errors[False] / 2
    assert len(list(tmp_path.glob("demand/runs/*"))) == 2


def test_a_text_classifier_is_refit_on_its_labelled_held_out_rows_and_gains_no_class(spark, in_process, tmp_path):
    generate_reviews(60).assign(label=-1).to_csv(tmp_path / "test.csv", index=False)
    overrides = {
        "workspace": str(tmp_path),
        "data": {"test": str(tmp_path / "test.csv")},
        "model.pretrained": write_tiny_bert(tmp_path / "bert"),
        "train": {"refit": True, "epochs": 1},
    }

    result = Pipeline.from_yaml("conf/text.yaml", overrides=overrides, source=generate_reviews(200)).run()

    assert manifest(tmp_path, "refit")["rows"] == {"train": 200, "validation": 0, "test": 0}
    assert {tuple(json.loads(path.read_text())["classes"]) for path in tmp_path.rglob("text.json")} == {
        ("bad", "fair", "good")
    }
    assert len(mlflow.pyfunc.load_model(result.model_uri).predict({"sentence": ["a great film"]})) == 1
