"""A shop's purchases, in which customers come back for their favourites, with tables of customers and products."""

from typing import NamedTuple

import numpy as np
import pandas as pd

_START = 1_700_000_000
_SECONDS_PER_DAY = 86_400
_BRANDS = 8
_FAVOURITES = 6
_COUNTRIES = np.array(["DE", "FR", "UK"])


class Shop(NamedTuple):
    purchases: pd.DataFrame
    users: pd.DataFrame
    items: pd.DataFrame


def generate_shop(row_count: int, *, users: int, items: int, days: int = 84, seed: int = 0) -> Shop:
    """A purchase is of one of the customer's favourites, of their brand, or of what is in fashion that week.

    A few customers and products have most of the purchases.
    """
    generator = np.random.default_rng(seed)
    day = np.sort(generator.uniform(0, days, row_count))
    user = (users * generator.random(row_count) ** 2).astype(np.int64)
    favourite = (user * 7919 + 104_729 * generator.integers(_FAVOURITES, size=row_count)) % items
    of_brand = (items // _BRANDS * generator.random(row_count) ** 2).astype(np.int64) * _BRANDS + user % _BRANDS
    fashionable = (day.astype(np.int64) // 2 + generator.geometric(0.2, row_count)) % items
    item = np.choose(generator.choice(3, row_count, p=[0.4, 0.35, 0.25]), [favourite, of_brand, fashionable])
    user_ids, item_ids = np.arange(users), np.arange(items)
    return Shop(
        pd.DataFrame({"userId": user, "itemId": item, "timestamp": _START + (day * _SECONDS_PER_DAY).astype(np.int64)}),
        pd.DataFrame(
            {
                "userId": user_ids,
                "country": generator.choice(_COUNTRIES, users),
                "budget": generator.integers(5, 40, users),
            }
        ),
        pd.DataFrame(
            {
                "itemId": item_ids,
                "brand": [f"brand{number}" for number in item_ids % _BRANDS],
                "price": generator.lognormal(2.3, 0.7, items).round(2),
                "country": generator.choice(_COUNTRIES, items),
                "in_stock": generator.random(items) < 0.8,
            }
        ),
    )


def generate_visits(purchases: pd.DataFrame, *, items: int, seed: int = 0) -> pd.DataFrame:
    """Give each purchase an order, and the views that come before it.

    An even item is often bought with the next. A customer views what they will buy, and some other items as well.
    """
    generator, count = np.random.default_rng(seed), len(purchases)
    orders = purchases.assign(orderId=np.arange(count), event="purchase")
    with_complement = orders[(orders.itemId % 2 == 0) & (generator.random(count) < 0.6)]
    hours_before = generator.integers(1, 96, count)
    views = purchases.assign(event="view", timestamp=purchases.timestamp - 3600 * hours_before)
    browsed = views.assign(itemId=generator.integers(items, size=count), timestamp=views.timestamp - 60)
    parts = [
        orders,
        with_complement.assign(itemId=with_complement.itemId + 1),
        views.sample(frac=0.6, random_state=seed),
        browsed,
    ]
    return pd.concat(parts).astype({"orderId": "Int64"}).sort_values("timestamp", kind="stable", ignore_index=True)
