"""Two models are compared on rows that neither trained on, and the verdict is told truly."""

import re
import shutil

import mlflow
import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

from rec_spark import Pipeline
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.synthetic.series import generate_demand
from tests.configs import parts_by_row, ratings_config
from tests.ranks import launch_here

RATINGS = generate_ratings(4000, users=40, items=30).assign(age=lambda rows: rows.userId % 9, row=range(4000))


def gated(folder, **sections):
    defaults = {
        "label": {"column": "rating", "binarize": 3.5},
        "train": {"epochs": 3, "batch_size": 128},
        "mlflow": {"gate": {"metric": "auroc"}},
    }
    return ratings_config(folder, folder / "ratings.csv", **defaults | sections)


def figures(result):
    """The challenger's and the champion's, as the verdict gives them."""
    return [float(number) for number in re.findall(r" is (\d+\.\d+)", result.reason)]


def auroc_of(version, rows):
    scores = mlflow.pyfunc.load_model(f"models:/movies/{version}").predict(rows)
    return roc_auc_score(rows.rating >= 3.5, scores)


def rows_in(parts, part):
    return {row for row in parts if parts[row] == part}


@pytest.fixture(scope="module")
def first_night(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("champion")
    RATINGS.to_csv(folder / "ratings.csv", index=False)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        assert Pipeline(gated(folder)).run().promoted
    return folder, parts_by_row(gated(folder))


@pytest.fixture
def champion(first_night, tmp_path, in_process):
    """A copy of a workspace with one promoted version, and the part of each row for that version."""
    shutil.copytree(first_night[0], tmp_path, dirs_exist_ok=True)
    return first_night[1]


@pytest.mark.parametrize(
    "edit",
    [
        {"features": {"categorical": ["userId", "movieId"], "numeric": ["age"]}, "model": {"type": "dcn"}},
        {"split": {"seed": 1, "fractions": [0.4, 0.1, 0.5]}},
        {"split": {"key": "row", "fractions": [0.4, 0.1, 0.5]}},
    ],
    ids=["a feature", "the seed", "the key"],
)
def test_after_an_edit_both_models_are_measured_on_the_rows_that_neither_trained_on(champion, tmp_path, edit):
    result = Pipeline(gated(tmp_path, **edit)).run()

    test = rows_in(parts_by_row(gated(tmp_path, **edit)), "test")
    new_to_both = RATINGS.iloc[sorted(test - rows_in(champion, "train"))]
    assert (len(new_to_both) == len(test)) == ("features" in edit)
    assert figures(result) == pytest.approx([auroc_of(2, new_to_both), auroc_of(1, new_to_both)], abs=2e-4)


@pytest.mark.long
def test_where_the_champion_trained_on_every_test_row_the_summary_says_so(champion, tmp_path):
    trained = sorted(rows_in(champion, "train"))
    RATINGS.assign(part=np.where(RATINGS.row.isin(trained[:500]), "test", "train")).to_csv(
        tmp_path / "ratings.csv", index=False
    )

    result = Pipeline(gated(tmp_path, split={"method": "column", "column": "part"})).run()

    assert not result.promoted
    assert "no test rows that neither it nor version 1 trained on" in result.reason


@pytest.mark.long
def test_a_warm_start_holds_out_no_row_that_its_parent_trained_on(champion, tmp_path):
    settings = gated(tmp_path, split={"seed": 1}, train={"epochs": 1, "init_from": "champion"})

    result = Pipeline(settings).run()

    new_to_both = RATINGS.iloc[sorted(rows_in(parts_by_row(settings), "test") - rows_in(champion, "train"))]
    assert result.metrics["auroc"] == pytest.approx(auroc_of(2, new_to_both), abs=2e-4)
    assert figures(result)[0] == pytest.approx(result.metrics["auroc"], abs=1e-4)


def test_a_model_with_no_metrics_is_not_promoted_and_promoted_follows_the_alias(champion, tmp_path):
    pipeline = Pipeline(gated(tmp_path, mlflow={}, split={"fractions": [1, 0, 0]}))

    unmeasured = pipeline.run()
    pipeline.promote(2)
    by_hand = pipeline.run()

    assert (unmeasured.promoted, unmeasured.metrics, by_hand.promoted) == (False, {}, True)
    assert "it has no metrics" in unmeasured.reason


@pytest.mark.long
def test_a_version_that_lost_the_alias_is_no_longer_reported_as_promoted(champion, tmp_path):
    pipeline = Pipeline(gated(tmp_path, mlflow={}, train={"epochs": 1}))
    assert pipeline.run().promoted

    pipeline.promote(1)

    result = pipeline.run()
    assert (result.promoted, result.reason) == (False, "the alias champion has since been moved to version 1")
    assert pipeline.score(RATINGS[:1], model="champion").model_version.tolist() == ["1"]
    assert pipeline.score(RATINGS[:1], model="2").model_version.tolist() == ["2"]


@pytest.mark.long
def test_a_challenger_that_loses_to_the_baseline_replaces_a_champion_that_is_worse(spark, tmp_path, in_process):
    def run(rows):
        settings = gated(tmp_path, split={"method": "column", "column": "part"}, mlflow={"gate": {}})
        rows.to_csv(tmp_path / "ratings.csv", index=False)
        return Pipeline(settings | {"train": {"epochs": 4, "batch_size": 64}}).run()

    run(RATINGS.assign(part=np.resize(["train"] * 4 + ["test"], 4000), rating=5.5 - RATINGS.rating))
    # Tastes have turned around, and in the test rows the grades of a third of the rows are wrong.
    later = RATINGS.assign(part=np.resize(["train"] * 3 + ["test"] * 2, 4000))
    is_wrong = (later.part == "test") & (later.row % 3 == 0)
    result = run(later.assign(rating=later.rating.mask(is_wrong, np.where(later.rating < 3.5, 5, 1))))

    challenger, champion = figures(result)
    assert result.metrics["baseline_log_loss"] < challenger < champion
    assert result.promoted


@pytest.mark.long
def test_forecasters_are_compared_on_the_steps_after_the_champions_training(spark, tmp_path, in_process):
    def run(days, validation, **series):
        roles = {"id": "store", "time": "day", "target": "sales", "frequency": "D", "horizon": 4}
        settings = {
            "name": "demand",
            "workspace": str(tmp_path),
            "series": roles | {"validation": validation, **series},
            "model": {"type": "nhits", "width": 8},
            "train": {"max_steps": 5},
            "mlflow": {"gate": {}} if days != 60 else {},
        }
        return Pipeline(settings, source=rows[rows.day < pd.Timestamp("2024-01-01") + pd.Timedelta(days=days)]).run()

    rows = generate_demand(stores=3, days=62, ahead=0).astype({"day": "datetime64[us]"})
    # The champion trains on the first 56 days.
    run(60, 4)

    partly_seen = run(62, 12, static=["size"])
    wholly_seen = run(50, 4)

    on_all_twelve_steps = partly_seen.metrics["mase"]
    assert len(figures(partly_seen)) == 2
    assert figures(partly_seen)[0] != pytest.approx(on_all_twelve_steps, abs=1e-4)
    assert "no validation rows that neither it nor version" in wholly_seen.reason
