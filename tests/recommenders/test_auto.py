"""`model: auto` on a shop with views, purchases and baskets: every question, in batch and from the registered model."""

import contextlib
import io
from types import SimpleNamespace

import mlflow
import numpy as np
import pandas as pd
import pytest

from rec_spark import Pipeline, RecSparkError
from rec_spark.config.load import parse_config
from rec_spark.synthetic.shop import generate_visits
from tests.ranks import launch_here
from tests.shop import assert_same_lists, filtered_by_hand, lists_of, write_shop

pytestmark = pytest.mark.slow
USERS, ITEMS = 150, 64
EVERYONE = {"userId": list(range(USERS))}


def settings_in(folder):
    shop, settings = write_shop(folder, rows=4000, users=USERS, items=ITEMS)
    visits = generate_visits(shop.purchases, items=ITEMS)
    visits.to_parquet(folder / "visits.parquet")
    settings["data"]["source"] = str(folder / "visits.parquet")
    settings["data"] |= {"repeats": True, "basket": "orderId", "events": {"column": "event", "target": "purchase"}}
    settings["serving"] |= {"every": "3d", "context": ["page_brand"]}
    return (
        shop,
        visits,
        settings
        | {
            "features": {"categorical": ["userId", "itemId", "brand"]},
            "model": {"type": "auto", "query": ["userId"], "candidate": ["itemId", "brand"]},
            "train": {"max_steps": 60},
            "evaluate": {"top": 10, "als": False},
        },
    )


@pytest.fixture(scope="module")
def shop(spark, tmp_path_factory):
    folder = tmp_path_factory.mktemp("auto")
    tables, visits, settings = settings_in(folder)
    pipeline = Pipeline(settings)
    with pytest.MonkeyPatch.context() as patch, contextlib.redirect_stderr(io.StringIO()) as terminal:
        patch.setattr("rec_spark.stages.runs.launch", launch_here)
        result = pipeline.run()
    return SimpleNamespace(
        folder=folder,
        settings=settings,
        pipeline=pipeline,
        result=result,
        terminal=terminal.getvalue(),
        model=mlflow.pyfunc.load_model(result.model_uri),
        visits=visits,
        purchases=visits[visits.event == "purchase"],
        items=tables.items.set_index("itemId"),
        users=tables.users.set_index("userId"),
    )


def standings_of(result):
    return {each.member: each for each in result.members}


def test_the_blend_beats_each_member_and_each_baseline_and_the_report_shows_them(shop):
    standings, metrics = standings_of(shop.result), shop.result.metrics
    blend, report = standings.pop("blend"), (shop.folder / "work/shop/report.html").read_text()

    assert list(standings) == ["trending", "repeats", "neighbours", "content", "ease", "als", "two_tower"]
    assert blend.figure > max(each.figure for each in standings.values())
    assert all(
        metrics["ndcg_at_10"] >= value
        for name, value in metrics.items()
        if name.endswith("_ndcg_at_10") and not name.startswith(("basket", "audience", "baseline_"))
    )
    assert metrics["basket_ndcg_at_10"] > 2 * metrics["baseline_basket_ndcg_at_10"]
    assert metrics["audience_ndcg_at_10"] > metrics["baseline_audience_ndcg_at_10"]
    assert all(name in report and f"{name} has a validation" in shop.terminal for name in standings)
    assert not shop.result.omitted


def test_batch_and_serving_give_equal_lists_and_scores(shop):
    lists = lists_of(shop.pipeline.recommend(top=5))
    pairs = pd.DataFrame({"userId": list(lists), "itemId": [each["items"][0] for each in lists.values()]})

    assert_same_lists(shop.model.predict({"userId": list(lists)}, params={"top": 5, "scores": True}), lists.values())
    best = [each["scores"][0] for each in lists.values()]
    np.testing.assert_allclose(shop.model.predict(pairs.to_dict("list")), best, atol=1e-4)
    scored = shop.pipeline.score(pairs).set_index("userId").score
    np.testing.assert_allclose(scored[list(lists)], best, atol=1e-4)


def random_rules(shop, seed):
    generator, brands = np.random.default_rng(seed), shop.items.brand.to_dict()
    has_filter, has_cap, has_boost = generator.random(3) < 0.7
    pins = dict(
        zip(generator.permutation(ITEMS).tolist(), (1 + generator.permutation(6))[: seed % 4].tolist(), strict=False)
    )
    factor = float(generator.choice([0.2, 3, 50]))
    rules = {
        "where": "item.in_stock AND item.price <= query.budget" if has_filter else "",
        "max_per": "brand=2" if has_cap else "",
        "boost": f"item.country = query.country={factor}" if has_boost else "",
        "pin": ",".join(f"{item}={rank}" for item, rank in pins.items()),
    }

    def walk(user, full):
        own, items = shop.users.loc[user], shop.items
        logits = pd.Series(full["scores"], full["items"]) + np.log(factor) * has_boost * (items.country == own.country)
        is_allowed = items.in_stock & (items.price <= own.budget) | (not has_filter)
        ranking = logits.dropna().sort_values(ascending=False).index
        return filtered_by_hand(ranking, 6, is_allowed.get, [(brands, 2)] * int(has_cap), pins)

    return rules, walk


@pytest.mark.parametrize("seed", range(12))
def test_any_mix_of_rules_boosts_and_pins_equals_a_walk_down_the_full_ranking(shop, seed):
    users, (rules, walk) = list(range(0, USERS, 7)), random_rules(shop, seed)
    rankings = shop.model.predict({"userId": users}, params={"top": ITEMS, "scores": True})
    expected = [walk(user, full) for user, full in zip(users, rankings, strict=True)]

    assert shop.model.predict({"userId": users}, params={"top": 6, **rules}) == expected
    if seed in (2, 3, 5):
        lists = lists_of(shop.pipeline.recommend(top=6, queries=pd.DataFrame({"userId": users}), **rules))
        assert [lists.get(user, {"items": []})["items"] for user in users] == expected


def test_a_basket_is_completed_with_its_complement_and_never_its_own_items(shop):
    """An even item is often bought with the next."""
    evens = list(range(0, ITEMS, 2))
    lines = pd.DataFrame({"orderId": [f"o{item}" for item in evens], "itemId": evens})

    lists = lists_of(shop.pipeline.complete(lines, top=3), "orderId")

    answers = shop.model.predict({"basket": [[item] for item in evens]}, params={"top": 3, "scores": True})
    assert_same_lists(answers, [lists[f"o{item}"] for item in evens])
    assert np.mean([answer["items"][0] == item + 1 for item, answer in zip(evens, answers, strict=True)]) > 0.9
    everything = shop.model.predict({"userId": [3], "basket": [[4, 5]]}, params={"top": ITEMS})[0]
    assert sorted(everything) == sorted(set(range(ITEMS)) - {4, 5})
    unknown, *known = shop.model.predict(
        {"basket": [[10**6], *([each] for each in evens)]}, params={"top": 1, "reasons": True}
    )
    assert unknown["reasons"] == ["trending"]
    assert {each["reasons"][0] for each in known if each["items"] != unknown["items"]} == {"like"}


def test_baskets_with_no_customers_are_measured(shop, tmp_path):
    shop.purchases.assign(userId=pd.array([None] * len(shop.purchases), "Int64")).to_parquet(tmp_path / "till.parquet")
    changes = {"model.type": "trending", "workspace": str(tmp_path), "data.events": None, "train.refit": False}
    changes |= {"data.joins": [], "features.categorical": ["userId", "itemId"], "model.candidate": ["itemId"]}
    pipeline = Pipeline(parse_config(shop.settings, changes | {"data.source": str(tmp_path / "till.parquet")}))

    metrics = pipeline.run().metrics

    assert metrics["basket_ndcg_at_10"] > 2 * metrics["baseline_basket_ndcg_at_10"]


def test_rules_on_similar_items_may_name_the_pages_brand(shop):
    rule = "item.brand = query.page_brand"
    pages = pd.DataFrame({"itemId": [1, 2], "page_brand": ["brand1", "brand5"]})

    answers = shop.model.predict(
        pages.to_dict("list"), params={"top": 3, "similar": True, "where": rule, "scores": True}
    )

    assert [{item % 8 for item in answer["items"]} for answer in answers] == [{1}, {5}]
    assert 1 not in answers[0]["items"]
    lists = lists_of(shop.pipeline.similar(items=pages, top=3, where=rule), "itemId", "similar_itemId")
    assert_same_lists(answers, [lists[1], lists[2]])


def test_an_audience_has_the_likely_buyers_and_can_leave_out_the_earlier_ones(shop):
    asked, bought = pd.DataFrame({"itemId": range(8)}), pd.crosstab(shop.purchases.userId, shop.purchases.itemId)

    anyone = shop.pipeline.audience(asked, top=5)
    new = shop.pipeline.audience(asked, top=5, new_buyers=True, where="query.country = 'DE'")

    assert (list(anyone)[:4], len(anyone), len(new)) == (["itemId", "userId", "rank", "score"], 40, 40)
    assert np.mean([bought.at[row.userId, row.itemId] for row in anyone.itertuples()]) > 4 * bought[asked.itemId].mean(
        axis=None
    )
    assert anyone.score.between(0, 1).all()
    assert not any(bought.at[row.userId, row.itemId] for row in new.itertuples())
    assert set(shop.users.country[new.userId]) == {"DE"}
    people = pd.DataFrame({"userId": pd.array([*range(USERS), 10**6, None], "Int64")})
    ranks = shop.pipeline.audience(asked[:1], top=USERS + 2, queries=people).set_index("userId")["rank"]
    assert len(ranks) == USERS + 1 and ranks[10**6] > 20
    assert shop.pipeline.audience(pd.DataFrame({"itemId": pd.Series([], dtype=str)})).empty


def test_a_reason_names_only_what_the_user_has_had(shop):
    rows = shop.pipeline.recommend(top=6, reasons=True, pin={9: 2}).toPandas().sort_values(["userId", "rank"])
    had, bought = (set(zip(each.userId, each.itemId, strict=True)) for each in (shop.visits, shop.purchases))
    like, before = (rows[rows.reason == reason] for reason in ("like", "bought_before"))

    assert set(rows[rows.reason == "pinned"].itemId) == {9}
    assert len(like) and set(zip(like.userId, like.reason_item, strict=True)) <= had
    assert len(before) and set(zip(before.userId, before.itemId, strict=True)) <= bought
    answers = shop.model.predict({"userId": [0, 1, 10**6]}, params={"top": 6, "reasons": True, "pin": "9=2"})
    assert [each["reasons"] for each in answers[:2]] == [rows[rows.userId == user].reason.tolist() for user in (0, 1)]
    assert set(answers[2]["reasons"]) == {"trending", "pinned"}


def test_a_pin_launches_an_item_that_has_no_events_yet(shop, tmp_path):
    shop.visits[shop.visits.itemId != 9].to_parquet(tmp_path / "visits.parquet")
    changes = {"model.type": "content", "workspace": str(tmp_path), "data.basket": None, "train.refit": False}
    pipeline = Pipeline(parse_config(shop.settings, changes | {"data.source": str(tmp_path / "visits.parquet")}))
    model = mlflow.pyfunc.load_model(pipeline.run().model_uri)

    (answer,) = model.predict({"userId": [3]}, params={"top": 4, "pin": "9=2"})

    assert answer[1] == 9
    assert lists_of(pipeline.recommend(top=4, pin={9: 2}, queries=pd.DataFrame({"userId": [3]})))[3]["items"] == answer
    assert 9 not in model.predict({"userId": [3]}, params={"top": ITEMS})[0]


def test_a_requests_events_count_by_their_kind(shop):
    def score(**more):
        return shop.model.predict({"userId": [10**6], "itemId": [7], **more})[0]

    assert score(events=[[6]], event_kinds=[["view"]]) not in (score(), score(events=[[6]]))
    with pytest.raises(RecSparkError, match="kinds of event are purchase, view"):
        score(events=[[6]], event_kinds=[["share"]])


@pytest.mark.parametrize("member", ["trending", "repeats", "neighbours", "content", "ease", "als"])
def test_each_member_is_a_model_of_its_own_with_equal_lists_in_batch_and_serving(shop, member, tmp_path):
    changes = {"model.type": member, "workspace": str(tmp_path), "data.basket": None, "data.events": None}
    pipeline = Pipeline(
        parse_config(
            shop.settings,
            changes | {"split": {"validation": "7d", "test": "0d"}, "train.refit": False, "serving.every": "30d"},
        )
    )
    model, rule = mlflow.pyfunc.load_model(pipeline.run().model_uri), "item.in_stock"

    lists = lists_of(pipeline.recommend(top=5, where=rule))

    answers = model.predict({"userId": list(lists)}, params={"top": 5, "scores": True, "where": rule})
    assert_same_lists(answers, lists.values())
    assert len(lists) == USERS
    assert (len({tuple(each["items"]) for each in answers}) == 1) == (member == "trending")


def test_a_budget_ends_the_trials_and_a_member_that_fails_is_left_out(shop, tmp_path, monkeypatch):
    monkeypatch.setattr("rec_spark.members.ease.write_ease", lambda *_: 1 / 0)
    members = ["ease", "als", "two_tower"]
    changes = {
        "model.members": members,
        "train.budget": "1s",
        "data.basket": None,
        "data.events": None,
        "train.refit": False,
    }

    result = Pipeline(parse_config(shop.settings, changes | {"workspace": str(tmp_path / "work")})).run()

    notes = [standings_of(result)[name].note for name in members]
    assert notes == ["failed: ZeroDivisionError: division by zero", "", "skipped: train.budget has run out"]


def test_the_next_night_keeps_the_members_and_forget_reaches_them(shop, in_process):
    used = {name for name, each in standings_of(shop.result).items() if each.weight}
    pipeline = Pipeline(parse_config(shop.settings, {"train.init_from": "champion", "train.refit": False}))
    assert used <= set(standings_of(pipeline.run())) <= used | {"trending", "two_tower", "content", "als"}

    pipeline.forget(pd.DataFrame({"userId": [0]}))
    pipeline.forget(pd.DataFrame({"itemId": [1]}))

    model = mlflow.pyfunc.load_model("models:/shop@champion")
    forgotten, unknown, other = model.predict({"userId": [0, 10**6, 1]}, params={"top": ITEMS})
    assert forgotten == unknown != other
    assert len(other) == ITEMS - 1
    assert 1 not in other + model.predict({"basket": [[0]]}, params={"top": ITEMS})[0]
