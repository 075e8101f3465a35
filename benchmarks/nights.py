"""Many nights of warm starts, in each of which a tenth of the items make way for new ones."""

import tempfile

import mlflow
import numpy as np
import pandas as pd
import typer

from rec_spark import Pipeline
from rec_spark.terminal import table_text

_USERS, _ITEMS, _NEW_ITEMS, _GENRES = 200, 200, 20, 4
_DAY = 86_400


def events_of(night: int) -> pd.DataFrame:
    """Every item on sale is taken. Most users take items of their own genre, and a new item is twice as popular."""
    generator = np.random.default_rng(night)
    on_sale = _NEW_ITEMS * night + np.arange(_ITEMS)
    items = np.concatenate([on_sale, on_sale[-_NEW_ITEMS:]]).repeat(20)
    genres = np.where(generator.random(len(items)) < 0.9, items, generator.integers(_GENRES, size=len(items))) % _GENRES
    users = generator.integers(_USERS // _GENRES, size=len(items)) * _GENRES + genres
    seconds = 1_700_000_000 + night * _DAY + generator.integers(_DAY // 2, size=len(items))
    return pd.DataFrame({"userId": users, "itemId": items, "timestamp": seconds})


def main(nights: int = 30) -> None:
    """Each night trains on that day's events. The last columns say where that day's new items are in the top 5."""
    table = []
    with tempfile.TemporaryDirectory() as workspace:
        settings = {
            "name": "nights",
            "workspace": workspace,
            "data": {"time": "timestamp", "repeats": True},
            "split": {"method": "random", "fractions": [1, 0, 0]},
            "features": {"categorical": ["userId", {"column": "itemId", "max_idle": "12h"}]},
            "model": {"type": "two_tower", "query": ["userId"], "candidate": ["itemId"], "dim": 16, "recency": "none"},
            "train": {"epochs": 3, "init_from": "champion"},
            "mlflow": {"gate": False},
        }
        for night in range(nights):
            result = Pipeline(settings, source=events_of(night)).run()
            model = mlflow.pyfunc.load_model(result.model_uri)
            lists = np.array(model.predict({"userId": list(range(_USERS))}, params={"top": 5}))
            is_new = lists >= _NEW_ITEMS * night + _ITEMS - _NEW_ITEMS
            is_own_genre = lists % _GENRES == np.arange(_USERS)[:, None] % _GENRES
            rows = model.unwrap_python_model().predictor.encoder.features.ids[1].rows
            turnover = (result.ids_added.get("itemId"), result.ids_retired.get("itemId"))
            table.append((night + 1, rows, *turnover, is_new.mean(), is_own_genre[is_new].mean()))
    print(table_text(("night", "table rows", "added", "retired", "share of the lists", "in the user's genre"), table))


if __name__ == "__main__":
    typer.run(main)
