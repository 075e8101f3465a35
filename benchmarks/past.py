"""Counts and candidates on generated purchases with skewed keys, at one size and at ten times that."""

import tempfile
import time
from pathlib import Path

import numpy as np
import typer
from pyspark.sql import DataFrame
from pyspark.sql import functions as F

from benchmarks.watching import CHECKOUT, ROLES, watch_python
from rec_spark.features.fitted_candidates import FittedCandidates, FittedSource
from rec_spark.features.fitted_counts import FittedCount
from rec_spark.lake.clock import newest_micros
from rec_spark.lake.session import get_session
from rec_spark.lake.splits import ROW_HASH
from rec_spark.past.counts import with_counts
from rec_spark.past.events import Events
from rec_spark.recommenders.first_stage import at_cutoff
from rec_spark.recommenders.known import Known
from rec_spark.serving.runtime import Runtime
from rec_spark.synthetic.shop import generate_shop
from rec_spark.terminal import table_text
from rec_spark.workspace.manifests import IngestManifest

_DAY = 86_400
_COUNTS = [
    FittedCount(by=by, period=_DAY, windows=(_DAY, 7 * _DAY, 28 * _DAY))
    for by in (("userId",), ("itemId",), ("userId", "itemId"))
]
_SOURCES = [{"name": kind, "kind": kind, "top": 20} for kind in ("repeats", "trending", "neighbours")]
app = typer.Typer()


@app.callback(invoke_without_command=True)
def main(context: typer.Context, rows: int = 1_000_000) -> None:
    """A tenth of the events are one user's, and a tenth are of one item. Each step runs in a new process."""
    if context.invoked_subcommand:
        return
    table = []
    for size in (rows, 10 * rows):
        with tempfile.TemporaryDirectory() as folder:
            purchases = generate_shop(size, users=size // 100, items=20_000).purchases
            for name, seed in (("userId", 1), ("itemId", 2)):
                purchases.loc[np.random.default_rng(seed).random(size) < 0.1, name] = 0
            purchases.to_parquet(Path(folder, "events.parquet"), row_group_size=100_000)
            for step in ("counts", "candidates"):
                watched = watch_python("-m", "benchmarks.past", step, folder, cwd=CHECKOUT)
                seconds = round(float(Path(folder, "seconds").read_text()))
                table.append((step, size, seconds, *(watched.peaks[role] // 10**6 for role in ROLES[:3])))
    print(table_text(("step", "events", "seconds", *(f"{role} MB" for role in ROLES[:3])), table))


@app.command(hidden=True)
def counts(folder: Path) -> None:
    """Every event gets the counts of its own day."""
    events, started = _events(folder), time.perf_counter()
    _finish(with_counts(events, events, _COUNTS, time="time"), folder, started)


@app.command(hidden=True)
def candidates(folder: Path) -> None:
    """Every user gets candidates, with their counts, at the last event."""
    events, started = _events(folder), time.perf_counter()
    sources = tuple(map(FittedSource.model_validate, _SOURCES))
    fitted = FittedCandidates(
        query="userId", item="itemId", item_type="bigint", horizon=7 * _DAY, repeats=True, sources=sources
    )
    ingested = IngestManifest(settings="", inputs="", reading="", rows=0, sources={})
    known = at_cutoff(
        Known(Events(events, "userId", "itemId", "time", F.lit(1.0)), ingested),
        newest_micros(events, "time"),
        fitted,
        (),
        counts=_COUNTS,
        history=None,
        side_tables=[],
        tables_before=None,
        own_tables={},
        folder=str(folder / "known"),
        with_seen=False,
    )
    wanted = [name for count in _COUNTS for name in count.columns]
    _finish(known.proposed(events.select("userId").distinct(), wanted, Runtime()), folder, started)


def _events(folder: Path) -> DataFrame:
    events = get_session().read.parquet(str(folder / "events.parquet"))
    return events.withColumns({"time": F.timestamp_seconds("timestamp"), ROW_HASH: F.xxhash64(*events.columns)})


def _finish(rows: DataFrame, folder: Path, started: float) -> None:
    rows.write.format("noop").mode("overwrite").save()
    (folder / "seconds").write_text(str(time.perf_counter() - started))


if __name__ == "__main__":
    app()
