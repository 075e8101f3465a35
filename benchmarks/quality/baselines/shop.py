"""Lists for a shop, in which a customer may buy a product again."""

import numpy as np
import pandas as pd
from lightgbm import LGBMRanker

from benchmarks.quality.baselines.events import EventMatrix, top_lists
from benchmarks.quality.splits import SHOP_HORIZON_DAYS, asked_items, given_lines, hold_out_last_days

_PROPOSED = 100


def buy_it_again(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    """The customer's own products, with a half-life of 90 days, and then the week's best sellers."""
    events = EventMatrix(train)
    recent = events.popularity(7)
    return top_lists(events.counts(90).toarray() + 0.5 * recent / recent.max(), events.users, events.items)


def als_with_repeats(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    events = EventMatrix(train)
    return top_lists(_als_scores(events, seed), events.users, events.items)


def candidates_and_trees(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    """LightGBM ranks candidates by their counts. It learns from the lists of one horizon before the end."""
    earlier_rows, later_rows = hold_out_last_days(train, SHOP_HORIZON_DAYS)
    earlier = EventMatrix(earlier_rows)
    users, items, features = _candidates(earlier, seed)
    proposed = pd.MultiIndex.from_arrays([earlier.users[users], earlier.items[items]])
    is_bought = proposed.isin(pd.MultiIndex.from_frame(later_rows[["userId", "movieId"]]))
    has_positive = np.isin(users, users[is_bought])
    _, list_lengths = np.unique(users[has_positive], return_counts=True)
    ranker = LGBMRanker(n_estimators=200, learning_rate=0.03, min_child_samples=100, n_jobs=1, verbose=-1)
    ranker.fit(features[has_positive], is_bought[has_positive], group=list_lengths)

    events = EventMatrix(train)
    users, items, features = _candidates(events, seed)
    scores = np.full((len(events.users), len(events.items)), -np.inf)
    scores[users, items] = ranker.predict(features)
    return top_lists(scores, events.users, events.items)


def own_buyers(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    """Each product's own buyers, with a half-life of 90 days, and then the busiest customers."""
    events, asked = EventMatrix(train), pd.Index(asked_items(train).movieId)
    activity = np.asarray(events.counts(60).sum(axis=1)).T
    scores = events.counts(90)[:, events.items.get_indexer(asked)].toarray().T + activity / activity.max()
    return top_lists(scores, asked, events.users).rename(columns={"userId": "movieId", "movieId": "userId"})


def ease_of_baskets(train: pd.DataFrame, test: pd.DataFrame, seed: int) -> pd.DataFrame:
    """EASE with each basket as a user, a half-life of 90 days, and a penalty of 100. Best sellers break its ties."""
    events = EventMatrix(train.drop_duplicates(["basketId", "movieId"]).assign(userId=lambda rows: rows.basketId))
    lines, trend = given_lines(test).reset_index(drop=True), events.popularity(14)
    given = pd.crosstab(lines.basketId, lines.movieId).reindex(columns=events.items, fill_value=0)
    inverse = np.linalg.inv((events.counts(90).T @ events.counts(90)).toarray() + 100 * np.eye(len(trend)))
    scores = given.to_numpy() @ (inverse / -np.diag(inverse)) + 1e-3 * trend / trend.max()
    lists = top_lists(np.where(given > 0, -np.inf, scores), given.index, events.items)
    return lists.rename(columns={"userId": "basketId"})


def _als_scores(events: EventMatrix, seed: int) -> np.ndarray:
    return events.als_scores(slice(None), half_life_days=90, seed=seed, factors=64, regularization=30, alpha=5)


def _candidates(events: EventMatrix, seed: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the user, the item and the features of each user's own products, the best sellers and ALS's best."""
    affinity, bought, recent = _als_scores(events, seed), events.counts().toarray(), events.popularity(7)
    is_best_seller = recent >= np.sort(recent)[-_PROPOSED]
    is_near = affinity >= np.sort(affinity, axis=1)[:, [-_PROPOSED]]
    has_bought = bought > 0
    users, items = np.nonzero(has_bought | is_best_seller | is_near)

    lately = events.counts(30).toarray()
    of_pairs = [affinity, bought, lately, events.counts(120).toarray(), bought / bought.max(axis=1, keepdims=True)]
    of_items = [recent, *map(events.popularity, (2, 30, None)), bought.sum(axis=0) / has_bought.sum(axis=0)]
    of_users = [bought.sum(axis=1), bought.max(axis=1), bought.sum(axis=1) / has_bought.sum(axis=1), lately.sum(axis=1)]
    columns = [values[users, items] for values in of_pairs]
    columns += [values[items] for values in of_items] + [values[users] for values in of_users]
    return users, items, np.column_stack(columns)
