"""`recommend` against ALS's `recommendForAllUsers`, its memory, and FAISS on a million items."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import typer
import yaml
from pyspark.ml.recommendation import ALS

from benchmarks.comparing import Comparison, rate, verdicts
from benchmarks.watching import rec_spark
from rec_spark import Pipeline
from rec_spark.lake.session import get_session

TOP, WIDTH, TASTES = 50, 32, 200


def trained(folder: Path, *, users: int, items: int) -> Pipeline:
    """Every item occurs, and a user keeps to the items of one taste."""
    count = max(10 * users, items)
    item = np.arange(count) % items
    user = np.random.default_rng(0).integers(users // TASTES, size=count) * TASTES + item % TASTES
    folder.mkdir()
    pd.DataFrame({"user": user, "item": item}).to_parquet(folder / "rows.parquet")
    settings = {
        "name": "top",
        "workspace": str(folder),
        "data": {"source": str(folder / "rows.parquet")},
        "split": {"fractions": [1, 0, 0]},
        "features": {"categorical": ["user", "item"]},
        "model": {"type": "two_tower", "query": ["user"], "candidate": ["item"], "dim": WIDTH},
        "train": {"epochs": 1},
    }
    (folder / "conf.yaml").write_text(yaml.safe_dump(settings))
    pipeline = Pipeline(settings)
    pipeline.run()
    return pipeline


def against_als(folder: Path, size: int) -> bool:
    pipeline = trained(folder, users=size, items=size)
    rows = get_session().read.parquet(str(folder / "rows.parquet")).selectExpr("*", "1 as rating")
    als = ALS(rank=WIDTH, implicitPrefs=True, maxIter=1).fit(rows)
    ours = rate(size, lambda: pipeline.recommend(folder / "ours", top=TOP))
    theirs = rate(size, lambda: als.recommendForAllUsers(TOP).write.format("delta").save(str(folder / "theirs")))
    comparison = Comparison(f"the top {TOP} of {size:,} items", "ALS's recommendForAllUsers", ours, theirs, 2)
    print(verdicts([comparison]))

    peaks = []
    for users in (size // 5, size):
        pd.DataFrame({"user": range(users)}).to_parquet(folder / "users.parquet")
        options = ("--top", TOP, "--queries", "users.parquet", "--output", "ours")
        peaks.append(rec_spark("recommend", "conf.yaml", *options, cwd=folder).peaks)
        print(f"Peak MB for {users:,} users:", {role: peak // 10**6 for role, peak in peaks[-1].items()}, flush=True)
    return comparison.is_met and all(peaks[1][role] < 1.25 * peaks[0][role] for role in ("driver", "worker"))


def with_faiss(folder: Path, items: int) -> bool:
    pipeline, queries = trained(folder, users=20_000, items=items), pd.DataFrame({"user": range(5000)})
    exact, approximate = (pipeline.recommend(top=TOP, queries=queries, index=index) for index in ("exact", "faiss"))
    kept = len(exact.merge(approximate, on=["user", "item"])) / len(exact)
    print(f"Of the exact top {TOP} among {items:,} items, FAISS keeps {kept:.1%} for {len(queries):,} users.")
    return kept >= 0.95


def main(size: int = 100_000) -> None:
    with tempfile.TemporaryDirectory() as folder:
        met = [against_als(Path(folder, "als"), size), with_faiss(Path(folder, "faiss"), 10 * size)]
    raise typer.Exit(not all(met))


if __name__ == "__main__":
    typer.run(main)
