"""Confidence intervals, slices, calibration and the linear baseline of a click model."""

import json
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from rec_spark import Pipeline
from rec_spark.config.load import parse_config
from rec_spark.features.fitted import FittedFeatures
from rec_spark.metrics.binary import BinaryMetrics
from rec_spark.metrics.intervals import GROUPS, difference_intervals, intervals, jackknife
from rec_spark.recommenders.evaluation.row_metrics import _lengths_within
from rec_spark.stages.evaluate import _warn_of_losses
from rec_spark.workspace.manifests import EvaluationResults
from tests.configs import ratings_config
from tests.ranks import launch_here


def mean_of(totals):
    return {"mean": totals[0] / totals[1]}


def test_an_interval_holds_the_true_mean_nineteen_times_in_twenty_and_a_paired_one_is_narrower():
    generator, covered = np.random.default_rng(0), 0
    for _ in range(1000):
        totals = np.column_stack([generator.exponential(size=(GROUPS, 50)).sum(axis=1), np.full(GROUPS, 50)])
        low, high = intervals(mean_of(totals.sum(axis=0)), jackknife(totals, mean_of))["mean"]
        covered += low < 1 < high
    methods = {"model": totals + np.array([5, 0]), "other": totals}

    difference = difference_intervals(
        {name: mean_of(values.sum(axis=0)) for name, values in methods.items()},
        {name: jackknife(values, mean_of) for name, values in methods.items()},
    )

    assert covered == pytest.approx(950, abs=20)
    assert difference["other"]["mean"] == pytest.approx((0.1, 0.1))


def test_the_calibration_error_is_the_mean_gap_between_predicted_and_observed_rates():
    metrics = BinaryMetrics()
    totals = np.zeros(metrics.size)
    # Rows that are given 0.2 click half of the time, and as many that are given 0.5 click half of the time too.
    metrics.add(totals, np.repeat([np.log(0.25), 0.0], 10), np.tile([0.0, 1.0], 10), None)

    assert metrics.calibration_error(totals) == pytest.approx(0.15, abs=1e-4)


def test_a_slice_of_lists_keeps_each_lists_rows_together():
    assert _lengths_within(np.array([2, 3, 1, 2]), np.array([0, 1, 5, 7])).tolist() == [2, 1, 1]


def test_a_loss_to_a_baseline_names_it_and_says_what_to_try(capsys, tmp_path):
    methods = {"model": {"log_loss": 0.5}, "baseline": {"log_loss": 0.6}, "linear": {"log_loss": 0.49}}
    results = EvaluationResults(methods=methods, differences={"linear": {"log_loss": (-0.01, 0.03)}})

    _warn_of_losses(results, parse_config(ratings_config(tmp_path)))

    (warning,) = capsys.readouterr().err.splitlines()
    assert "the linear model on log_loss: 0.5000 against 0.4900, which is within the noise. You could set" in warning
    assert "`model.type: auto`, which tries the simple models too, lower" in warning


@pytest.fixture(scope="module")
def clicks(spark, tmp_path_factory):
    """Clicks that a linear model explains wholly. The users from 100 on appear only in the test rows."""
    folder, generator, count = tmp_path_factory.mktemp("clicks"), np.random.default_rng(0), 9000
    rows = pd.DataFrame({"user": generator.integers(100, size=count), "ad": generator.zipf(1.3, count) % 40})
    rows["part"] = generator.choice(["train", "validation", "test"], count, p=[0.6, 0.1, 0.3])
    rows.loc[(rows.part == "test") & (rows.index % 5 == 0), "user"] += 100
    rows["price"] = generator.normal(size=count)
    rows["site.name"] = generator.choice(["a", "b", None], count)
    rows["truth"] = 1 / (1 + np.exp(2 - generator.normal(size=40)[rows.ad] - rows.price))
    rows["click"] = (generator.random(count) < rows.truth).astype(int)
    settings = {
        "name": "clicks",
        "workspace": str(folder),
        "label": {"column": "click"},
        "split": {"method": "column", "column": "part"},
        "features": {"categorical": ["user", "ad"], "numeric": ["price"], "numeric_bins": 4},
        "model": {"type": "wide_deep", "layers": [16]},
        "train": {"epochs": 3},
        "evaluate": {"by": ["site.name"]},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        result = Pipeline(settings, source=rows).run()
    rows["score"] = mlflow.pyfunc.load_model(result.model_uri).predict(rows[["user", "ad", "price"]])
    return SimpleNamespace(folder=folder, result=result, rows=rows, test=rows[rows.part == "test"])


def test_the_linear_baseline_is_near_the_true_linear_model(clicks):
    metrics, test = clicks.result.metrics, clicks.test

    assert metrics["linear_auroc"] == pytest.approx(roc_auc_score(test.click, test.truth), abs=0.015)
    assert metrics["linear_log_loss"] == pytest.approx(log_loss(test.click, test.truth), abs=0.02)
    assert metrics["baseline_log_loss"] > metrics["linear_log_loss"] + 0.1


def test_each_slice_has_the_metrics_that_scikit_learn_gives_its_rows(clicks):
    test, counts = clicks.test, clicks.rows[clicks.rows.part == "train"].ad.value_counts()
    expected = {
        ("user", "known"): test[test.user < 100],
        ("user", "new"): test[test.user >= 100],
        ("ad", "head"): test[test.ad.isin(counts.index[:8])],
        ("ad", "tail"): test[test.ad.isin(counts.index[8:])],
        ("site.name", "a"): test[test["site.name"] == "a"],
        ("site.name", "b"): test[test["site.name"] == "b"],
        ("site.name", "(empty)"): test[test["site.name"].isna()],
    }

    slices = {(data.by, data.value): data for data in clicks.result.slices}

    assert slices.keys() == expected.keys()
    for key, rows in expected.items():
        assert slices[key].count == len(rows)
        assert slices[key].methods["model"]["auroc"] == pytest.approx(roc_auc_score(rows.click, rows.score), abs=1e-3)
        assert slices[key].methods["model"]["log_loss"] == pytest.approx(log_loss(rows.click, rows.score), abs=1e-5)


def test_the_interval_of_the_log_loss_is_about_that_of_a_mean(clicks):
    losses = -np.log(np.where(clicks.test.click, clicks.test.score, 1 - clicks.test.score))

    low, high = clicks.result.intervals["log_loss"]

    assert (low + high) / 2 == pytest.approx(losses.mean(), abs=1e-5)
    assert (high - low) / 2 == pytest.approx(1.96 * losses.std() / len(losses) ** 0.5, rel=0.4)


def test_the_defaults_from_the_data_are_logged_and_a_key_that_is_set_is_kept(clicks):
    parameters = mlflow.MlflowClient(clicks.result.tracking_uri).get_run(clicks.result.run_id).data.params
    job = json.loads(next(clicks.folder.glob("clicks/runs/*/job.json")).read_text())

    assert (parameters["train.batch_size"], parameters["train.epochs"]) == ("128", "3")
    assert job["train"]["batch_size"] == 128


def test_numeric_bins_are_the_quantiles_of_the_training_rows(clicks):
    prices = clicks.rows.price[clicks.rows.part == "train"]

    (price,) = FittedFeatures.read(str(next(clicks.folder.glob("clicks/features/*/features.json")))).numeric

    quartiles = np.quantile((prices - prices.mean()) / prices.std(), [0.25, 0.5, 0.75])
    assert price.quantiles[1:-1] == pytest.approx(quartiles, abs=0.01)
