"""Several labels, regression and counts, from the loss to the registered model."""

from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import log_loss, mean_absolute_error, mean_squared_error, roc_auc_score

from rec_spark import Pipeline, RecSparkError
from rec_spark.config.load import parse_config
from rec_spark.features.fitted import NumericFeature
from rec_spark.models.layers import PiecewiseLinear
from rec_spark.models.plain import PlainModel
from rec_spark.tasks.several_labels import FittedLabel, SeveralLabels
from rec_spark.tasks.task import LabelStatistics, Targets
from rec_spark.testing.rows import WITH_HISTORY, random_rows
from tests.ranks import launch_here

LABELS = (
    FittedLabel(column="click"),
    FittedLabel(column="time (s)", kind="regression", mean=10, deviation=2, loss_weight=3, score_weight=0.5),
)


def test_the_loss_and_the_metrics_leave_out_a_missing_label():
    generator = np.random.default_rng(0)
    outputs = generator.normal(size=(200, 2))
    labels = np.column_stack([generator.integers(2, size=200), generator.normal(10, 2, 200)])
    labels[generator.random((200, 2)) < 0.3] = np.nan
    task, (has_click, has_time) = SeveralLabels(LABELS), np.isfinite(labels).T
    metrics = task.metric_accumulator(LabelStatistics())
    totals = np.zeros(metrics.size)

    logits = torch.tensor(outputs, requires_grad=True)
    loss = task.summed_loss(logits, Targets(torch.tensor(labels)), LabelStatistics())
    loss.backward()
    metrics.add(totals, task.rescaled(outputs), labels, None)

    probabilities, times = 1 / (1 + np.exp(-outputs[:, 0])), 10 + 2 * outputs[:, 1]
    clicks, seconds = (labels[has_click, 0], probabilities[has_click]), (labels[has_time, 1], times[has_time])
    time_loss = mean_squared_error(*seconds) / 8
    assert loss.item() == pytest.approx(log_loss(*clicks) * has_click.sum() + 3 * time_loss * has_time.sum())
    assert ((logits.grad != 0).numpy() == np.isfinite(labels)).all()
    expected = {
        "weighted_loss": log_loss(*clicks) + 3 * time_loss,
        "log_loss_click": log_loss(*clicks),
        "auroc_click": roc_auc_score(*clicks),
        "rmse_time__s_": mean_squared_error(*seconds) ** 0.5,
        "mae_time__s_": mean_absolute_error(*seconds),
    }
    assert metrics.summarize(totals) == pytest.approx(expected, abs=1e-3)
    np.testing.assert_allclose(task.link(task.rescaled(outputs)), probabilities + 0.5 * times)


@pytest.mark.parametrize("row_count", [0, 1, 5])
@pytest.mark.parametrize(
    "model", [{"type": name} for name in ("wide_deep", "dlrm", "dcn", "din")] + [{"type": "mmoe", "private_experts": 2}]
)
def test_every_ranker_gives_a_logit_for_each_label_and_trains_every_parameter(model, row_count):
    features = WITH_HISTORY.model_copy(
        update={"labels": LABELS, "numeric": (NumericFeature(name="price", quantiles=(-1, 0, 2)),)}
    )
    plain = PlainModel(model, features)
    plain.network.initialize_output_bias([0.5, -1.0])

    logits = plain(random_rows(features, row_count))
    logits.sum().backward()

    assert logits.shape == (row_count, 2)
    assert all(parameter.grad is not None for parameter in plain.network.parameters())


def test_a_number_fills_the_bins_below_it_and_part_of_its_own():
    layer = PiecewiseLinear([NumericFeature(name="a"), NumericFeature(name="b", quantiles=(0, 1, 5, 6))])

    assert layer(torch.tensor([[9.0, 2.0]])).tolist() == [[9, 2, 0.5, -0.25, -0.5]]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"label.column": "other"}, "either `labels` or label.column"),
        ({"labels": ["a", "A"]}, "one column twice"),
        ({"labels": ["a", "user"]}, "'user' is the label"),
        ({"label.group": "user"}, "no label.group"),
        ({"labels": [{"column": "a", "task": "regression", "binarize": 1}]}, "no `binarize`"),
        ({"model": {"type": "two_tower", "query": ["user"], "candidate": ["item"]}}, "one score for each row"),
    ],
)
def test_labels_that_make_no_sense_are_refused(changes, message):
    settings = {
        "name": "x",
        "labels": ["a", "b"],
        "features": {"categorical": ["user", "item"]},
        "model": {"type": "mmoe"},
    }
    with pytest.raises(RecSparkError, match=message):
        parse_config(settings, changes)


@pytest.fixture(scope="module")
def feed(spark, tmp_path_factory):
    """Whether a row is clicked depends on its author, whom only the counts know. Its time depends on its length."""
    folder, generator, size = tmp_path_factory.mktemp("feed"), np.random.default_rng(0), 8000
    items = pd.DataFrame(
        {"itemId": range(4000), "author": np.arange(4000) % 40, "length": generator.uniform(0, 3, 4000)}
    )
    rows = pd.DataFrame({"userId": generator.integers(50, size=size), "itemId": generator.integers(4000, size=size)})
    rows["timestamp"] = 1_700_000_000 + np.arange(size) * 150
    rows["click"] = (generator.random(size) < np.where(rows.itemId % 2, 0.85, 0.15)).astype(int)
    rows["seconds"] = 500 + 100 * np.sin(2 * items.length[rows.itemId].to_numpy()) + generator.normal(0, 10, size)
    rows["noise"] = generator.integers(2, size=size)
    rows.loc[generator.random(size) < 0.3, "seconds"] = np.nan
    rows.to_csv(folder / "rows.csv", index=False, na_rep="NA")
    items.to_csv(folder / "items.csv", index=False)
    settings = {
        "name": "feed",
        "workspace": str(folder / "work"),
        "data": {
            "source": str(folder / "rows.csv"),
            "joins": [{"source": str(folder / "items.csv"), "key": "itemId", "static": True}],
        },
        "labels": [
            {"column": "click", "score_weight": 100},
            {"column": "seconds", "task": "regression", "score_weight": 1},
            "noise",
        ],
        "split": {"method": "time"},
        "features": {"categorical": ["userId"], "numeric": ["length"], "counts": ["author", "userId"]},
        "model": {"type": "mmoe", "private_experts": 1, "experts": 2},
        "train": {"epochs": 4, "patience": None, "refit": False},
        "serving": {"carry": True},
        "mlflow": {"gate": {"metric": "rmse_seconds", "min_delta": -1000, "no_label_worse": True}},
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        pipeline = Pipeline(settings)
        return SimpleNamespace(pipeline=pipeline, result=pipeline.run(), rows=rows, settings=settings, folder=folder)


@pytest.mark.slow
def test_each_label_is_learned_beside_its_baselines_and_noise_stays_at_chance(feed):
    metrics = feed.result.metrics

    assert metrics["auroc_click"] > 0.8
    assert metrics["auroc_noise"] == pytest.approx(0.5, abs=0.06)
    assert max(metrics["rmse_seconds"], metrics["linear_rmse_seconds"]) < 20 < metrics["baseline_rmse_seconds"]
    assert set(list(feed.result.importances)[:2]) == {"counts by author", "length"}
    assert "counts by author" in (feed.folder / "work/feed/report.html").read_text()


@pytest.mark.slow
def test_score_needs_no_labels_and_the_pyfunc_gives_the_same_from_two_ids(feed):
    pairs = pd.DataFrame({"userId": [1, 2, 999, 3], "itemId": [10, 11, 12, 99_999]})
    model = mlflow.pyfunc.load_model(feed.result.model_uri)

    scored = feed.pipeline.score(pairs)
    served = model.predict(pairs.to_dict("list"))

    assert list(scored) == ["userId", "itemId", "score_click", "score_seconds", "score_noise", "score", "model_version"]
    np.testing.assert_allclose(scored.score, 100 * scored.score_click + scored.score_seconds)
    np.testing.assert_allclose(served, scored[list(served)], rtol=1e-5)
    other_author = model.predict({"userId": [1], "itemId": [10], "author": [11]})
    assert served.score_click[0] < 0.4 < 0.6 < other_author.score_click[0]
    with pytest.raises(RecSparkError, match="score_click"):
        feed.pipeline.score(pairs.assign(score_click=1))


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_the_gate_refuses_a_version_in_which_one_label_is_worse(feed):
    labels = [{"column": "click", "loss_weight": 0}, *feed.settings["labels"][1:]]

    result = Pipeline(feed.settings | {"labels": labels}).run()

    assert (result.promoted, result.reason.partition(",")[0]) == (False, "its log_loss_click is worse")


@pytest.mark.slow
@pytest.mark.usefixtures("in_process")
def test_a_rating_is_predicted_in_its_own_unit_by_score_recommend_and_the_pyfunc(spark, tmp_path):
    generator = np.random.default_rng(0)
    rows = pd.DataFrame({"userId": generator.integers(30, size=3000), "itemId": generator.integers(20, size=3000)})
    rows["rating"] = 1000 + 50 * (rows.userId % 3) - 20 * (rows.itemId % 4) + generator.normal(0, 5, 3000)
    settings = {
        "name": "ratings",
        "workspace": str(tmp_path),
        "label": {"column": "rating", "task": "regression"},
        "features": {"categorical": ["userId", "itemId"]},
        "model": {"type": "two_tower", "query": ["userId"], "candidate": ["itemId"]},
        "train": {"epochs": 5},
    }
    pipeline = Pipeline(settings, source=rows)

    result = pipeline.run()

    assert result.metrics["mae"] < result.metrics["rmse"] < 8 < 40 < result.metrics["baseline_rmse"]
    best = pipeline.recommend(queries=pd.DataFrame({"userId": [2]}), top=1, keep_seen=True)
    assert best.score[0] == pytest.approx(1100, abs=10)
    served = mlflow.pyfunc.load_model(result.model_uri).predict({"userId": [2], "itemId": [best.itemId[0]]})
    assert served == pytest.approx([best.score[0]], abs=1e-2)
