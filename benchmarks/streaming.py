"""`stream` in a process of its own, while this one asks the loaded model for lists. The baseline is `refresh`."""

import json
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from signal import SIGINT
from typing import Any

import mlflow
import numpy as np
import pandas as pd

from benchmarks.bench import Bench
from benchmarks.comparing import SECONDS, Comparison
from benchmarks.watching import CHECKOUT
from rec_spark import Pipeline
from rec_spark.terminal import table_text

_USERS, _ITEMS, _EVENTS_PER_USER = (100_000, 1_000_000), 10_000, 3
_SMALL_BATCH, _FLOOD_FILES, _EVENTS_PER_FLOOD_FILE = 10_000, 20, 50_000
_SECONDS_BETWEEN_REQUESTS = 0.05


@dataclass
class _Log:
    """A folder of generated events, whose clock advances by a millisecond for each."""

    folder: Path
    users: int
    count: int = 0
    generator: np.random.Generator = field(default_factory=lambda: np.random.default_rng(0))

    def append(self, count: int, *, marker: tuple[int, int] | None = None) -> None:
        """`marker` is the user and the item of the last event."""
        users = self.generator.integers(self.users, size=count)
        items = (_ITEMS * self.generator.random(count) ** 3).astype(int)
        if marker:
            users[-1], items[-1] = marker
        times = pd.to_datetime(1_700_000_000_000 + self.count + np.arange(count), unit="ms").as_unit("us")
        self.folder.mkdir(parents=True, exist_ok=True)
        unfinished = self.folder.with_suffix(".unfinished")
        pd.DataFrame({"user": users, "item": items, "at": times}).to_parquet(unfinished)
        unfinished.replace(self.folder / f"{self.count:012}.parquet")
        self.count += count


@dataclass
class _Client:
    """Each of its requests must succeed, or the benchmark fails."""

    model: Any
    log: _Log
    requests: int = 0

    def top(self, user: int) -> list[int]:
        self.requests += 1
        return self.model.predict({"user": [user]}, params={"top": 10})[0]

    def seconds_until_seen(self, append_others: Callable[[], None], last_count: int) -> float:
        """A new user takes the first item of their list, as the last event. It is seen once the list has lost it."""
        user = self.log.users + self.log.count
        item, started = self.top(user)[0], time.perf_counter()
        append_others()
        self.log.append(last_count, marker=(user, item))
        while item in self.top(user):
            time.sleep(_SECONDS_BETWEEN_REQUESTS)
            if time.perf_counter() - started > 600:
                raise TimeoutError("The stream has not taken in the events.")
        return time.perf_counter() - started


def stream(bench: Bench) -> Iterator[Comparison]:
    results = {users: bench.kept(f"stream{users}", partial(_measure, bench, users)) for users in _USERS}
    headings = ["users", "one event, s", f"{_SMALL_BATCH:,} events, s", "events a second"]
    headings += ["after an ingest, s", "requests", "refresh, s"]
    print(table_text(headings, [(users, *figures) for users, figures in results.items()]), flush=True)
    for users, (latency, *_, refresh) in results.items():
        yield Comparison(f"an event reaches a list, {users:,} users", "refresh and load", latency, refresh, SECONDS)


def _measure(bench: Bench, users: int) -> tuple[float, ...]:
    folder = bench.folder_of() / f"stream{users}-{time.time_ns()}"
    log, conf = _Log(folder / "events", users), folder / "live.yaml"
    log.append(_EVENTS_PER_USER * users)
    settings = {
        "name": "live",
        "workspace": str(folder / "work"),
        "data": {"source": str(log.folder), "time": "at"},
        "split": {"fractions": [1, 0, 0]},
        "features": {"categorical": ["user", "item"]},
        # Of all that a state keeps, the neighbours' pairs cost the most.
        "model": {"type": "neighbours"},
        "serving": {"live": True, "every": "1s"},
    }
    conf.write_text(json.dumps(settings))
    pipeline = Pipeline.from_yaml(conf)
    client = _Client(mlflow.pyfunc.load_model(pipeline.run().model_uri), log)

    def median_seconds(count: int) -> float:
        return statistics.median(client.seconds_until_seen(lambda: None, count) for _ in range(2 * bench.rounds - 1))

    def flood() -> None:
        for _ in range(_FLOOD_FILES - 1):
            log.append(_EVENTS_PER_FLOOD_FILE)

    with subprocess.Popen([sys.executable, "-m", "rec_spark", "stream", str(conf)], cwd=CHECKOUT) as process:
        try:
            # The first trigger starts Spark and builds the base.
            client.seconds_until_seen(lambda: None, _SMALL_BATCH)
            latency, small_batch = median_seconds(1), median_seconds(_SMALL_BATCH)
            rate = _FLOOD_FILES * _EVENTS_PER_FLOOD_FILE / client.seconds_until_seen(flood, _EVENTS_PER_FLOOD_FILE)
            pipeline.ingest()
            new_base = client.seconds_until_seen(lambda: None, 1)
        finally:
            process.send_signal(SIGINT)
    log.append(1)
    started = time.perf_counter()
    mlflow.pyfunc.load_model(pipeline.refresh())
    return latency, small_batch, round(rate), new_base, client.requests, time.perf_counter() - started
