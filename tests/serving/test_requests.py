"""What a request must bring, what it may not, and that `recommend --queries` reads the same inputs in the same way."""

import json
import shutil
from pathlib import Path
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest
from mlflow.pyfunc.scoring_server import invocations

from rec_spark import Pipeline, RecSparkError
from rec_spark.config.columns import RequiredColumn
from rec_spark.config.load import parse_config
from rec_spark.datasets.inference_inputs import open_input
from rec_spark.features.fitted import RequestContract
from rec_spark.features.fitted_candidates import FittedCandidates, FittedSource
from rec_spark.recommenders.lists.queries import read_queries
from rec_spark.recommenders.signature import interface_of
from rec_spark.recommenders.stored import StoredRecommender
from rec_spark.serving.inputs import require_source_of_similarity
from rec_spark.serving.recommender import open_predictor
from rec_spark.serving.runtime import Runtime
from rec_spark.workspace.context import Context
from tests.configs import ratings_config
from tests.ranks import launch_here
from tests.shop import assert_same_lists, lists_of, write_shop

HISTORY = {"column": "itemId", "by": "userId", "length": 5, "attributes": ["brand"]}
SHORT = {"train": {"max_steps": 4, "refit": False}, "evaluate": {"als": False}}
ALL = {"top": 99, "scores": True}
NEW_USER = {"userId": [None], "history": [[]], "history_brand": [None]}


def run(settings):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        pipeline = Pipeline(settings)
        return pipeline, mlflow.pyfunc.load_model(pipeline.run().model_uri)


@pytest.fixture(scope="module")
def retriever(spark, tmp_path_factory):
    """It has no repeats. `bare` carries nothing, and `model` is its refresh, which carries everything."""
    folder = tmp_path_factory.mktemp("retriever")
    shop, settings = write_shop(folder, rows=600, users=40, items=64)
    costs = pd.DataFrame({"itemId": range(64), "cost": ["4", "4,50", "12,50", "NA"] * 16})
    costs.to_csv(folder / "costs.csv", sep=";", index=False)
    settings["data"]["joins"].append({"source": str(folder / "costs.csv"), "key": "itemId", "static": True})
    settings |= SHORT | {
        "features": {"categorical": ["userId", "itemId", "brand"], "numeric": ["cost"], "history": HISTORY},
        "model": {
            "type": "two_tower",
            "dim": 8,
            "query": ["userId", "history", "history_brand"],
            "candidate": ["itemId", "brand", "cost"],
        },
    }
    _, bare = run(settings | {"serving": {}})
    pipeline = Pipeline(settings)
    model = mlflow.pyfunc.load_model(pipeline.refresh())
    return SimpleNamespace(pipeline=pipeline, bare=bare, model=model, shop=shop, settings=settings, folder=folder)


@pytest.fixture(scope="module")
def stages(spark, tmp_path_factory):
    """Two stages with repeats, and with no retriever."""
    shop, settings = write_shop(tmp_path_factory.mktemp("stages"), rows=600, users=40, items=64)
    settings["data"]["repeats"] = True
    sources = [{"type": name, "top": 10} for name in ("repeats", "trending", "neighbours")]
    settings |= SHORT | {
        "candidates": {"query": "userId", "item": "itemId", "horizon": "14d", "cutoffs": 1, "from": sources},
        "features": {"categorical": ["itemId", "brand"], "counts": [["userId", "itemId"]], "history": HISTORY},
        "model": {"type": "dcn", "dim": 4, "layers": [4]},
    }
    pipeline, model = run(settings)
    return SimpleNamespace(pipeline=pipeline, model=model, shop=shop)


def predictor_of(model, **changes):
    """Return the model as it would be with other folders, such as none that is carried."""
    return open_predictor(model.unwrap_python_model().predictor.bundle.model_copy(update=changes), Runtime())


def in_batch(pipeline, queries, **options):
    lists = lists_of(pipeline.recommend(queries=queries, top=99, **options))
    return [lists[user] for user in queries.userId]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("rows", "params", "missing"),
    [
        ({"userId": [1], "itemId": [2], "brand": ["brand2"], "cost": [4]}, {}, "history, history_brand"),
        ({"userId": [1], "seen": [[]]}, {"top": 3}, "history, history_brand"),
        (NEW_USER, {"top": 3}, "seen"),
    ],
)
def test_a_request_without_the_past_that_was_measured_is_refused(retriever, rows, params, missing):
    with pytest.raises(RecSparkError, match=rf"has no {missing}, which .*`serving\.carry"):
        retriever.bare.predict(rows, params=params)


@pytest.mark.slow
def test_nulls_and_empty_lists_are_a_new_user(retriever):
    expected = retriever.model.predict({"userId": [None]}, params=ALL)

    for seen in (None, []):
        assert_same_lists(retriever.bare.predict(NEW_USER | {"seen": [seen]}, params=ALL), expected)


@pytest.mark.slow
def test_a_refreshed_model_still_refuses_a_history_without_its_attributes(retriever):
    rows = pd.DataFrame({"userId": ["1"], "history": [["2"]]})

    with pytest.raises(RecSparkError, match="a part of the history, but no history_brand"):
        retriever.model.predict(rows, params=ALL)
    with pytest.raises(RecSparkError, match="a part of the history, but no history_brand"):
        retriever.pipeline.recommend(queries=rows)


@pytest.mark.slow
def test_a_ranker_needs_the_counts_and_ranks_that_it_does_not_carry_or_else_their_key(stages):
    bare = predictor_of(stages.model, carried=None, proposals=None)
    pair = {"itemId": ["2"], "brand": ["brand2"], "history": [[]], "history_brand": [[]]}

    with pytest.raises(RecSparkError, match=r"userId_x_itemId_events, .*repeats_rank, .*`serving\.carry"):
        bare.answer(pd.DataFrame(pair), {})
    with pytest.raises(RecSparkError, match="has no userId, which"):
        stages.model.predict(pair)
    assert len(bare.answer(pd.DataFrame(interface_of(StoredRecommender(bare.bundle)).example), {})) == 2


@pytest.mark.slow
def test_each_model_accepts_its_input_example(retriever, stages):
    for model in (retriever.bare, retriever.model, stages.model):
        assert len(model.predict(model.input_example)) == 2


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "params", "message"),
    [
        ({}, {"top": 3, "were": "item.in_stock"}, "no param were. It takes boost, max_per, pin, reasons"),
        ({}, {"scores": True}, "`scores` .* needs `top`"),
        ({"seen": [["3"]]}, {}, "`seen` .* needs `top`"),
        ({"seen": [["3"]]}, {"top": 3, "similar": True}, "takes no `seen`"),
        ({"events": [["3"]]}, {"top": 3, "similar": True}, "takes no `events`"),
    ],
)
def test_an_input_or_a_param_with_no_effect_is_refused(retriever, columns, params, message):
    with pytest.raises(RecSparkError, match=message):
        retriever.model.predict({"userId": [1], "itemId": [2], **columns}, params=params)


@pytest.mark.slow
def test_mlflows_server_refuses_a_misspelt_param(retriever):
    model, body = retriever.model, {"inputs": {"userId": [1]}, "params": {"top": 3, "were": "item.in_stock"}}

    with pytest.raises(mlflow.MlflowException) as refusal:
        invocations(json.dumps(body), "application/json", model, model.metadata.get_input_schema())

    assert (refusal.value.get_http_status_code(), "no param were" in refusal.value.message) == (400, True)


@pytest.mark.slow
def test_columns_that_are_not_ours_are_ignored(retriever):
    pair = {"userId": [1], "itemId": [2]}

    assert retriever.model.predict(pair | {"seen": [True], "note": ["a"]}) == retriever.model.predict(pair)


@pytest.mark.slow
def test_a_retriever_reads_seen_events_and_a_history_in_batch_as_in_a_request(retriever):
    queries = pd.DataFrame(
        {
            "userId": ["1", "nobody"],
            "history": [["5"], []],
            "history_brand": [["brand5"], []],
            "seen": [["7"], []],
            "events": [["9"], ["3", "11"]],
        }
    )
    written_out = queries.assign(
        history=[["5", "9"], ["3", "11"]],
        history_brand=[retriever.shop.items.brand[items].tolist() for items in ([5, 9], [3, 11])],
        seen=[["7", "9"], ["3", "11"]],
    ).drop(columns="events")

    lists = in_batch(retriever.pipeline, queries)

    assert_same_lists(lists, retriever.model.predict(queries, params=ALL))
    assert_same_lists(lists, retriever.bare.predict(written_out, params=ALL))


@pytest.mark.slow
def test_with_repeats_a_retriever_still_leaves_out_the_seen_items_of_a_csv_file(retriever):
    (retriever.folder / "queries.csv").write_text("userId,seen\n1,29|7\n2,\n")
    pipeline = Pipeline(parse_config(retriever.settings, {"data.repeats": True}))

    lists = lists_of(pipeline.recommend(queries=retriever.folder / "queries.csv", top=99))

    assert set(lists["2"]["items"]) - set(lists["1"]["items"]) == {"29", "7"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("columns", "options", "message"),
    [
        ({"seen": [["3"], ["3"]]}, {"keep_seen": True}, "has `seen`, but --keep-seen is given"),
        ({"events": [["3"], ["4"]], "seen": [[], []]}, {}, "rows of userId '1' that differ in seen, events"),
    ],
)
def test_queries_whose_lists_would_be_lost_are_refused(retriever, columns, options, message):
    with pytest.raises(RecSparkError, match=message):
        retriever.pipeline.recommend(queries=pd.DataFrame({"userId": ["1", "1"], **columns}), **options)


@pytest.mark.slow
def test_a_rule_reads_decimal_commas_and_na_in_batch_as_in_a_request(retriever):
    queries, where = pd.DataFrame({"userId": ["nobody"]}), "item.cost < 10 OR item.cost IS NULL"
    (everything,) = retriever.model.predict(queries, params={"top": 99})

    (listed,) = in_batch(retriever.pipeline, queries, where=where)

    assert listed["items"] == [item for item in everything if int(item) % 4 != 2]
    assert_same_lists(retriever.model.predict(queries, params=ALL | {"where": where}), [listed])


@pytest.mark.slow
def test_two_stages_leave_out_seen_and_events_in_batch_as_in_a_request_and_repeat_the_rest(stages):
    own = stages.shop.purchases.query("userId == 0").itemId.astype(str)
    (plain,) = stages.model.predict({"userId": ["0"]}, params={"top": 99})
    seen, bought, *others = (item for item in plain if item in set(own))
    queries = pd.DataFrame({"userId": ["0", "basket"], "seen": [[seen], []], "events": [[bought], ["3", "11", "19"]]})

    known, basket = lists = in_batch(stages.pipeline, queries)

    assert_same_lists(stages.model.predict(queries, params=ALL), lists)
    assert {seen, bought}.isdisjoint(known["items"])
    assert set(others) & set(known["items"])
    assert {"3", "11", "19"}.isdisjoint(basket["items"])
    anonymous = stages.model.predict({"userId": [None], "events": [[3, 11, 19]]}, params=ALL)
    assert_same_lists(anonymous, [basket])
    assert anonymous != stages.model.predict({"userId": [None], "seen": [[3, 11, 19]]}, params=ALL)


@pytest.mark.slow
def test_two_stages_with_no_retriever_give_the_neighbours_as_similar_items(stages):
    purchases = stages.shop.purchases.astype(str)
    has = (pd.crosstab(purchases.userId, purchases.itemId) > 0).astype(int)
    stored = stages.model.predict({"itemId": ["8", "nothing"]}, params=ALL | {"similar": True})
    allowed = stored[0]["items"][1::2]

    lists = stages.pipeline.similar(top=99, candidates=pd.DataFrame({"itemId": allowed}))

    cosines = (has.T @ has["8"] / (np.sqrt(has.sum() * has["8"].sum()) + 10)).drop("8")
    assert stored[0]["scores"] == pytest.approx(cosines[stored[0]["items"]].tolist())
    assert stored[0]["scores"] == pytest.approx(cosines.nlargest(30).tolist())
    assert (len(stored[0]["items"]), stored[1]["items"]) == (30, [])
    expected = {"items": allowed, "scores": stored[0]["scores"][1::2]}
    assert_same_lists([lists_of(lists, "itemId", "similar_itemId")["8"]], [expected])


def test_similar_names_the_sources_that_two_stages_would_need():
    sources = (FittedSource(name="trending", kind="trending", top=5),)
    candidates = FittedCandidates(query="u", item="i", item_type="int", horizon=1, repeats=False, sources=sources)

    with pytest.raises(RecSparkError, match=r"needs `neighbours`, or a retriever .* has only trending"):
        require_source_of_similarity(candidates)


def stored_model(name, folder):
    shutil.unpack_archive(Path(__file__).parents[1] / "fixtures/models-2-release.tar.xz", folder, filter="data")
    return mlflow.pyfunc.load_model(str(folder / "models" / name))


def test_events_that_can_change_nothing_are_refused(spark, tmp_path):
    # This is a two-tower model with no history, which is given the contract of one that has repeats.
    bundle = stored_model("content", tmp_path).unwrap_python_model().predictor.bundle
    features = StoredRecommender(bundle).features.model_copy(update={"contract": RequestContract(needs_seen=False)})
    features.write(f"{bundle.features}/features.json")
    model, queries = open_predictor(bundle, Runtime()), pd.DataFrame({"userId": [1], "events": [[3]]})
    context, user = Context(parse_config(ratings_config(tmp_path))), [RequiredColumn("userId", "id", "The model")]
    source = open_input(context, spark.createDataFrame([(1, [3])], "userId long, events array<long>"), user)

    for ask in (
        lambda: model.answer(queries, ALL),
        lambda: model.answer(queries.assign(movieId=2, title="film", poster=None), {}),
        lambda: read_queries(context, source, StoredRecommender(bundle), user, with_seen=False, no_seen_because=None),
    ):
        with pytest.raises(RecSparkError, match="`events` would change nothing"):
            ask()
    assert "events" in interface_of(StoredRecommender(bundle)).inputs
    assert model.answer(queries.assign(events=[[]]), ALL) == model.answer(queries[["userId"]], ALL)


def test_a_model_with_no_contract_answers_as_it_did(tmp_path):
    model, pair = stored_model("shop", tmp_path), {"userId": [1], "itemId": [2]}

    assert model.predict(pair | {"seen": [[3]]}, params={"scores": True}) == model.predict(pair)
    assert 3 in model.predict({"userId": [None], "events": [[3]]}, params={"top": 99})[0]
