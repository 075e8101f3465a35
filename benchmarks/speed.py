"""The command that runs the comparisons of speed, and prints their table."""

import tempfile
from pathlib import Path
from typing import Annotated

import typer

from benchmarks.bench import Bench
from benchmarks.carried import carried
from benchmarks.comparing import Comparison, comparison_table
from benchmarks.forecasting import forecasting
from benchmarks.past import candidates, counts
from benchmarks.preparing import executors, growth, nvtabular, prepare, text_to_rows
from benchmarks.reading import readers
from benchmarks.retrieval import recommend
from benchmarks.serving import predict, score
from benchmarks.small_jobs import demo, small_retriever
from benchmarks.streaming import stream
from benchmarks.training import sasrec, two_tower, wide_deep
from rec_spark.training.hosts import keep_freed_memory

# Those that run in new processes come first, before this one has a Spark session.
_IN_NEW_PROCESSES = (text_to_rows, executors, growth, demo, small_retriever, counts, candidates, forecasting)
_IN_THIS_PROCESS = (
    prepare,
    nvtabular,
    score,
    predict,
    readers,
    wide_deep,
    two_tower,
    sasrec,
    recommend,
    carried,
    stream,
)
GROUPS = {group.__name__: group for group in _IN_NEW_PROCESSES + _IN_THIS_PROCESS}


def main(
    only: Annotated[list[str] | None, typer.Option(help=f"One of {', '.join(GROUPS)}. It may be repeated.")] = None,
    text_rows: Annotated[int, typer.Option(help="The size of text_to_rows, executors and growth.")] = 10_000_000,
    events: Annotated[int, typer.Option(help="The size of counts and candidates.")] = 10_000_000,
    rows: Annotated[int, typer.Option(help="The size of the other groups on Criteo's rows.")] = 2_000_000,
    rounds: Annotated[int, typer.Option(help="How often two sides that take turns are measured.")] = 3,
    device: Annotated[str, typer.Option(help="cpu or cuda.")] = "cpu",
    against: Annotated[
        Path | None, typer.Option(help="Another checkout, as the baseline of the small jobs, counts and candidates.")
    ] = None,
    log: Annotated[
        Path | None, typer.Option(exists=True, help="A file of userId, itemId and timestamp, for small_retriever.")
    ] = None,
    folder: Annotated[Path | None, typer.Option(help="Keep the data and the long measurements here.")] = None,
) -> None:
    """Measure rec_spark's speed beside its baselines.

    With --folder, a long measurement is taken once for each size and each state of its code, and then reused. To take
    it again, delete the file that is named.
    """
    if unknown := [name for name in only or () if name not in GROUPS]:
        raise typer.BadParameter(f"There is no group {unknown[0]!r}. The groups are {', '.join(GROUPS)}.")
    if against and not (against / "rec_spark/__init__.py").is_file():
        raise typer.BadParameter(f"{against} is not a checkout of rec_spark.")
    # As a rank does, and for the baselines too.
    keep_freed_memory()
    comparisons: list[Comparison] = []
    with tempfile.TemporaryDirectory() as scratch:
        folder = (folder or Path(scratch)).absolute()
        folder.mkdir(parents=True, exist_ok=True)
        bench = Bench(
            folder, rows, text_rows, events, rounds, device, against and against.resolve(), log and log.resolve()
        )
        for name in only or GROUPS:
            comparisons += GROUPS[name](bench)
            print(comparison_table(comparisons), flush=True)


if __name__ == "__main__":
    typer.run(main)
