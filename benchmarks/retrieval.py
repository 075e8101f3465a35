"""`recommend` against a bare search of the same vectors. As a program: its memory, and FAISS's speed and recall."""

import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd
import torch
import typer
import yaml

from benchmarks.bench import Bench
from benchmarks.comparing import Comparison, in_turn, rate
from benchmarks.watching import rec_spark
from rec_spark import Pipeline

TOP, WIDTH = 50, 32
_SIZE, _TASTES, _EVENTS_PER_USER = 100_000, 200, 10
_QUERIES_PER_BLOCK = 256


def trained(folder: Path) -> Pipeline:
    """Train on a hundred thousand users and items. A user keeps to two tastes, in which some items are more popular."""
    generator, count = np.random.default_rng(0), _EVENTS_PER_USER * _SIZE
    users = np.arange(count) % _SIZE
    tastes = generator.integers(_TASTES, size=(_SIZE, 2))[users, generator.integers(2, size=count)]
    items = tastes + _TASTES * (generator.random(count) ** 2 * (_SIZE // _TASTES)).astype(int)
    folder.mkdir(exist_ok=True)
    if not (folder / "rows.parquet").exists():
        pd.DataFrame({"user": users, "item": items}).to_parquet(folder / "rows.parquet")
    settings = {
        "name": "top",
        "mlflow": {"gate": False},
        "workspace": str(folder),
        "data": {"source": str(folder / "rows.parquet")},
        "split": {"fractions": [0.998, 0.001, 0.001]},
        "features": {"categorical": ["user", "item"]},
        "model": {"type": "two_tower", "query": ["user"], "candidate": ["item"], "dim": WIDTH},
        "train": {"epochs": 4, "batch_size": 512, "eval_every": None},
        "evaluate": {"als": False},
    }
    (folder / "conf.yaml").write_text(yaml.safe_dump(settings))
    pipeline = Pipeline(settings)
    pipeline.run()
    return pipeline


def recommend(bench: Bench) -> Iterator[Comparison]:
    """Ours also finds the users, leaves out what they have seen, and writes a Delta table."""
    folder = bench.folder_of() / "retrieval"
    pipeline = trained(folder)
    queries, items = (
        torch.tensor(np.stack(pipeline.vectors(side).toArrow()["vector"].to_numpy()), device=bench.device)
        for side in ("query", "candidate")
    )

    def bare_search() -> None:
        scores = torch.empty(_QUERIES_PER_BLOCK, len(items), device=bench.device)
        for block in queries.split(_QUERIES_PER_BLOCK):
            torch.mm(block, items.T, out=scores[: len(block)]).topk(TOP).indices.cpu()

    sides = {
        "ours": lambda: rate(len(queries), lambda: pipeline.recommend(folder / "best", top=TOP, device=bench.device)),
        "bare": lambda: rate(len(queries), bare_search),
    }
    rates = in_turn(sides, rounds=bench.rounds)
    options = ("--top", TOP, "--device", bench.device, "--output", "best")
    as_command = len(queries) / rec_spark("recommend", "conf.yaml", *options, cwd=folder).seconds
    for how, ours in (("in a running session", rates["ours"]), ("as a command, with Spark's start", as_command)):
        yield Comparison(f"recommend {how}", "a blocked product and top-k", ours, rates["bare"], "users a second")


def main(folder: Path | None = None) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        folder = (folder or Path(scratch)).absolute() / "retrieval"
        pipeline = trained(folder)
        metrics = pipeline.evaluate()
        print(f"NDCG@10 is {metrics['ndcg_at_10']:.4f}, and popularity's is {metrics['baseline_ndcg_at_10']:.4f}.")
        # The JVM's warm-up would otherwise count against the first index.
        pipeline.recommend(folder / "exact", top=TOP)
        exact_rate, faiss_rate = (
            rate(_SIZE, partial(pipeline.recommend, folder / index, top=TOP, index=index))
            for index in ("exact", "faiss")
        )
        print(f"With its build, FAISS has {faiss_rate / exact_rate:.2f} times the speed of the exact search.")
        spark = pipeline.recommend(top=1).sparkSession
        exact, approximate = (spark.read.format("delta").load(str(folder / index)) for index in ("exact", "faiss"))
        print(f"FAISS keeps {exact.join(approximate, ['user', 'item']).count() / exact.count():.1%} of the top {TOP}.")

        for users in (_SIZE // 5, _SIZE):
            pd.DataFrame({"user": range(users)}).to_parquet(folder / "users.parquet")
            options = ("--top", TOP, "--queries", "users.parquet", "--output", "best")
            peaks = rec_spark("recommend", "conf.yaml", *options, cwd=folder).peaks
            print(f"Peak MB for {users:,} users:", {role: peak // 10**6 for role, peak in peaks.items()}, flush=True)


if __name__ == "__main__":
    typer.run(main)
