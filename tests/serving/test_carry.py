"""A retriever that carries its side tables and the past: ids alone, rules, similar items and `refresh`."""

from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest
import yaml

from rec_spark import Pipeline, RecSparkError
from rec_spark.cli import main
from tests.ranks import launch_here
from tests.shop import assert_same_lists, filtered_by_hand, lists_of, post_to_server, write_shop

pytestmark = pytest.mark.slow
USERS = ["3", "40", "79", "nobody"]
WHERE = "item.in_stock AND item.country = query.COUNTRY"
SHORT = {"split": {"method": "time"}, "train": {"epochs": 2, "refit": False}, "evaluate": {"als": False}}


@pytest.fixture(scope="module")
def towers(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("towers")
    shop, settings = write_shop(folder, rows=3000, items=160)
    history = {"column": "itemId", "by": "userId", "length": 5}
    settings |= SHORT | {
        "features": {"categorical": ["userId", "itemId", "brand"], "numeric": ["budget"], "history": history},
        "model": {"type": "two_tower", "query": ["userId", "budget", "history"], "candidate": ["itemId", "brand"]},
    }
    (folder / "conf.yaml").write_text(yaml.safe_dump(settings))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        pipeline = Pipeline(settings)
        uri = pipeline.run().model_uri
    return SimpleNamespace(pipeline=pipeline, uri=uri, model=mlflow.pyfunc.load_model(uri), shop=shop, folder=folder)


def written_by(command, towers, output, *options):
    assert main([command, str(towers.folder / "conf.yaml"), "--output", str(output), *options]) == 0
    return output


def recommended(pipeline, users=USERS, **options):
    lists = lists_of(pipeline.recommend(queries=pd.DataFrame({"userId": users}), **options))
    return [lists.get(user, {"items": [], "scores": []}) for user in users]


def test_from_ids_alone_the_pyfunc_and_its_server_give_what_recommend_does(towers, tmp_path):
    expected, params = recommended(towers.pipeline), {"top": 10, "scores": True}

    assert_same_lists(towers.model.predict({"userId": USERS}, params=params), expected)
    assert towers.model.predict({"userId": [3]}, params={"top": 10}) == [expected[0]["items"]]
    assert_same_lists(post_to_server(towers.uri, tmp_path, {"inputs": {"userId": USERS}, "params": params}), expected)


def test_a_value_in_the_request_wins_and_its_events_extend_the_past(towers):
    own = towers.shop.purchases.query("userId == 79").itemId.astype(str).tolist()

    def ask(**columns):
        return towers.model.predict(pd.DataFrame({"userId": ["79"], **columns}), params={"top": 5, "scores": True})

    best = ask()[0]["items"][0]
    assert ask(budget=[1000]) != ask()
    assert ask(history=[own], seen=[own]) == ask()
    assert ask(events=[[best]]) == ask(history=[[*own, best]], seen=[[*own, best]]) != ask()


def test_rules_fill_the_list_as_filtering_by_hand_does_in_batch_with_faiss_and_in_the_pyfunc(towers):
    items = towers.shop.items.set_index(towers.shop.items.itemId.astype(str))
    countries = towers.shop.users.set_index(towers.shop.users.userId.astype(str)).country
    rules = ["--where", WHERE, "--max-per", "brand=2", "--top", "6"]

    output = written_by("recommend", towers, towers.folder / "best.csv", *rules)
    in_batch = lists_of(pd.read_csv(output, dtype={"userId": str, "itemId": str}))
    with_faiss = recommended(towers.pipeline, top=6, where=WHERE, max_per={"brand": 2}, index="faiss")
    served = towers.model.predict({"userId": USERS}, params={"top": 6, "where": WHERE, "max_per": "brand=2"})

    rankings = towers.model.predict({"userId": USERS[:3]}, params={"top": 160})
    for user, ranking, answer in zip(USERS[:3], rankings, served[:3], strict=True):
        is_allowed = items.in_stock & (items.country == countries[user])
        assert answer == in_batch[user]["items"] == filtered_by_hand(ranking, 6, is_allowed.get, [(items.brand, 2)])
    assert [len(each["items"]) for each in with_faiss] == list(map(len, served)) == [6, 6, 6, 0]
    with pytest.raises(RecSparkError, match="Did you mean 'in_stock'"):
        towers.pipeline.recommend(where="item.instock")


def test_similar_items_are_the_nearest_by_the_cosine_without_the_biases_and_the_trend(spark, towers, tmp_path):
    table = written_by("vectors", towers, tmp_path / "vectors", "--side", "candidate")
    vectors = spark.read.format("delta").load(str(table)).toPandas().set_index("itemId").vector
    directions = np.stack(vectors)[:, :64]
    directions /= np.linalg.norm(directions, axis=1, keepdims=True)
    cosines = pd.DataFrame(directions @ directions.T, vectors.index, vectors.index)

    file = written_by("similar", towers, tmp_path / "similar.csv", "--top", "4")
    in_batch = lists_of(pd.read_csv(file, dtype={"itemId": str, "similar_itemId": str}), "itemId", "similar_itemId")
    served = towers.model.predict({"itemId": ["8", "9", "nothing"]}, params={"top": 4, "similar": True, "scores": True})

    nearest = [cosines[item].drop(item).nlargest(4) for item in ("8", "9")]
    expected = [{"items": each.index.tolist(), "scores": each.tolist()} for each in nearest]
    assert_same_lists([in_batch["8"], in_batch["9"]], expected)
    assert_same_lists(served, [*expected, {"items": [], "scores": []}])
    assert len(in_batch) == len(vectors)


def test_refresh_registers_the_same_weights_with_the_new_events(towers):
    (best,), purchases = towers.model.predict({"userId": ["3"]}, params={"top": 1})[0], towers.shop.purchases
    newest = pd.DataFrame({"userId": [3], "itemId": [int(best)], "timestamp": [purchases.timestamp.max() + 86_400]})
    pd.concat([purchases, newest]).to_csv(towers.folder / "purchases.csv", index=False)
    runs = set((towers.folder / "work/shop/runs").iterdir())

    assert main(["refresh", str(towers.folder / "conf.yaml")]) == 0

    served = mlflow.pyfunc.load_model("models:/shop@champion").predict(
        {"userId": USERS}, params={"top": 10, "scores": True}
    )
    assert towers.pipeline._context.tracking.aliases() == {"champion": "2"}
    assert set((towers.folder / "work/shop/runs").iterdir()) == runs
    assert best not in served[0]["items"]
    assert_same_lists(served, recommended(towers.pipeline))


@pytest.mark.usefixtures("in_process")
def test_sasrec_recommends_from_an_id_alone_and_still_serves_an_anonymous_visit(spark, tmp_path):
    _, settings = write_shop(tmp_path, rows=2000, items=160)
    history = {"column": "itemId", "by": "userId", "length": 6, "attributes": ["brand"]}
    features = {"categorical": ["itemId", "brand"], "history": history}
    pipeline = Pipeline(settings | SHORT | {"features": features, "model": {"type": "sasrec", "dim": 16}})
    uri, params = pipeline.run().model_uri, {"top": 10, "scores": True}
    model, expected = mlflow.pyfunc.load_model(uri), recommended(pipeline)

    assert_same_lists(model.predict({"userId": USERS}, params=params), expected)
    visit = model.predict({"history": [["8", "9"]], "history_brand": [["brand0", "brand1"]]}, params=params)
    assert model.predict({"userId": ["nobody"], "events": [["8", "9"]]}, params=params) == visit


@pytest.mark.usefixtures("in_process")
def test_an_item_with_content_and_no_event_is_among_the_similar_ones(spark, tmp_path):
    shop, settings = write_shop(tmp_path, rows=2000)
    items = pd.concat([shop.items, pd.DataFrame({"itemId": [1000], "brand": ["brand3"]})])
    items.assign(title=items.brand + " thing").to_csv(tmp_path / "items.csv", index=False)
    model = {"type": "two_tower", "query": ["userId"], "candidate": ["itemId", "title"], "dim": 16}
    pipeline = Pipeline(
        settings | SHORT | {"features": {"categorical": ["userId", "itemId"], "text": ["title"]}, "model": model}
    )
    served = mlflow.pyfunc.load_model(pipeline.run().model_uri)

    in_batch = lists_of(pipeline.similar(top=8), "itemId", "similar_itemId")

    params = {"top": 8, "similar": True, "scores": True}
    assert_same_lists(served.predict({"itemId": ["1000", "59"]}, params=params), [in_batch["1000"], in_batch["59"]])
    assert any("1000" in each["items"] for each in in_batch.values())
    (described,) = served.predict({"itemId": ["2000"], "title": ["brand3 thing"]}, params=params)
    assert (described["items"][0], described["scores"][0]) == ("1000", pytest.approx(1, abs=1e-5))
