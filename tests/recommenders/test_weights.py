"""`label.weight`, and rows from which nothing can be learned."""

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import log_loss, roc_auc_score

from rec_spark import Pipeline, RecSparkError
from tests.configs import ratings_config

BY_COLUMN = {"method": "column", "column": "part"}


def clicks(count, *, seed=0):
    """A log with no id or time, with each row's true chance of a click."""
    generator = np.random.default_rng(seed)
    ad, slot = generator.integers(30, size=count), generator.integers(4, size=count)
    chance = 1 / (1 + np.exp(1.5 - generator.normal(0, 0.8, 30)[ad] + 0.3 * slot))
    return pd.DataFrame({"ad": ad, "slot": slot, "click": (generator.random(count) < chance).astype(int)}), chance


def clicks_config(folder, **sections):
    features = {"features": {"categorical": ["ad", "slot"]}, "model": {"type": "wide_deep", "layers": [8]}}
    return {"name": "clicks", "workspace": str(folder), "label": {"column": "click"}, **features, **sections}


@pytest.mark.slow
def test_on_a_log_of_identical_rows_the_reported_auroc_is_the_true_models(spark, tmp_path, in_process):
    rows, chance = clicks(100_000)

    result = Pipeline(clicks_config(tmp_path, train={"epochs": 2}), source=rows).run()

    assert result.metrics["auroc"] == pytest.approx(roc_auc_score(rows.click, chance), abs=0.02)


@pytest.mark.slow
def test_metrics_and_the_baseline_are_weighted_and_the_unit_of_the_weights_changes_nothing(spark, tmp_path, in_process):
    rows, _ = clicks(4000)
    rows = rows.assign(part=np.resize(["train", "train", "validation", "test"], len(rows)), weight=10 - 9 * rows.click)
    label, train = {"column": "click", "weight": "weight"}, {"epochs": 2, "batch_size": 128, "precision": "float32"}
    pipelines = [
        Pipeline(
            clicks_config(tmp_path, name=name, label=label, split=BY_COLUMN, train=train),
            source=rows.assign(weight=rows.weight * unit),
        )
        for name, unit in (("plain", 1), ("tiny", 2.0**-200))
    ]

    plain, tiny = (pipeline.run().metrics for pipeline in pipelines)

    test, training = pipelines[0].score(rows[rows.part == "test"]), rows[rows.part == "train"]
    rate = np.average(training.click, weights=training.weight)
    assert plain == pytest.approx(tiny, abs=1e-6)
    expected = {
        "auroc": roc_auc_score(test.click, test.score, sample_weight=test.weight),
        "log_loss": log_loss(test.click, test.score, sample_weight=test.weight),
        "baseline_auroc": 0.5,
        "baseline_log_loss": log_loss(test.click, [rate] * len(test), sample_weight=test.weight),
    }
    assert {name: plain[name] for name in expected} == pytest.approx(expected, abs=1e-4)


LISTS = {"model": {"type": "dlrm", "loss": "listnet"}}


@pytest.mark.parametrize(
    ("sections", "cause"),
    [
        ({"label": {"column": "liked", "weight": "zero"}}, "zero, which is 0 in every training row"),
        ({"label": {"column": "liked", "weight": "only_likes"}}, "whose only_likes is above 0 has the label 1"),
        ({"label": {"column": "liked", "group": "row"}, **LISTS}, "Every training list of row has one row"),
        ({"label": {"column": "liked", "group": "only_likes"}, **LISTS}, "has equal labels"),
        ({"label": {}, "data": {"where": "movieId = 0"}}, "only one movieId"),
    ],
)
def test_rows_that_can_teach_nothing_are_refused_with_the_cause(spark, tmp_path, sections, cause):
    columns = ("id % 5 as userId", "id % 7 as movieId", "id % 2 as liked", "id % 2 as only_likes", "0 as zero")
    rows = spark.range(100).selectExpr(*columns, "id as row", "'train' as part")
    pipeline = Pipeline(ratings_config(tmp_path, split=BY_COLUMN, **sections), source=rows)
    pipeline.ingest()

    with pytest.raises(RecSparkError, match=cause):
        pipeline.prepare()


@pytest.mark.slow
def test_the_fallback_list_and_the_baseline_follow_the_weight_of_the_rows(spark, tmp_path, in_process):
    # Item a has the most rows, and item b the most weight. Each test user is new, and wants one item.
    training = [(user, "a", 1, "train") for user in range(6)] + [(0, "b", 20, "train"), (1, "c", 2, "train")]
    test = [(10, "b", 3, "test"), (11, "a", 1, "test"), (12, "c", 0, "test")]
    rows = pd.DataFrame(training + test, columns=["userId", "movieId", "plays", "part"])
    sections = {
        "label": {"weight": "plays"},
        "split": BY_COLUMN,
        "evaluate": {"top": 1, "als": False},
        "train": {"epochs": 1},
    }
    pipeline = Pipeline(ratings_config(tmp_path, **sections), source=rows)

    metrics = pipeline.run().metrics

    assert metrics["baseline_recall_at_1"] == pytest.approx(3 / 4)
    fallback = pipeline.recommend(top=3, queries=pd.DataFrame({"userId": [99]}))
    assert fallback.sort_values("rank").movieId.tolist() == ["b", "a", "c"]
