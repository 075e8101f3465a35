"""Each member that makes lists against another implementation, and the choice between them on generated events."""

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
from scipy.special import softmax
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import Ridge

from rec_spark.features.fitted import IdFeature
from rec_spark.members.blend import Blend
from rec_spark.members.choosing import Validation
from rec_spark.members.counted import Trending
from rec_spark.members.member import ItemColumns, MemberSettings, read_item_table, stored_positions
from rec_spark.members.portfolio import Portfolio, Ranker, eligible_items
from rec_spark.members.replay import STEP, WANTED
from rec_spark.recommenders.fitting.members import MemberFitter
from rec_spark.serving.list_maker import top_of
from rec_spark.serving.reasons import with_reasons
from tests.states import SETTINGS, positions_of, queries_of, state_of

USERS, ITEMS = 30, 15
NO_COLUMNS = ItemColumns("item", [])


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    """Events in which no user repeats an item, their state, and their matrix of users by items."""
    matrix = (np.random.default_rng(0).random((USERS, ITEMS)) < 0.4).astype(float)
    rows = pd.DataFrame(np.argwhere(matrix), columns=["user", "item"]).sample(frac=1, random_state=0)
    rows = rows.assign(second=np.arange(len(rows)))
    settings = SETTINGS.model_copy(update={"pair_half_life": None})
    return rows, state_of(rows, tmp_path_factory.mktemp("small"), settings), matrix


def signals(state, folder, *, spark=None, columns=NO_COLUMNS, features=(), **settings):
    """Fit a member, and return its signals with a row for each user and the items in their order."""
    fitter = MemberFitter(spark, state, str(folder / "scratch"), columns, features, als_width=4)
    found = fitter.fit(MemberSettings(**settings), str(folder)).signals(queries_of(state, range(USERS)), columns)
    return {name: values[:, positions_of(state, range(ITEMS))] for name, values in found.items()}


def standardized(scores):
    return np.arcsinh(scores / np.sqrt(np.mean(scores**2, axis=1, keepdims=True)))


def test_trending_is_the_share_of_decayed_events(small, tmp_path):
    rows, state, matrix = small
    decayed = (0.5 ** ((rows.second.max() - rows.second) / 100)).groupby(rows.item).sum().to_numpy()
    counts = decayed + 0.5 * ITEMS * matrix.sum(axis=0) / matrix.sum()

    found = signals(state, tmp_path, type="trending", half_life=100)["score_100s"][0]

    np.testing.assert_allclose(np.exp(found), counts / counts.sum(), rtol=1e-5)


def test_repeats_are_a_users_own_decayed_events(small, tmp_path):
    rows = pd.concat([small[0], small[0].assign(second=lambda rows: rows.second + 1000)[::3]])
    decayed = pd.crosstab(
        rows.user.to_numpy(),
        rows.item.to_numpy(),
        0.5 ** ((rows.second.max() - rows.second.to_numpy()) / 300),
        aggfunc="sum",
    )

    found = signals(state_of(rows, tmp_path), tmp_path, type="repeats", half_life=300)["score_300s"]

    np.testing.assert_allclose(found, np.log1p(decayed.fillna(0)), atol=1e-6)


def test_neighbours_add_up_how_likely_an_item_is_beside_each_of_the_users(small, tmp_path):
    _, state, matrix = small
    together = matrix.T @ matrix * (1 - np.eye(ITEMS))
    expected = matrix @ (together / (together.sum(axis=1, keepdims=True) + 200))

    np.testing.assert_allclose(signals(state, tmp_path, type="neighbours")["score"], standardized(expected), atol=1e-5)


def test_ease_is_a_ridge_regression_of_each_item_on_the_others(small, tmp_path):
    _, state, matrix = small
    others = [np.delete(matrix, item, axis=1) for item in range(ITEMS)]
    fits = [Ridge(5, fit_intercept=False).fit(each, matrix[:, item]).predict(each) for item, each in enumerate(others)]

    np.testing.assert_allclose(signals(state, tmp_path, type="ease", penalty=5)["raw"], np.transpose(fits), atol=1e-5)


def test_content_adds_up_the_squared_cosines_of_scikit_learns_tf_idf(small, tmp_path):
    _, state, matrix = small
    words = ["red", "blue", "wool", "silk", "coat", "scarf", "hat", "winter", "summer"]
    titles = [" ".join(np.random.default_rng(item).choice(words, 4)) + f" only{item}" for item in range(ITEMS)]
    vectors = TfidfVectorizer().fit_transform(titles).toarray()

    class Titles(ItemColumns):
        def of(self, ids, names):
            return {"title": pa.array([titles[int(each)] for each in ids.to_pylist()])}

    feature = IdFeature(name="title", columns=("title",), kind="multi_hot", is_words=True, rows=10)
    found = signals(state, tmp_path, columns=Titles("item", []), features=[feature], type="content")["score"]

    np.testing.assert_allclose(
        found, standardized(matrix @ ((vectors @ vectors.T) ** 2 * (1 - np.eye(ITEMS)))), atol=1e-5
    )


def test_als_gives_the_predictions_of_spark_ml_for_users_that_it_does_not_store(spark, small, tmp_path, monkeypatch):
    from pyspark.ml.recommendation import ALS

    rows, state, matrix = small
    fit, models = ALS.fit, []
    monkeypatch.setattr(ALS, "fit", lambda *each: models.append(fit(*each)) or models[-1])
    # An item whose events have no weight must not make a matrix singular.
    weightless = pd.DataFrame({"user": 0, "item": range(100, 110), "second": 0, "weight": 0.0})
    state = state_of(pd.concat([rows.assign(weight=1.0), weightless]), tmp_path)

    found = signals(state, tmp_path, spark=spark, type="als", penalty=0.3)["raw"]

    table = read_item_table(str(tmp_path))
    items = table.vectors[stored_positions(table, pa.array(list(map(str, range(ITEMS)))))]
    # Spark solves for the users last, from the items' final factors.
    users = np.array([row.features for row in models[0].userFactors.collect()])
    np.testing.assert_allclose(np.sort(found, axis=0), np.sort(users @ items.T, axis=0), atol=1e-3)
    assert found[matrix > 0].mean() > found[matrix == 0].mean() + 0.1


def generated(kind, seed=0):
    """400 users and 120 items, over 4,000 seconds of which the last 1,000 are held out in ten steps."""
    generator, count = np.random.default_rng(seed), 12_000
    user, second, anything = (generator.integers(size, size=count) for size in (400, 4000, 120))
    items = {
        "noise": anything,
        "trending": (second // 400 * 12 + anything % 12) % 120,
        "repeats": generator.integers(120, size=(400, 6))[user, anything % 6],
        "ease": user % 3 * 40 + anything % 40,
    }
    in_fashion = user % 3 * 40 + (second // 200 * 7 + anything % 7) % 40
    item = np.where(generator.random(count) < 0.6, in_fashion, items["ease"]) if kind == "both" else items[kind]
    return pd.DataFrame({"user": user, "item": item, "second": second, "step": np.maximum(second // 100 - 29, 0)})


def choice_on(rows, folder, *, repeats):
    state = state_of(rows, folder, SETTINGS.model_copy(update={"repeats": repeats, "pair_half_life": None}))
    later = rows if repeats else rows.sort_values("second").drop_duplicates(["user", "item"])
    wanted = (
        later[later.step > 0]
        .astype({"user": str, "item": str})
        .groupby(["user", "step"])
        .item.agg(lambda each: sorted(set(each)))
        .reset_index()
    )
    queries = {"user": pa.array(wanted.user, pa.string()), STEP: pa.array(wanted.step), WANTED: pa.array(wanted.item)}
    validation, fitter = Validation(state, queries, NO_COLUMNS, 10), MemberFitter(None, state, "", NO_COLUMNS)
    settings = [MemberSettings(type="trending", half_life=100), MemberSettings(type="ease", penalty=400)]
    settings += [MemberSettings(type="repeats")] * repeats
    members = {each.type: fitter.fit(each, str(folder / each.type)) for each in settings}
    measured = {name: validation.measure(member, members["trending"]) for name, member in members.items()}
    return validation.choose(measured, members["trending"]), measured


@pytest.mark.parametrize("suited", ["trending", "repeats", "ease"])
def test_the_member_that_suits_the_events_counts_most(tmp_path, suited):
    choice, measured = choice_on(generated(suited), tmp_path, repeats=suited == "repeats")

    assert max(choice.shares, key=choice.shares.get) == suited
    assert choice.ndcg >= measured[suited].ndcg - 0.01


def test_a_blend_is_kept_where_two_members_each_know_a_part(tmp_path):
    choice, measured = choice_on(generated("both"), tmp_path, repeats=False)

    assert set(choice.shares) == {"trending", "ease"}
    assert choice.ndcg > 1.05 * max(each.ndcg for each in measured.values())


def test_a_query_with_no_past_gets_the_trend_though_the_blend_counts_popularity_against_an_item(tmp_path):
    rows = generated("both")
    choice, measured = choice_on(rows, tmp_path, repeats=False)
    state = state_of(rows.assign(step=0), tmp_path)
    offsetting = Blend(signals=("trending.score", "ease.score"), weights=(-0.5, 1.0))
    members = {name: each.member for name, each in measured.items()}
    portfolio = Portfolio(choice.ranker.model_copy(update={"blend": offsetting}), members)
    queries = queries_of(state, [0, "nobody"])

    known, stranger = portfolio.log_probabilities(queries, NO_COLUMNS, np.ones(queries.shape, bool))

    trend = members["trending"].signals(queries, NO_COLUMNS)[members["trending"].settings.signal][0]
    np.testing.assert_allclose(stranger, trend, atol=1e-4)
    assert not np.allclose(known, trend, atol=0.1)


def test_an_item_with_one_event_is_not_ranked_by_weights_that_were_fitted_on_popular_ones(tmp_path):
    choice, _ = choice_on(generated("both"), tmp_path / "fit", repeats=False)
    rare = pd.DataFrame({"user": [399], "item": [777], "second": [0], "step": [0]})
    state = state_of(pd.concat([generated("both").assign(step=0), rare]), tmp_path / "later")
    shares = Trending(MemberSettings(type="trending"), "").signals(queries_of(state, [0]), NO_COLUMNS)["score"]
    against_popularity = Blend(signals=("trending.score",), weights=(-1.0,))
    floored = against_popularity.model_copy(
        update={"floors": {"trending.score": choice.ranker.blend.floors["trending.score"]}}
    )

    unbounded, bounded = (
        softmax(each.logits({"trending.score": shares}, np.ones(shares.shape, bool))[0])[shares.argmin()]
        for each in (against_popularity, floored)
    )

    assert unbounded > 0.3
    assert bounded < 0.03


@pytest.mark.parametrize("seed", range(4))
def test_on_noise_no_blend_is_kept(tmp_path, seed):
    choice, measured = choice_on(generated("noise", seed), tmp_path, repeats=True)

    assert len(choice.shares) == 1
    assert choice.ndcg in [each.ndcg for each in measured.values()]


def test_removing_the_item_that_a_reason_names_lowers_the_score_more_than_removing_another(tmp_path):
    """Each check scores the user again, from events that lack one item."""
    generator, rows = np.random.default_rng(0), generated("both").assign(step=0)
    state = state_of(rows, tmp_path)
    settings = [
        MemberSettings(type="trending"),
        MemberSettings(type="neighbours"),
        MemberSettings(type="ease", penalty=50),
    ]
    members = {
        each.type: MemberFitter(None, state, "", NO_COLUMNS).fit(each, str(tmp_path / each.type)) for each in settings
    }
    blend = Blend(signals=("trending.score", "neighbours.score", "ease.score"), weights=(0.2, 1, 1))
    portfolio = Portfolio(Ranker(members=tuple(settings), blend=blend), members)
    queries = queries_of(state, range(20))
    is_eligible = eligible_items(queries, repeats=False)

    def scores_of(queries, is_eligible):
        return portfolio.log_probabilities(queries, NO_COLUMNS, is_eligible)

    def score_without(query, removed, item):
        one = queries.take(np.array([query]))
        past = one.past.take(np.flatnonzero(one.past.items != removed))
        return scores_of(type(one)(state, one.kinds, 1, past), is_eligible[[query]])[0, item]

    results = top_of(scores_of(queries, is_eligible), 5, state.items)
    results = with_reasons(results, queries, is_eligible, scores_of, pinned=(), top=5)

    named, wins = state.items.positions_of(results.reason_items), []
    for query, item, cause in zip(
        *(each[named >= 0] for each in (results.queries, results.positions, named)), strict=True
    ):
        other = generator.choice(np.setdiff1d(queries.past.items[queries.past.rows == query], cause))
        wins.append(score_without(query, cause, item) < score_without(query, other, item))
    assert len(wins) > 50
    assert np.mean(wins) >= 0.9
