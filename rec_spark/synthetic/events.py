"""Implicit feedback whose popularity drifts."""

import numpy as np
import pandas as pd

_START = 1_700_000_000
_SECONDS_PER_DAY = 86_400
_GENRES = 4


def generate_events(
    row_count: int, *, users: int, items: int, days: int = 20, taste: float = 2.5, seed: int = 0
) -> pd.DataFrame:
    """Return events in which each item is popular for a few days, and each user prefers one of four genres.

    `taste` is the log of how much likelier a user is to take an item of their genre. With 0, users do not differ.
    """
    generator = np.random.default_rng(seed)
    peak_days = generator.uniform(-2, days + 2, items)
    appeals = generator.normal(0, 0.7, items)
    event_days = np.sort(generator.uniform(0, days, row_count))
    event_users = generator.integers(users, size=row_count)
    is_own_genre = event_users[:, None] % _GENRES == np.arange(items) % _GENRES
    logits = appeals - np.minimum(np.abs(event_days[:, None] - peak_days) / 1.5, 4) + taste * is_own_genre
    # The largest logit plus Gumbel noise is a draw from their softmax.
    event_items = (logits + generator.gumbel(size=logits.shape)).argmax(axis=1)
    timestamps = _START + (event_days * _SECONDS_PER_DAY).astype(np.int64)
    return pd.DataFrame({"userId": event_users, "itemId": event_items, "timestamp": timestamps})
