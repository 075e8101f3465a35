"""Small jobs: `rec-spark demo`, a `run` of its config that has nothing to do, and the training of a small retriever."""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

import yaml

from benchmarks.bench import Bench
from benchmarks.checkouts import compare_checkouts
from benchmarks.comparing import Comparison
from benchmarks.watching import Watched, rec_spark
from rec_spark.synthetic.shop import generate_shop


def demo(bench: Bench) -> Iterator[Comparison]:
    yield from compare_checkouts(bench, "demo", _demo_and_second_run)


def _demo_and_second_run(folder: Path, *, checkout: Path) -> dict[str, Watched]:
    return {
        "rec-spark demo": rec_spark("demo", "--workspace", "work", cwd=folder, checkout=checkout),
        "a second run with nothing changed": rec_spark("run", "work/demo/demo.yaml", cwd=folder, checkout=checkout),
    }


def small_retriever(bench: Bench) -> Iterator[Comparison]:
    log = bench.log or bench.folder / "purchases.csv"
    if not log.exists():
        generate_shop(100_000, users=15_000, items=10_000).purchases.to_csv(log, index=False)
    yield from compare_checkouts(bench, f"small_retriever-{log.stem}", partial(_train_with_trend, log))


def _train_with_trend(log: Path, folder: Path, *, checkout: Path) -> dict[str, Watched]:
    settings = {
        "name": "trend",
        "data": {"source": str(log), "time": "timestamp"},
        "split": {"method": "time", "fractions": [0.9, 0.1, 0]},
        "features": {"categorical": ["userId", "itemId"]},
        "model": {"type": "two_tower", "loss": "softmax", "query": ["userId"], "candidate": ["itemId"]},
        "train": {"refit": True},
    }
    (folder / "trend.yaml").write_text(yaml.safe_dump(settings))
    for stage in ("ingest", "prepare"):
        rec_spark(stage, "trend.yaml", cwd=folder, checkout=checkout)
    return {"train a small retriever, with its refit": rec_spark("train", "trend.yaml", cwd=folder, checkout=checkout)}
