"""The fixed cost of a small job: `rec-spark demo`, and then a `run` of its config that has nothing to do."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.bench import Bench
from benchmarks.checkouts import compare_checkouts
from benchmarks.comparing import Comparison
from benchmarks.watching import Watched, rec_spark


def demo(bench: Bench) -> Iterator[Comparison]:
    yield from compare_checkouts(bench, "demo", _demo_and_second_run)


def _demo_and_second_run(folder: Path, *, checkout: Path) -> dict[str, Watched]:
    return {
        "rec-spark demo": rec_spark("demo", "--workspace", "work", cwd=folder, checkout=checkout),
        "a second run with nothing changed": rec_spark("run", "work/demo/demo.yaml", cwd=folder, checkout=checkout),
    }
