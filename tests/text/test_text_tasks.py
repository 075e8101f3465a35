"""Several classes for a row, scores and pairs: how they are found, measured and served."""

import json
import re
from pathlib import Path

import mlflow
import numpy as np
import pandas as pd
import pytest
import yaml
from scipy import stats
from sklearn import metrics as theirs

from rec_spark import Pipeline, RecSparkError
from rec_spark.cli import main
from rec_spark.config.load import parse_config
from rec_spark.text.labels import detect_label, label_values
from rec_spark.text.metrics import CorrelationMetrics, MultilabelMetrics
from rec_spark.text.tasks import LabelSpec, Multilabel
from tests.tiny_bert import write_tiny_bert

TOPICS = np.array(["book", "film", "plot"])
WORTH = {"awful": 100.0, "plain": 150.5, "great": 300.25}


def detected(cells, task=None):
    return detect_label(cells, "label", task=task, decimal=None)


def suggested_settings(error):
    return [yaml.safe_load(setting) for setting in re.findall(r"`([\w.]+: [^`]+)`", str(error.value))]


@pytest.mark.parametrize(
    ("cells", "task"),
    [
        (["0", "1", "-1"], "multiclass"),
        (["1.0", "2.0"], "multiclass"),
        (["very good", "good", "very bad", "bad"], "multiclass"),
        (["Arts, Crafts", "Toys", "Home, Garden"], "multiclass"),
        (["(0.5, 1.5]", "(1.5, 2.5]"], "multiclass"),
        (["a|b", "b|c"], "multilabel"),
        (["joy, fear", "joy", "fear"], "multilabel"),
        (["0,3", "1,2", "0,1", "0", "1", "2", "3"], "multilabel"),
        (["0,2,4", "4"], "multilabel"),
        (['["a"]', "[]"], "multilabel"),
        (["0.250", "3.450", "5", "NA"], "regression"),
        (["-1e-3", "2"], "regression"),
        (["3,3", "1,25", "4"], "regression"),
    ],
)
def test_the_task_follows_from_the_cells(cells, task):
    assert detected(cells).task == task


@pytest.mark.parametrize(
    "cells",
    [
        ["4,5", "3,5", "3", "4", "5"],
        ["1,000", "2,500"],
        ["Paris, France", "Lyon, France", "Rome, Italy"],
        ["Toys", "Toys,Games", "Books"],
        ["Arts, Crafts", "a", "b", "c", "a, b", "a, c", "b, c"],
        ["under 1,000", "1,000 to 5,000", "over 5,000"],
        ["[0.5, 1.5]", "[1.5, 2.5]"],
    ],
)
def test_cells_with_two_readings_are_refused_and_each_suggestion_settles_them(cells):
    with pytest.raises(RecSparkError) as error:
        detected(cells)

    tasks = [setting["label.task"] for setting in suggested_settings(error)]
    assert "multiclass" in tasks
    assert [detected(cells, task).task for task in tasks] == tasks


def test_whole_numbers_are_a_regression_if_the_task_says_so(spark):
    frame = spark.createDataFrame([(1,), (5,), (None,)], "stars int")

    values = frame.select(label_values(frame, "stars", detected(["1", "5"], "regression"))).collect()

    assert [repr(value) for (value,) in values] == ["1.0", "5.0", "None"]


def test_lists_of_classes_are_read_in_every_form(spark):
    columns = {
        "bars": ["Arts, Crafts| b|b", "b", None],
        "json": ['["Arts, Crafts", "b"]', "['b']", "[]"],
        "array": [["b", "Arts, Crafts"], ["b", None], None],
        "tuple": ["('Arts, Crafts', 'b')", "('b',)", "()"],
        "spaced_ids": ["0 1", "1", ""],
        "indicators": [[1.0, 1.0], [0.0, 1.0], [0.0, 0.0]],
    }
    frame = spark.createDataFrame(list(zip(*columns.values(), strict=True)), list(columns))
    labels = {name: detected([str(cell) for cell in cells if cell]) for name, cells in columns.items()}

    rows = frame.select(*(label_values(frame, name, label) for name, label in labels.items())).collect()

    assert list(zip(*rows, strict=True)) == [(["Arts, Crafts", "b"], ["b"], [])] * 4 + [(["0", "1"], ["1"], [])] * 2


def test_the_metrics_of_several_classes_equal_scikit_learns():
    generator = np.random.default_rng(0)
    # The last class is one that the model lacks.
    targets, weights = (generator.random((200, 5)) < 0.3).astype(np.uint8), generator.random(200)
    logits = generator.normal(size=(200, 4)) + 2 * targets[:, :4] - 1
    metrics = MultilabelMetrics(4)
    totals = np.zeros(metrics.size)

    for rows in (slice(0, 50), slice(50, 50), slice(50, 200)):
        metrics.add(totals, logits[rows], targets[rows], weights[rows])

    predicted = np.column_stack([logits > 0, np.zeros(200, bool)])
    probabilities = stats.logistic.cdf(logits)
    assert metrics.summarize(totals) == pytest.approx(
        {
            "micro_f1": theirs.f1_score(targets, predicted, average="micro", sample_weight=weights),
            "macro_f1": theirs.f1_score(targets, predicted, average="macro", sample_weight=weights),
            "log_loss": theirs.log_loss(targets[:, :4].ravel(), probabilities.ravel(), sample_weight=weights.repeat(4)),
        }
    )


def test_the_baseline_predicts_the_frequent_classes_that_give_the_best_micro_f1():
    # The commonest one, two and three classes give 0.8 / 1.8, 1.4 / 2.8 and 1.6 / 3.8.
    logits, metrics = Multilabel(("a", "b", "c"), LabelSpec()).baseline(np.array([0.1, 0.4, 0.3]))

    assert (logits > metrics.threshold).tolist() == [False, True, True]


@pytest.mark.parametrize("spread", [1, 0.01], ids=["a fit model", "a model that stays near the mean"])
@pytest.mark.parametrize("shape", [np.exp, np.round, lambda values: 1e9 + values], ids=["skewed", "whole", "large"])
def test_the_metrics_of_a_score_equal_scipys(shape, spread):
    signal, noise = np.random.default_rng(0).normal(size=(2, 1000))
    labels = shape(signal)
    predictions = labels.mean() + spread * (shape(0.8 * signal + 0.5 * noise) - labels.mean())
    metrics = CorrelationMetrics(labels.mean(), labels.std(), tuple(np.sort(labels)[::8]))
    totals = np.zeros(metrics.size)

    for rows in (slice(0, 50), slice(50, 50), slice(50, 1000)):
        metrics.add(totals, predictions[rows, None], labels[rows], np.ones(1000)[rows])

    assert metrics.summarize(totals) == {
        "rmse": pytest.approx(theirs.mean_squared_error(labels, predictions) ** 0.5),
        "mae": pytest.approx(theirs.mean_absolute_error(labels, predictions)),
        "pearson": pytest.approx(np.corrcoef(labels, predictions)[0, 1]),
        "spearman": pytest.approx(stats.spearmanr(labels, predictions)[0], abs=0.002),
    }


@pytest.fixture
def pipeline_for(spark, in_process, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    # With BERT's own small weights, a network this narrow is slow to learn more than one output.
    pretrained = write_tiny_bert(tmp_path / "bert", initializer_range=0.1)
    settings = {
        "name": "texts",
        "data": {"source": "train.parquet", "validation": "validation.parquet"},
        "split": {"fractions": [1, 0, 0]},
        "label": {"column": "label"},
        "features": {"text": ["a", "b"]},
        "model": {"type": "text_classifier", "pretrained": pretrained},
        "train": {"epochs": 6, "learning_rate": 0.003, "batch_size": 16},
    }
    return lambda overrides=None: Pipeline(parse_config(settings, overrides))


def write_pairs(label_of):
    """Write pairs of which the first text names some topics, and the second a verdict. Return the validation rows."""
    generator = np.random.default_rng(0)
    topics = [TOPICS[generator.random(3) < 0.4].tolist() for _ in range(480)]
    verdicts = generator.choice(list(WORTH), 480)
    rows = pd.DataFrame({"a": map(" ".join, topics), "b": verdicts, "label": map(label_of, topics, verdicts)})
    rows[:400].to_parquet("train.parquet", index=False)
    rows[400:].to_parquet("validation.parquet", index=False)
    return rows[400:].reset_index(drop=True)


@pytest.mark.slow
def test_each_of_several_classes_is_learned_and_served_by_itself(pipeline_for):
    validation = write_pairs(lambda topics, _: topics)
    pipeline = pipeline_for()

    result = pipeline.run()

    scored = pipeline.score(validation[["a", "b"]])
    served = mlflow.pyfunc.load_model(result.model_uri).predict(validation[["a", "b"]])
    actual, predicted = ([np.isin(TOPICS, row) for row in rows] for rows in (validation.label, served.prediction))
    assert result.metrics["micro_f1"] == pytest.approx(theirs.f1_score(actual, predicted, average="micro"))
    assert result.metrics["micro_f1"] > 0.9 > 0.7 > result.metrics["baseline_micro_f1"] > 0.4
    assert list(map(list, scored.prediction)) == list(map(list, served.prediction))
    assert np.stack(scored.probabilities) == pytest.approx(np.stack(served.probabilities), abs=1e-5)
    assert "its micro_f1 is" in json.loads(Path("work/texts/register.json").read_text())["reason"]


@pytest.mark.slow
def test_a_decimal_score_of_a_pair_is_a_regression(pipeline_for):
    validation = write_pairs(lambda _, verdict: str(WORTH[verdict]))
    pipeline = pipeline_for({"train.refit": True, "train.epochs": 4})

    result = pipeline.run()

    served = mlflow.pyfunc.load_model(result.model_uri).predict(validation[["a", "b"]])
    labels, training_mean = validation.label.astype(float), pd.read_parquet("train.parquet").label.astype(float).mean()
    assert result.metrics["baseline_rmse"] == pytest.approx(((labels - training_mean) ** 2).mean() ** 0.5)
    assert result.metrics["rmse"] < result.metrics["baseline_rmse"] / 4
    assert served.prediction.to_numpy() == pytest.approx(labels, abs=30)
    assert json.loads(Path("work/texts/refit.json").read_text())["rows"]["train"] == 480
    with pytest.raises(RecSparkError, match="but the metrics are rmse, pearson, spearman, mae"):
        pipeline_for({"train.monitor": "mcc"}).train()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("labels", "tasks"),
    [(["x", "y", None], ["multiclass", "multilabel"]), (["0.5", "2", "unsure"], ["regression", "multiclass"])],
)
def test_rows_with_no_label_are_refused_and_each_suggestion_works(pipeline_for, labels, tasks):
    write_pairs(lambda _, verdict: dict(zip(WORTH, labels, strict=True))[verdict])

    def prepared_task(overrides):
        pipeline = pipeline_for(overrides)
        pipeline.ingest()
        pipeline.prepare()
        features = json.loads(Path("work/texts/prepare.json").read_text())["features"]
        return json.loads(Path("work/texts", features, "text.json").read_text())["label"]["task"]

    with pytest.raises(RecSparkError, match="of the 480 rows have") as error:
        prepared_task({})

    assert [prepared_task(setting) for setting in suggested_settings(error)] == tasks


SENTENCES = [f"this is sentence number {number}" for number in range(60)]


@pytest.mark.parametrize(
    ("columns", "texts", "label"),
    [
        (
            {"note": SENTENCES, "premise": SENTENCES, "hypothesis": ["yes", "no"] * 30, "gold_label": ["a", "b"] * 30},
            ["premise", "hypothesis"],
            {"column": "gold_label"},
        ),
        (
            {"left": SENTENCES, "right": SENTENCES, "similarity": np.arange(60) / 7},
            ["left", "right"],
            {"column": "similarity", "task": "regression"},
        ),
        (
            {"body": [f"这是一个没有空格的很长的句子{row}" for row in range(60)], "tags": [["a", "b"], ["b"], []] * 20},
            ["body"],
            {"column": "tags", "task": "multilabel"},
        ),
    ],
)
def test_init_finds_pairs_scores_and_several_classes(spark, tmp_path, monkeypatch, columns, texts, label):
    monkeypatch.chdir(tmp_path)
    pd.DataFrame(columns).to_parquet("rows.parquet")

    assert main(["init", "rows.parquet"]) == 0

    settings = yaml.safe_load(Path("rows.yaml").read_text())
    assert (settings["features"], settings["label"]) == ({"text": texts}, label)
