"""Ratings in MovieLens's columns."""

import numpy as np
import pandas as pd

_TASTES = 3


def generate_ratings(rows: int, *, users: int, items: int, seed: int = 0) -> pd.DataFrame:
    """A rating is the user's leniency, the item's quality, how well their tastes match, and noise."""
    generator = np.random.default_rng(seed)
    popularity = 1 / (np.arange(items) + 20)
    user, item = generator.integers(users, size=rows), generator.choice(items, rows, p=popularity / popularity.sum())
    of_user, of_item = (generator.normal(size=(count, 1 + _TASTES)) for count in (users, items))
    match = (of_user[user, 1:] * of_item[item, 1:]).sum(axis=1) / np.sqrt(_TASTES)
    liking = 0.4 * (of_user[user, 0] + of_item[item, 0]) + 0.8 * match + 0.3 * generator.normal(size=rows)
    return pd.DataFrame(
        {
            "userId": user + 1,
            "movieId": item + 1,
            "rating": np.clip(np.round(2 * (3.2 + liking)) / 2, 0.5, 5),
            "timestamp": 1_700_000_000 + np.sort(generator.integers(90 * 86_400, size=rows)),
        }
    )
