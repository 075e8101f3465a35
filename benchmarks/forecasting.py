"""The time and peak memory of `prepare` and `forecast` on generated sales, for some series and ten times as many."""

import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import typer
import yaml

from benchmarks.watching import ROLES, Watched, rec_spark, watch_python
from rec_spark.terminal import table_text

DAYS, HORIZON = 112, 14
_SERIES_PER_FILE = 10_000
CONFIG = {
    "name": "sales",
    "data": {"source": "few"},
    "series": {
        "frequency": "D",
        "season": 7,
        "horizon": HORIZON,
        "gaps": "zero",
        "quantiles": [0.1, 0.5, 0.9],
        "fallback": False,
    },
    "model": {"type": "nhits"},
    # What a network has learned does not change what it costs to run.
    "train": {"max_steps": 10},
}
MAX_TIME_RATIO = 12
MAX_DRIVER_MEMORY_RATIO = 1.15
# Spark's start is timed apart, since it would make any growth look less than linear.
_TIMED_STAGE = """
import pathlib, sys, time
from rec_spark import Pipeline
from rec_spark.lake.session import get_session
pipeline = Pipeline.from_yaml("sales.yaml", overrides={"name": sys.argv[1], "data.source": sys.argv[2]})
get_session()
started = time.perf_counter()
pipeline.%s
pathlib.Path("seconds").write_text(str(time.perf_counter() - started))
"""


def write_sales(folder: Path, series_count: int) -> None:
    """Write daily sales, of which about half are 0 and have no row."""
    folder.mkdir()
    generator = np.random.default_rng(0)
    for first in range(0, series_count, _SERIES_PER_FILE):
        rates = generator.lognormal(-0.3, 1, (min(_SERIES_PER_FILE, series_count - first), 1))
        sales = generator.poisson(rates * (1 + np.arange(DAYS) % 7) / 4)
        # Every series has a row.
        sales[:, 0] += 1
        series, days = np.nonzero(sales)
        rows = {"unique_id": first + series, "ds": np.datetime64("2024-01-01") + days, "y": sales[series, days]}
        pd.DataFrame(rows).astype({"ds": "datetime64[us]"}).to_parquet(folder / f"{first}.parquet")


def timed(call: str, *, pipeline: str, source: str, folder: Path) -> Watched:
    watched = watch_python("-c", _TIMED_STAGE % call, pipeline, source, cwd=folder)
    return Watched(float((folder / "seconds").read_text()), watched.peaks)


def main(series: int = 10_000) -> None:
    """One model forecasts both sets of series. It exits with 1 if the time or the driver's memory grows too fast."""
    counts = {"few": series, "many": 10 * series}
    results: dict[str, dict[str, Watched]] = {"prepare": {}, "forecast": {}}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        (folder / "sales.yaml").write_text(yaml.safe_dump(CONFIG))
        for name, count in counts.items():
            write_sales(folder / name, count)
            rec_spark("ingest", "sales.yaml", "--set", f"name={name}", "--set", f"data.source={name}", cwd=folder)
            results["prepare"][name] = timed("prepare()", pipeline=name, source=name, folder=folder)
        rec_spark("run", "sales.yaml", "--set", "name=few", cwd=folder)
        for name, count in counts.items():
            call = f"forecast('{name}', '{name}.parquet')"
            results["forecast"][name] = timed(call, pipeline="few", source="few", folder=folder)
            written = len(pd.read_parquet(folder / f"{name}.parquet", columns=["unique_id"]))
            if written != count * HORIZON:
                raise RuntimeError(f"There are {written:,} forecasts for {count:,} series.")

    table: list[tuple[object, ...]] = []
    is_met = True
    for stage, runs in results.items():
        for name, run in runs.items():
            table.append((stage, counts[name], round(run.seconds), *(run.peaks[role] // 10**6 for role in ROLES[:3])))
        time_ratio = runs["many"].seconds / runs["few"].seconds
        memory_ratios = [runs["many"].peaks[role] / runs["few"].peaks[role] for role in ROLES[:3]]
        table.append(("", "ratio", *(f"{ratio:.2f}" for ratio in (time_ratio, *memory_ratios))))
        is_met &= time_ratio <= MAX_TIME_RATIO and memory_ratios[0] <= MAX_DRIVER_MEMORY_RATIO
    print(table_text(("stage", "series", "seconds", *(f"{role} MB" for role in ROLES[:3])), table))
    raise typer.Exit(not is_met)


if __name__ == "__main__":
    typer.run(main)
