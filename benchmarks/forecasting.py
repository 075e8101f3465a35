"""The time and peak memory of `prepare` and `forecast` on generated sales, for some series and ten times as many."""

import tempfile
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow.dataset
import yaml

from benchmarks.bench import Bench
from benchmarks.comparing import Comparison
from benchmarks.watching import MEMORY_HEADINGS, Watched, rec_spark, timed_call
from rec_spark.terminal import table_text

DAYS, HORIZON = 112, 14
SERIES_COUNTS = {"few": 10_000, "many": 100_000}
_SERIES_PER_FILE = 10_000
CONFIG = {
    "mlflow": {"gate": False},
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
    "train": {"max_steps": 10, "refit": False},
}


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


def forecasting(bench: Bench) -> Iterator[Comparison]:
    """One model forecasts both sets of series. Each stage runs once, in a new process."""
    folder = Path(tempfile.mkdtemp(prefix="forecasting-", dir=bench.folder))
    runs: dict[str, dict[str, Watched]] = {"prepare": {}, "forecast": {}}
    for name, count in SERIES_COUNTS.items():
        write_sales(folder / name, count)
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(CONFIG | {"name": name, "data": {"source": name}}))
        rec_spark("ingest", f"{name}.yaml", cwd=folder)
        runs["prepare"][name] = timed_call("prepare()", config=f"{name}.yaml", cwd=folder)
    rec_spark("run", "few.yaml", cwd=folder)
    for name, count in SERIES_COUNTS.items():
        runs["forecast"][name] = timed_call(f"forecast('{name}', '{name}-forecasts')", config="few.yaml", cwd=folder)
        # The table has one version, and pyarrow passes over its log.
        written = pyarrow.dataset.dataset(folder / f"{name}-forecasts").count_rows()
        if written != count * HORIZON:
            raise RuntimeError(f"There are {written:,} forecasts for {count:,} series.")

    table = [
        (stage, SERIES_COUNTS[name], round(run.seconds), *run.megabytes)
        for stage, stage_runs in runs.items()
        for name, run in stage_runs.items()
    ]
    print(table_text(("stage", "series", "seconds", *MEMORY_HEADINGS), table), flush=True)
    for stage, stage_runs in runs.items():
        few, many = (SERIES_COUNTS[name] / run.seconds for name, run in stage_runs.items())
        yield Comparison(f"{stage} of a forecaster", "a tenth of the series", many, few, "series a second")
