"""`ingest` and `prepare`, against one machine's best tools and against Spark ML and NVTabular. Each side runs once."""

import shlex
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

import yaml

from benchmarks import generated
from benchmarks.bench import Bench
from benchmarks.comparing import SECONDS, Comparison, rate
from benchmarks.watching import CHECKOUT, MEMORY_HEADINGS, Watched, rec_spark, watch
from rec_spark.lake.session import submit_flags
from rec_spark.machine import usable_cores
from rec_spark.terminal import table_text

_EVERY_DEFAULT = {
    "name": "text_to_rows",
    "label": {"column": "label"},
    "features": {"numeric": ["I*"], "categorical": ["C*"], "crosses": [["C1", "C2"], ["C3", "C4"]]},
    "model": {"type": "wide_deep"},
}
_EXECUTOR_MB = 2048


def text_to_rows(bench: Bench) -> Iterator[Comparison]:
    """Each stage is a command of its own, so Spark's start counts twice."""
    yield _against_duckdb(bench, "ingest and prepare", _seconds_of_stages(bench, bench.text_rows, _locally))


def executors(bench: Bench) -> Iterator[Comparison]:
    """The same under spark-submit, with a separate executor for each core."""
    seconds = _seconds_of_stages(bench, bench.text_rows, _on_executors)
    yield _against_duckdb(bench, "ingest and prepare, on executors", seconds)


def growth(bench: Bench) -> Iterator[Comparison]:
    """A speed ratio of 1 or more means that the time grows no faster than the rows."""
    few, many = (rows / _seconds_of_stages(bench, rows, _locally) for rows in (bench.text_rows // 10, bench.text_rows))
    yield Comparison("ingest and prepare", "a tenth of the rows", many, few)


def prepare(bench: Bench) -> Iterator[Comparison]:
    """Both start from typed Parquet, in a running session."""
    theirs = bench.kept_seconds_of_peer("with_spark_ml.py", generated.typed_clicks(bench.folder, bench.rows))
    yield Comparison("prepare", "Spark ML's StringIndexer", _prepare_rate(bench), bench.rows / theirs)


def nvtabular(bench: Bench) -> Iterator[Comparison]:
    source = generated.typed_clicks(bench.folder, bench.rows)
    theirs = bench.kept_seconds_of_peer("with_nvtabular.py", source, environment=".venv-peers/nvtabular")
    yield Comparison("prepare", "NVTabular on the CPU", _prepare_rate(bench), bench.rows / theirs)


def _prepare_rate(bench: Bench) -> float:
    def measure() -> float:
        ingested = bench.criteo
        return rate(bench.rows, lambda: ingested.prepare(force=True))

    return bench.kept(f"prepare-{bench.rows}", measure)


def _against_duckdb(bench: Bench, work: str, seconds: float) -> Comparison:
    theirs = bench.kept_seconds_of_peer("with_duckdb.py", generated.days_of_clicks(bench.folder, bench.text_rows))
    return Comparison(work, "pyarrow and DuckDB", seconds, theirs, SECONDS)


def _seconds_of_stages(bench: Bench, rows: int, run_stage: Callable[[str, Path], Watched]) -> float:
    """Return the time of `ingest` and `prepare` together, and print the time and the peak memory of each."""

    def measure(folder: Path) -> dict[str, Watched]:
        data = {"format": "criteo", "source": str(generated.days_of_clicks(bench.folder, rows))}
        (folder / "conf.yaml").write_text(yaml.safe_dump(_EVERY_DEFAULT | {"data": data}))
        return {stage: run_stage(stage, folder) for stage in ("ingest", "prepare")}

    stages = bench.steps(f"text_to_rows{run_stage.__name__}-{rows}", measure)
    table = [(stage, rows, round(watched.seconds), *watched.megabytes) for stage, watched in stages.items()]
    print(table_text(("stage", "rows", "seconds", *MEMORY_HEADINGS), table), flush=True)
    return sum(watched.seconds for watched in stages.values())


def _locally(stage: str, folder: Path) -> Watched:
    return rec_spark(stage, "conf.yaml", cwd=folder)


def _on_executors(stage: str, folder: Path) -> Watched:
    cores = usable_cores()
    settings = {
        "spark.executor.memory": f"{_EXECUTOR_MB}m",
        "spark.ui.enabled": "false",
        # The defaults of these two suit hundreds of cores.
        "spark.sql.shuffle.partitions": 2 * cores,
        "spark.databricks.delta.snapshotPartitions": cores,
    }
    command = [
        Path(sys.executable).with_name("spark-submit"),
        *("--master", f"local-cluster[{cores},1,{_EXECUTOR_MB}]"),
        *(word for key, value in settings.items() for word in ("--conf", f"{key}={value}")),
        *shlex.split(submit_flags()),
        *(CHECKOUT / f"jobs/{stage}.py", "conf.yaml", "--set", f"workspace={folder / 'work'}"),
    ]
    return watch(command, cwd=folder)
