"""`auto` and the simple models for a label, position bias, and kinds of event, on generated data."""

import mlflow
import numpy as np
import pandas as pd
import pytest
from scipy.special import expit
from scipy.stats import spearmanr
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score

from rec_spark import Pipeline
from rec_spark.config.load import parse_config
from tests.shop import assert_same_lists, lists_of, write_shop

pytestmark = pytest.mark.slow


def settings_of(folder, model, categorical, **sections):
    return {
        "name": "clicks",
        "workspace": str(folder),
        "label": {"column": "click"},
        "split": {"fractions": [0.8, 0.2, 0]},
        "features": {"categorical": categorical},
        "model": {"type": model},
        "mlflow": {"gate": False},
        **sections,
    }


def weights_of(result):
    return {each.member: each.weight for each in result.members}


def clicks(logits_of, count=8000):
    generator = np.random.default_rng(0)
    rows = pd.DataFrame({"user": generator.integers(200, size=count), "item": generator.integers(30, size=count)})
    rows = rows.assign(price=generator.random(count), age=generator.random(count))
    return rows.assign(click=(generator.random(count) < expit(logits_of(rows))).astype(int))


def test_auto_finds_the_trees_where_thresholds_decide_and_serves_what_it_scores(tmp_path, in_process):
    rows = clicks(lambda rows: 4.0 * ((rows.price > 0.5) ^ (rows.age > 0.3)) + rows.user % 2 - 2.5)
    settings = settings_of(tmp_path, "auto", ["user", "item"], train={"max_steps": 20, "refit": True})
    settings["features"]["numeric"] = ["price", "age"]
    pipeline = Pipeline(settings, source=rows)

    result = pipeline.run()

    model = mlflow.pyfunc.load_model(result.model_uri)
    weights, asked = weights_of(result), rows[:500].drop(columns="click")
    assert max(("linear", "lightgbm", "wide_deep"), key=weights.get) == "lightgbm"
    scored = pipeline.score(asked)
    np.testing.assert_allclose(model.predict(scored[list(asked)].to_dict("list")), scored.score, atol=1e-5)
    assert roc_auc_score(rows.click[:500], model.predict(asked.to_dict("list"))) > 0.85

    def scores(model):
        return model.predict({"user": [1, 10**6], "item": [3, 3], "price": [0.2, 0.2], "age": [0.5, 0.5]})

    pipeline.forget(pd.DataFrame({"user": [1]}))
    assert len(set(scores(model))) == 2
    assert len(set(scores(mlflow.pyfunc.load_model("models:/clicks@champion")))) == 1


def test_a_random_split_is_refit_only_if_that_is_cheap_or_asked_for(tmp_path, in_process, monkeypatch, capsys):
    monkeypatch.setattr("rec_spark.stages.refit._MOST_ROWS_OF_CHEAP_REFIT", 100)
    settings = settings_of(tmp_path, "auto", ["user", "item"], train={"max_steps": 5})
    settings["model"]["members"] = ["wide_deep"]
    rows = clicks(lambda rows: rows.item % 2 - 0.5, 1000)

    Pipeline(settings, source=rows).run()
    unasked = capsys.readouterr().err
    Pipeline(parse_config(settings, {"train.refit": True}), source=rows).run()

    assert "Refitting" not in unasked and "there is no refit" in unasked
    assert "Refitting" in capsys.readouterr().err


def test_members_that_nothing_can_compare_get_no_figure(tmp_path, spark, capsys):
    settings = settings_of(
        tmp_path, "auto", ["user", "item"], split={"fractions": [0.8, 0, 0.2]}, train={"refit": False}
    )
    settings["model"]["members"] = ["linear", "lightgbm"]

    Pipeline(settings, source=clicks(lambda rows: rows.item % 2 - 0.5, 1000)).run()

    terminal = " ".join(capsys.readouterr().err.split())
    assert "No validation rows can compare the members, so the model is lightgbm" in terminal
    assert "has a validation" not in terminal


def test_on_noise_auto_claims_no_gain(tmp_path, spark):
    settings = settings_of(tmp_path, "auto", ["user", "item"], split={"fractions": [0.6, 0.2, 0.2]})
    settings["model"]["members"] = ["linear", "lightgbm"]

    result = Pipeline(settings, source=clicks(lambda rows: 0 * rows.price)).run()

    assert weights_of(result)["blend"] == 0
    assert result.intervals["auroc"][0] < 0.5


def test_the_linear_model_is_scikit_learns_logistic_regression(tmp_path, spark):
    rows = clicks(lambda rows: rows.user % 3 - rows.item % 2 - 0.5)[["user", "item", "click"]]
    settings = settings_of(tmp_path, "linear", ["user", "item"], split={"fractions": [1, 0, 0]})
    one_hot = pd.get_dummies(rows[["user", "item"]].astype(str))

    model = mlflow.pyfunc.load_model(Pipeline(settings, source=rows).run().model_uri)

    expected = LogisticRegression(C=0.3, tol=1e-8, max_iter=1000).fit(one_hot, rows.click).predict_proba(one_hot)[:, 1]
    np.testing.assert_allclose(model.predict(rows[["user", "item"]].to_dict("list")), expected, atol=0.005)


def test_lightgbm_ranks_candidates_alike_in_batch_and_serving(tmp_path, spark):
    _, settings = write_shop(tmp_path, rows=3000)
    settings["data"]["repeats"] = True
    settings |= {
        "candidates": {"query": "userId", "item": "itemId", "horizon": "7d", "from": ["repeats", "trending"]},
        "split": {"validation": "7d", "test": "0d"},
        "features": {"categorical": ["userId", "itemId"], "counts": [["userId", "itemId"], "itemId"]},
        "model": {"type": "lightgbm"},
        "evaluate": {"als": False},
    }
    pipeline, rules = Pipeline(settings), {"boost": "item.price > 10=3", "pin": "5=2"}

    result = pipeline.run()

    assert result.metrics["ndcg_at_10"] > result.metrics["baseline_ndcg_at_10"]
    lists = lists_of(pipeline.recommend(top=5, **rules))
    model = mlflow.pyfunc.load_model(result.model_uri)
    assert_same_lists(
        model.predict({"userId": list(lists)}, params={"top": 5, "scores": True, **rules}), lists.values()
    )
    assert {each["items"][1] for each in lists.values()} == {"5"}


@pytest.mark.parametrize("model_type", ["wide_deep", "lightgbm"])
def test_with_the_position_a_ranker_orders_items_by_their_appeal(tmp_path, in_process, model_type):
    """The earlier model knew nothing of appeal, and put its own favourites first."""
    generator = np.random.default_rng(0)
    appeal, favour = generator.normal(0, 0.5, 40), generator.normal(size=40)
    shown = generator.random((4000, 40)).argsort()[:, :6]
    shown = np.take_along_axis(shown, np.argsort(-favour[shown] + generator.normal(0, 0.7, shown.shape)), 1)
    rows = pd.DataFrame({"item": shown.ravel(), "slot": np.tile(np.arange(1, 7), 4000)})
    rows["click"] = (generator.random(len(rows)) < expit(appeal[rows.item] - 0.5) / rows.slot).astype(int)

    def correlation(label):
        settings = settings_of(tmp_path / str(len(label)), model_type, ["item"], label=label, train={"epochs": 3})
        model = mlflow.pyfunc.load_model(Pipeline(settings, source=rows).run().model_uri)
        return spearmanr(model.predict({"item": list(range(40))}), appeal).statistic

    without, with_position = correlation({"column": "click"}), correlation({"column": "click", "position": "slot"})

    assert with_position > without + 0.3
    assert "The effect of the place" in (tmp_path / "2/clicks/evaluate.json").read_text()


def test_where_views_foretell_purchases_kinds_beat_both_purchases_alone_and_all_kinds_alike(tmp_path, spark):
    """A user is shown much at random, views a few items, and tomorrow buys one of those, or a favourite."""
    generator, count = np.random.default_rng(0), 3000
    day, user = generator.integers(20, size=count), generator.integers(200, size=count)
    favourites = generator.integers(300, size=(200, 3))[user, generator.integers(3, size=count)]
    is_foretold = generator.random(count) < 0.5
    item = np.where(is_foretold, generator.integers(300, size=count), favourites)
    bought = pd.DataFrame({"user": user, "item": item, "at": 1_700_000_000 + 86_400 * day, "event": "purchase"})
    viewed = bought[is_foretold].assign(event="view", at=lambda rows: rows["at"] - 86_400)
    skimmed = pd.concat([viewed] * 12).assign(
        event="impression", item=lambda rows: generator.integers(300, size=len(rows))
    )
    events, last = pd.concat([bought, viewed, skimmed]), bought["at"].max()
    wanted = bought[bought["at"] == last].groupby("user").item.agg(set)

    def hit_rate(name, **data):
        settings = {
            "name": name,
            "workspace": str(tmp_path),
            "data": {"time": "at", "repeats": True, **data},
            "split": {"validation": "6d", "test": "0d"},
            "features": {"categorical": ["user", "item"]},
            "model": {"type": "auto", "query": ["user"], "candidate": ["item"], "members": ["trending", "repeats"]},
            "evaluate": {"als": False},
        }
        pipeline = Pipeline(parse_config(settings, {"mlflow.gate": False}), source=events[events["at"] < last])
        pipeline.run()
        lists = lists_of(pipeline.recommend(top=5), "user", "item")
        return np.mean([len(items & set(lists[user]["items"])) / len(items) for user, items in wanted.items()])

    others = hit_rate("alone", where="event = 'purchase'"), hit_rate("alike")

    assert hit_rate("kinds", events={"column": "event", "target": "purchase"}) > 1.3 * max(others)


def viewed_then_bought():
    """Each day a user views two items at random, and the next day buys the one that they also put in the cart."""
    generator = np.random.default_rng(0)
    days = pd.DataFrame(
        [(user, 1_700_000_000 + 86_400 * day) for user in range(60) for day in range(12)], columns=["user", "at"]
    )
    carted, viewed = (days.assign(item=generator.integers(30, size=len(days))) for _ in range(2))
    steps = [carted.assign(event="Cart"), viewed.assign(event="View")]
    steps = [rows.assign(at=rows["at"] + generator.integers(3600, size=len(days))) for rows in steps]
    return pd.concat([*steps, carted.assign(event="Buy", at=carted["at"] + 86_000)])


@pytest.mark.parametrize(
    "sections",
    [
        {
            "features": {"categorical": ["item"], "history": {"column": "item", "by": "user", "length": 3}},
            "model": {"type": "sasrec", "dim": 32},
            "train": {"max_steps": 300, "learning_rate": 0.01, "refit": False},
        },
        {
            "candidates": {"query": "user", "item": "item", "horizon": "1d", "from": ["repeats", "trending"]},
            "features": {"counts": [{"by": ["user", "item"], "refresh": "1h", "windows": ["1h"]}]},
            "model": {"type": "lightgbm"},
        },
    ],
    ids=["a sequence model", "two stages"],
)
def test_a_history_and_counts_know_each_events_kind_in_batch_and_in_a_request(tmp_path, in_process, sections):
    events = viewed_then_bought()
    settings = {
        "name": "kinds",
        "workspace": str(tmp_path),
        "data": {"time": "at", "repeats": True, "events": {"column": "event", "target": "buy"}},
        "split": {"validation": "1d", "test": "0d"},
        "evaluate": {"als": False},
        "serving": {"carry": ["past"]},
        "mlflow": {"gate": False},
    }
    pipeline = Pipeline(settings | sections, source=events[events["at"] < events["at"].max() - 3600])
    model = mlflow.pyfunc.load_model(pipeline.run().model_uri)
    asked = {"user": [1001, 1002], "events": [[3, 7], [3, 7]], "event_kinds": [["cart", "view"], ["view", "cart"]]}

    answers = model.predict(asked, params={"top": 30, "scores": True})

    first, second = (dict(zip(each["items"], each["scores"], strict=True)) for each in answers)
    assert first[3] - first[7] > second[3] - second[7] + 0.2
    assert_same_lists(
        answers, lists_of(pipeline.recommend(top=30, queries=pd.DataFrame(asked)), "user", "item").values()
    )
