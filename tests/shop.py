"""A small shop on disk, and ways to compare a pipeline's lists with its registered model's."""

import mlflow
import numpy as np
import pandas as pd
import requests

from rec_spark.synthetic.shop import generate_shop
from rec_spark.training.rank import free_port as free_port
from tests.commands import BIN, serving


def write_shop(folder, *, rows=6000, users=80, items=64):
    """Return the shop, and the start of a config that reads it."""
    shop = generate_shop(rows, users=users, items=items)
    for name, frame in shop._asdict().items():
        frame.to_csv(folder / f"{name}.csv", index=False)
    joins = [
        {"source": str(folder / "users.csv"), "key": "userId", "static": True},
        {"source": str(folder / "items.csv"), "key": "itemId", "static": True},
    ]
    data = {"source": str(folder / "purchases.csv"), "time": "timestamp", "joins": joins}
    return shop, {
        "name": "shop",
        "mlflow": {"gate": False},
        "workspace": str(folder / "work"),
        "data": data,
        "serving": {"carry": ["joins", "past"]},
    }


def lists_of(frame, query="userId", item="itemId"):
    """Return each query's items and scores."""
    rows = frame if isinstance(frame, pd.DataFrame) else frame.toPandas()
    groups = rows.sort_values("rank").groupby(query)
    return {key: {"items": group[item].tolist(), "scores": group.score.tolist()} for key, group in groups}


def assert_same_lists(answers, expected):
    assert len(answers) == len(expected)
    for answer, wanted in zip(answers, expected, strict=True):
        assert answer["items"] == wanted["items"]
        np.testing.assert_allclose(answer["scores"], wanted["scores"], atol=1e-4)


def post_to_server(model_uri, folder, body):
    """Ask `mlflow models serve`, on loopback."""
    local, port = mlflow.artifacts.download_artifacts(model_uri, dst_path=str(folder / "served")), free_port()
    options = ("-m", local, "--env-manager=local", "-h", "127.0.0.1", "-p", port)
    with serving(BIN / "mlflow", "models", "serve", *options, port=port, cwd=folder):
        return requests.post(f"http://127.0.0.1:{port}/invocations", json=body, timeout=60).json()["predictions"]


def filtered_by_hand(ranking, top, is_allowed, caps=(), pins=None):
    """Walk down a full ranking. `caps` are pairs of a mapping from an item to its group, and a number."""
    kept, ranking, pins = [], list(ranking), pins or {}
    pinned = sorted((item for item in pins if item in ranking), key=pins.get)
    for item in pinned + [item for item in ranking if item not in pins]:
        has_room = all(
            groups[item] is None or sum(groups[other] == groups[item] for other in kept) < most for groups, most in caps
        )
        if len(kept) < top and is_allowed(item) and has_room:
            kept.append(item)
    placed = [item for item in kept if item not in pins]
    for item in (item for item in kept if item in pins):
        placed.insert(pins[item] - 1, item)
    return placed
