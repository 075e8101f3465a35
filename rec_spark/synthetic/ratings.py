"""Generate ratings with the columns of MovieLens."""

import numpy as np
import pandas as pd

_LATENT_FACTORS = 3


def generate_ratings(rows: int, *, users: int, items: int, seed: int = 0) -> pd.DataFrame:
    """Generate ratings that add up a user's bias, an item's bias, the dot product of their factors, and noise."""
    generator = np.random.default_rng(seed)
    popularity = 1 / (np.arange(items) + 20)
    user = generator.integers(users, size=rows)
    item = generator.choice(items, rows, p=popularity / popularity.sum())
    user_biases, user_factors = _draw_biases_and_factors(generator, users)
    item_biases, item_factors = _draw_biases_and_factors(generator, items)
    affinity = (user_factors[user] * item_factors[item]).sum(axis=1) / np.sqrt(_LATENT_FACTORS)
    liking = 0.4 * (user_biases[user] + item_biases[item]) + 0.8 * affinity + 0.3 * generator.normal(size=rows)
    return pd.DataFrame(
        {
            "userId": user + 1,
            "movieId": item + 1,
            "rating": np.clip(np.round(2 * (3.2 + liking)) / 2, 0.5, 5),
            "timestamp": 1_700_000_000 + np.sort(generator.integers(90 * 86_400, size=rows)),
        }
    )


def _draw_biases_and_factors(generator: np.random.Generator, count: int) -> tuple[np.ndarray, np.ndarray]:
    draws = generator.normal(size=(count, 1 + _LATENT_FACTORS))
    return draws[:, 0], draws[:, 1:]
