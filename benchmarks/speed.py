"""Every comparison of speed. It exits with 1 if a target is missed."""

import tempfile
from pathlib import Path

import typer

from benchmarks.bench import Bench
from benchmarks.carried import carried
from benchmarks.comparing import Comparison, verdicts
from benchmarks.forecasting import forecasting
from benchmarks.preparing import prepare, text_to_rows
from benchmarks.reading import readers
from benchmarks.retrieval import recommend
from benchmarks.serving import serving
from benchmarks.training import sasrec, two_tower, wide_deep
from rec_spark.training.hosts import keep_freed_memory

_GROUPS = (text_to_rows, prepare, readers, wide_deep, two_tower, sasrec, serving, recommend, carried, forecasting)
GROUPS = {group.__name__: group for group in _GROUPS}


def main(
    only: list[str] | None = None,
    rows: int = 2_000_000,
    text_rows: int = 10_000_000,
    rounds: int = 3,
    device: str = "cpu",
    folder: Path | None = None,
) -> None:
    """`only` names groups: text_to_rows, prepare, readers, wide_deep, two_tower, sasrec, serving, recommend, carried
    or forecasting.

    `text_rows` are for the first, and `rows` for the other groups on Criteo's rows. A `folder` keeps the data.
    """
    # As a rank does, and for the baselines too.
    keep_freed_memory()
    comparisons: list[Comparison] = []
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench((folder or Path(scratch)).absolute(), rows, text_rows, rounds, device)
        bench.folder.mkdir(exist_ok=True)
        for name in only or GROUPS:
            comparisons += GROUPS[name](bench)
            print(verdicts(comparisons), flush=True)
    raise typer.Exit(not all(comparison.is_met for comparison in comparisons))


if __name__ == "__main__":
    typer.run(main)
