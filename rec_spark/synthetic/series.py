"""Generate the daily sales of several stores, and a shop's transactions, for forecasting."""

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


def generate_shop(*, products: int, days: int, seed: int = 0) -> dict[str, pd.DataFrame]:
    """Generate a shop's `transactions`, its `products` and its `holidays`, which go on for a year.

    The shop is closed on Sundays, toys sell best on Saturdays, and a fair triples the sales. Slow products have many
    days with no row, and the last product is launched five days before the end.
    """
    generator = np.random.default_rng(seed)
    dates = pd.date_range("2024-01-01", periods=days + 365)
    names = np.array([f"product_{number}" for number in range(products)])
    is_toy = np.arange(products) % 2 == 0
    is_fair = (generator.random(len(dates)) < 0.15) & (dates.dayofweek < 6)
    weekdays = dates.dayofweek.to_numpy()[:days]
    rates = generator.lognormal(0.5, 0.8, (products, 1)) * (weekdays < 6) * (1 + 2 * is_fair[:days])
    rates *= 1 + is_toy[:, None] * (weekdays == 5)
    rates[-1] = 5.0 * (np.arange(days) >= days - 5)

    cells = np.repeat(np.arange(rates.size), generator.poisson(rates).ravel())
    product_indices, day_indices = np.divmod(cells, days)
    minutes = pd.to_timedelta(generator.integers(9 * 60, 18 * 60, len(cells)), unit="min")
    transactions = {
        "product": names[product_indices],
        "time": dates[day_indices] + minutes,
        "units": generator.integers(1, 4, len(cells)),
    }
    return {
        "transactions": pd.DataFrame(transactions),
        "products": pd.DataFrame({"product": names, "department": np.where(is_toy, "toys", "kitchen")}),
        "holidays": pd.DataFrame({"time": dates[is_fair].date, "holiday": "fair"}),
    }
