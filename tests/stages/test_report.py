"""What a report shows and keeps to itself, and how a run goes on when a part of it fails."""

import contextlib
import io
import json
from types import SimpleNamespace

import mlflow
import pytest
from pyspark.sql import functions as F

from rec_spark import Pipeline
from rec_spark.recommenders.evaluation.problem import ListProblem
from rec_spark.synthetic.shop import generate_shop
from rec_spark.workspace.manifests import PrepareManifest
from rec_spark.workspace.model_copies import find_model
from rec_spark.workspace.omissions import Omissions
from tests.configs import compare_with_itself, context_of
from tests.ranks import launch_here


def outputs_of(folder):
    return {name: (folder / "shop" / name).read_text() for name in ("report.html", "evaluate.json", "summary.json")}


@pytest.fixture(scope="module")
def shop(spark, tmp_path_factory):
    """A run on a timed log that is split at random, in which a baseline, the breakdowns and the logging fail."""
    folder = tmp_path_factory.mktemp("report")
    events = generate_shop(600, users=20, items=40).purchases
    events = events.assign(userId=events.userId.map("u{}@example.com".format), itemId=events.itemId.map("<b>{}".format))
    settings = {
        "name": "shop",
        "workspace": str(folder),
        "data": {"time": "timestamp", "repeats": True},
        "split": {"method": "random"},
        "features": {"categorical": ["userId", "itemId"]},
        "model": {"type": "two_tower", "query": ["userId"], "candidate": ["itemId"]},
        "train": {"max_steps": 2},
        "evaluate": {"als": False, "top": 5, "by": "country"},
    }
    log_text, replayed_lists = mlflow.MlflowClient.log_text, ListProblem.replayed_lists

    def refuse_report(client, run, text, name):
        if name == "report.html":
            raise OSError("the store is full")
        log_text(client, run, text, name)

    def repeats_fail_when_computed(problem, model):
        lists = replayed_lists(problem, model)
        if model.portfolio and "repeats" in model.portfolio.lists.blend.members:
            return lists.withColumn("user", F.raise_error("no favourites").cast("string"))
        return lists

    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as terminal:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        patch.setattr(ListProblem, "replayed_lists", repeats_fail_when_computed)
        patch.setattr(mlflow.MlflowClient, "log_text", refuse_report)
        result = Pipeline(settings, source=events).run()
    outputs = outputs_of(folder) | {"terminal": terminal.getvalue()}
    return SimpleNamespace(folder=folder, settings=settings, events=events, result=result, outputs=outputs)


@pytest.mark.slow
@pytest.mark.parametrize("output", ["report.html", "terminal", "summary.json"])
def test_each_part_that_fails_is_left_out_with_its_reason(shop, output):
    assert set(shop.result.omitted) == {"the baseline buy_it_again", "the breakdowns", "the report's copy in MLflow"}
    assert {"ndcg_at_5", "baseline_ndcg_at_5", "coverage"} <= set(shop.result.metrics)
    for reason in ("no favourites", "evaluate.by names", "the store is full"):
        assert reason in shop.outputs[output]


@pytest.mark.slow
def test_a_random_split_of_a_timed_log_is_named(shop):
    summary = json.loads(shop.outputs["summary.json"])

    assert (summary["random_split_of_timed_log"], summary["metrics_before_refit"]) == (True, False)
    for output in ("report.html", "terminal"):
        assert "a random split of a timed log" in shop.outputs[output]


@pytest.mark.slow
def test_examples_are_shown_on_request_with_numbered_users_and_items_as_text(shop):
    Pipeline(shop.settings, source=shop.events, verbose=True).evaluate(force=True)
    on_request = outputs_of(shop.folder)

    assert json.loads(shop.outputs["evaluate.json"])["examples"] == []
    assert [example["number"] for example in json.loads(on_request["evaluate.json"])["examples"]] == [*range(1, 11)]
    assert on_request["report.html"].count("&lt;b&gt;") >= 50
    assert "<b>" not in on_request["report.html"]
    assert not [text for text in (*shop.outputs.values(), *on_request.values()) if "@example.com" in text]


@pytest.mark.slow
def test_a_notebook_shows_a_results_text_as_text(shop):
    assert "&lt;script&gt;" in shop.result.model_copy(update={"reason": "<script>"})._repr_html_()


@pytest.mark.slow
def test_the_gate_pairs_two_retrievers_user_by_user(shop):
    context = context_of(shop.settings, shop.events)

    paired = compare_with_itself(context, context.result_of(PrepareManifest), find_model(context, "1"))

    assert paired.intervals["champion"]["ndcg_at_5"] == pytest.approx(shop.result.intervals["ndcg_at_5"])
    assert paired.differences["champion"]["ndcg_at_5"] == pytest.approx((0, 0), abs=1e-9)


def test_a_failure_that_no_optional_part_causes_is_raised():
    with pytest.raises(ZeroDivisionError):
        Omissions().with_working_parts(["the charts"], lambda _: 1 / 0)
