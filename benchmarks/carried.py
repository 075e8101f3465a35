"""One top-10 request to a model that carries its users, against the product and an empty pyfunc."""

import itertools
import json
import subprocess
import sys
from collections.abc import Iterator
from functools import partial

import mlflow
import numpy as np
import pandas as pd
import psutil
import torch

from benchmarks.bench import Bench
from benchmarks.comparing import Comparison, in_turn, steady_rate
from benchmarks.serving import empty_pyfunc
from benchmarks.watching import CHECKOUT
from rec_spark import Pipeline
from rec_spark.terminal import table_text

_USERS, _ITEMS, _EVENTS_PER_USER = 1_000_000, 100_000, 3


def carried(bench: Bench) -> Iterator[Comparison]:
    """Each model is measured in a new process. One has a tenth of the users, to show what grows."""
    table = []
    for users in (_USERS // 10, _USERS):
        command = [sys.executable, "-m", "benchmarks.carried", _register(bench, users), str(users), str(bench.rounds)]
        measured = json.loads(subprocess.check_output(command, cwd=CHECKOUT).splitlines()[-1])
        table.append((users, *(1000 / measured[side] for side in ("ours", "product", "nothing")), measured["private"]))
    print(table_text(("users", "request ms", "product ms", "empty pyfunc ms", "private MB"), table), flush=True)
    limit = 1 / (1 / measured["product"] + 1 / measured["nothing"])
    yield Comparison(
        "a top 10 from an id", "the product, top-k and an empty pyfunc", measured["ours"], limit, "requests a second"
    )


def _register(bench: Bench, users: int) -> str:
    """Train for a few steps, which is enough for the model's size, and return the registered model's folder."""
    source, rows = bench.folder / f"carried-{users}.parquet", np.arange(_EVENTS_PER_USER * users)
    if not source.exists():
        pd.DataFrame({"user": rows // _EVENTS_PER_USER, "item": rows * 7919 % _ITEMS}).to_parquet(source)
    settings = {
        "name": f"carried{users}",
        "workspace": str(bench.folder_of()),
        "data": {"source": str(source)},
        "split": {"fractions": [1, 0, 0]},
        "features": {"categorical": ["user", "item"]},
        "model": {"type": "two_tower", "query": ["user"], "candidate": ["item"]},
        "train": {"max_steps": 5, "processes": 1, "accelerator": "cpu"},
        "serving": {"carry": ["past"]},
    }
    return mlflow.artifacts.download_artifacts(Pipeline(settings).run().model_uri)


def _measure(folder: str, users: int, rounds: int) -> dict[str, float]:
    model = mlflow.pyfunc.load_model(folder, model_config={"device": "cpu"})
    ids = itertools.cycle(np.random.default_rng(0).integers(users, size=10_000).tolist())
    # Memory is read first, since the baselines take some of their own.
    for _ in range(2000):
        model.predict({"user": [next(ids)]}, params={"top": 10})
    memory = psutil.Process().memory_info()

    (shard,) = model.unwrap_python_model().predictor.searcher.parts
    items, query = torch.tensor(shard.vectors), torch.randn(1, shard.vectors.shape[1])
    nothing = empty_pyfunc(pd.DataFrame({"user": [0]}))
    steps = {
        "ours": lambda: model.predict({"user": [next(ids)]}, params={"top": 10}),
        "product": lambda: (query @ items.T).topk(10),
        "nothing": lambda: nothing.predict({"user": next(ids)}),
    }
    rates = in_turn({name: partial(steady_rate, 1, step, seconds=1) for name, step in steps.items()}, rounds=3 * rounds)
    return rates | {"private": (memory.rss - memory.shared) // 10**6}


if __name__ == "__main__":
    print(json.dumps(_measure(sys.argv[1], *map(int, sys.argv[2:]))))
