"""Generate the daily sales of several stores, for forecasting."""

import numpy as np
import pandas as pd


def generate_demand(*, stores: int, days: int, ahead: int, seed: int = 0) -> pd.DataFrame:
    """Generate sales that depend on the store's size, the weekday and promotions.

    The `ahead` days that follow the history have their promotions, but no sales and no visitors.
    """
    generator = np.random.default_rng(seed)
    total_days = days + ahead
    size = generator.uniform(1, 5, (stores, 1))
    promotion = generator.random((stores, total_days)) < 0.3
    weekday_factor = 1 + 0.3 * np.sin(2 * np.pi * np.arange(total_days) / 7)
    sales = 20 * size * weekday_factor * (1 + 0.5 * promotion) * generator.normal(1, 0.03, (stores, total_days))
    sales[:, days:] = np.nan
    return pd.DataFrame(
        {
            "store": np.repeat([f"store_{number}" for number in range(stores)], total_days),
            "day": np.tile(pd.date_range("2024-01-01", periods=total_days).date, stores),
            "sales": sales.ravel().round(2),
            "promotion": promotion.ravel().astype(int),
            "visitors": (3 * sales * generator.normal(1, 0.1, sales.shape)).ravel().round(),
            "size": np.repeat(size.round(2), total_days),
        }
    )
