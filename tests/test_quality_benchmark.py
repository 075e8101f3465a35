"""The quality benchmark's scorer, table and kept results, on rows that can be worked out by hand."""

from dataclasses import replace
from math import log, log2, sqrt

import pandas as pd
import pytest

from benchmarks.quality import measures
from benchmarks.quality.baselines.forecasting import weekday_quantiles
from benchmarks.quality.runs import Run
from benchmarks.quality.splits import Sources, write_split
from benchmarks.quality.table import mean_and_range, quality_table
from benchmarks.quality.task import Baseline, Model, Task
from rec_spark import RecSparkError

NO_ROWS = pd.DataFrame()


def even_odds(train, test, seed):
    assert "label" not in test
    return test[["row"]].assign(score=0.5)


def long_odds(train, test, seed):
    return test[["row"]].assign(score=0.1)


TASK = Task(
    name="clicks",
    title="Clicks",
    data="a log",
    split=Sources.clicks,
    label="label",
    measures=(measures.AUROC, measures.LOG_LOSS),
    settings={},
    output="score",
    models=(Model("small", "a small model"), Model("large", "a large model")),
    baselines=(Baseline("even", even_odds, uses_seed=False), Baseline("long", long_odds, uses_seed=False)),
    published={"a paper": {"AUROC": 0.65, "log loss": 0.3}},
)


def test_scores_are_matched_to_likes_by_row_and_not_by_position():
    test = pd.DataFrame({"row": [0, 1, 2, 3], "rating": [3.5, 3.0, 5.0, 1.0]})
    output = pd.DataFrame({"row": [3, 2, 1, 0], "score": [0.1, 0.4, 0.6, 0.8]})

    # Of the four pairs of a like and a dislike, only 0.4 against 0.6 is in the wrong order.
    assert measures.auroc(NO_ROWS, test, output) == pytest.approx(3 / 4)
    assert measures.log_loss(NO_ROWS, test, output) == pytest.approx(-log(0.8 * 0.4 * 0.4 * 0.9) / 4)


@pytest.mark.parametrize(
    ("rows", "message"),
    [([0, 1], "no score for 1 of the 3 test rows"), ([0, 1, 2, 2], "1 of the output's rows repeat")],
)
def test_an_output_must_have_each_test_row_once(rows, message):
    test = pd.DataFrame({"row": [0, 1, 2], "label": [0, 1, 1]})

    with pytest.raises(RecSparkError, match=message):
        measures.auroc(NO_ROWS, test, pd.DataFrame({"row": rows, "score": 0.5}))


def test_matthews_correlation_is_that_of_the_confusion_matrix():
    test = pd.DataFrame({"row": range(6), "label": [1, 1, 1, 1, 0, 0]})
    output = pd.DataFrame({"row": range(6), "prediction": [1, 1, 1, 0, 0, 1]})

    assert measures.matthews_correlation(NO_ROWS, test, output) == pytest.approx((3 * 1 - 1 * 1) / sqrt(4 * 4 * 2 * 2))


def test_a_lists_gains_are_exponential_and_only_its_first_ten_rows_count():
    rows = [("a", 1, 0.9), *[("b", 1, 0.5)] * 10, ("a", 3, 0.2), ("b", 2, 0.1)]
    scored = pd.DataFrame(rows, columns=["userId", "rating", "score"]).rename_axis("row").reset_index()
    ten_ones = sum(1 / log2(rank + 1) for rank in range(1, 11))
    user_a = (1 + 7 / log2(3)) / (7 + 1 / log2(3))
    user_b = ten_ones / (ten_ones + 2)

    ndcg = measures.list_ndcg(NO_ROWS, scored.drop(columns="score"), scored[["row", "score"]])

    assert ndcg == pytest.approx((user_a + user_b) / 2)


def test_retrieval_counts_a_known_user_without_a_list_as_zero_and_a_repeated_item_once():
    train = pd.DataFrame({"userId": ["a", "b"], "movieId": ["seen", "seen"]})
    test = pd.DataFrame({"userId": ["a", "a", "b", "stranger"], "movieId": ["x", "y", "x", "x"]})
    output = pd.DataFrame({"userId": "a", "movieId": ["x", "x", "z"], "rank": [3, 2, 1]})
    user_a = (1 / log2(3)) / (1 + 1 / log2(3))

    assert measures.retrieval_ndcg(train, test, output) == pytest.approx((user_a + 0) / 2)


def test_forecast_errors_are_scaled_as_in_the_m4_competition():
    # From one day to the next, the first series rises by 2 and the second by 10.
    train = pd.DataFrame({"unique_id": ["a"] * 48 + ["b"] * 48, "y": [8] * 24 + [10] * 24 + [90] * 24 + [100] * 24})
    test = pd.DataFrame({"unique_id": ["a", "a", "b", "b"], "ds": [49, 50, 49, 50], "y": [10, 10, 100, 100]})
    output = test.drop(columns="y").assign(forecast=[10, 30, 60, 100]).iloc[::-1]

    assert measures.smape(train, test, output) == pytest.approx((0 + 200 * 20 / 40 + 200 * 40 / 160 + 0) / 4)
    assert measures.mase(train, test, output) == pytest.approx((10 / 2 + 20 / 10) / 2)


def test_the_quantile_loss_is_weighted_by_the_sales_and_an_interval_includes_its_ends():
    test = pd.DataFrame({"product": "a", "date": ["2011-09-03", "2011-09-04"], "units": [0, 10]})
    output = test.drop(columns="units").assign(forecast_q10=0, forecast_q50=2, forecast_q90=6)
    losses = [0.1 * 10, 0.5 * 2 + 0.5 * 8, 0.1 * 6 + 0.9 * 4]

    assert measures.weighted_quantile_loss(NO_ROWS, test, output) == pytest.approx(2 * sum(losses) / 3 / 10)
    assert measures.coverage(NO_ROWS, test, output) == 0.5


def test_a_weekdays_quantiles_count_its_days_without_a_row_as_zero():
    mondays = pd.date_range(end="2011-08-29", periods=7, freq="7D").strftime("%Y-%m-%d")
    train = pd.DataFrame({"product": "a", "date": mondays, "units": range(1, 8)})
    test = pd.DataFrame({"product": "a", "date": ["2011-08-30", "2011-09-05"]})

    output = weekday_quantiles(train, test, seed=0)

    # The thirteen Mondays are six zeros and 1 to 7.
    assert output[list(measures.QUANTILES)].to_numpy().tolist() == [[0, 0, 0], [0, 1, pytest.approx(5.8)]]


@pytest.mark.parametrize(
    ("values", "seeds", "text"),
    [
        ([0.80, 0.71, 0.74], 3, "0.750 (0.710 to 0.800)"),
        ([0.80, 0.70], 3, "0.750 (0.700 to 0.800, 2 of 3 seeds)"),
        ([0.80], 3, "0.800 (1 of 3 seeds)"),
        ([0.80], 1, "0.800"),
        ([], 3, "not run"),
    ],
)
def test_a_figure_is_the_mean_and_the_range_of_its_seeds(values, seeds, text):
    assert mean_and_range(values, decimals=3, seeds=seeds) == text


def test_the_table_puts_the_strongest_baseline_first_and_marks_published_figures():
    figures = {
        ("clicks", "small"): [{"AUROC": 0.7, "log loss": 0.5}, {"AUROC": 0.8, "log loss": 0.4, "seconds": 12.4}],
        ("clicks", "even_odds"): [{"AUROC": 0.6, "log loss": 0.7}],
    }

    assert quality_table([TASK], figures, seeds=2).splitlines() == [
        "| Task | Data | Measure | Model | Result | Seconds | Baselines, strongest first |",
        "|---|---|---|---|---|---|---|",
        "| Clicks | a log | AUROC | a small model | 0.7500 (0.7000 to 0.8000) | 12 "
        "| a paper 0.6500 (published); even 0.6000; long not run |",
        "| | | | a large model | not run | | |",
        "| | | log loss | a small model | 0.4500 (0.4000 to 0.5000) | "
        "| a paper 0.3000 (published); even 0.7000; long not run |",
        "| | | | a large model | not run | | |",
    ]


def test_a_kept_result_is_stale_once_the_rows_change(tmp_path):
    rows = pd.DataFrame({"label": [0, 1, 1]})
    write_split((rows, rows), tmp_path / "clicks")
    run = Run(tmp_path, TASK, TASK.baselines[0], seed=0)
    assert run.kept_result() is None

    run.execute()

    kept = replace(run).kept_result()
    assert kept.figures == pytest.approx({"AUROC": 0.5, "log loss": log(2)})
    assert kept.fingerprint == replace(run).fingerprint
    write_split((rows[:2], rows), tmp_path / "clicks")
    assert kept.fingerprint != replace(run).fingerprint


def test_our_models_fingerprint_follows_their_settings(tmp_path):
    rows = pd.DataFrame({"label": [0, 1, 1]})
    write_split((rows, rows), tmp_path / "clicks")
    run = Run(tmp_path, TASK, TASK.models[0], seed=0)

    assert run.fingerprint != replace(run, overrides={"train.max_steps": 5}).fingerprint
