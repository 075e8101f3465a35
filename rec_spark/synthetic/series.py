"""Daily sales of some stores."""

import numpy as np
import pandas as pd


def generate_demand(*, stores: int, days: int, ahead: int, seed: int = 0) -> pd.DataFrame:
    """Sales follow the store's size, the weekday and promotions. The last `ahead` days have only the promotions."""
    generator, total = np.random.default_rng(seed), days + ahead
    size, promotion = generator.uniform(1, 5, (stores, 1)), generator.random((stores, total)) < 0.3
    week = 1 + 0.3 * np.sin(2 * np.pi * np.arange(total) / 7)
    sales = 20 * size * week * (1 + 0.5 * promotion) * generator.normal(1, 0.03, (stores, total))
    sales[:, days:] = np.nan
    return pd.DataFrame(
        {
            "store": np.repeat([f"store_{number}" for number in range(stores)], total),
            "day": np.tile(pd.date_range("2024-01-01", periods=total).date, stores),
            "sales": sales.ravel().round(2),
            "promotion": promotion.ravel().astype(int),
            "visitors": (3 * sales * generator.normal(1, 0.1, sales.shape)).ravel().round(),
            "size": np.repeat(size.round(2), total),
        }
    )
