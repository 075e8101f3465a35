"""`ingest` and `prepare`, against one machine's best tools and against Spark ML and NVTabular. Each side runs once."""

from collections.abc import Iterator

import yaml

from benchmarks.bench import Bench, seconds_of_peer
from benchmarks.comparing import Comparison, rate
from benchmarks.watching import ROLES, watch_python
from rec_spark.terminal import table_text
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest

_EVERY_DEFAULT = {
    "name": "text_to_rows",
    "label": {"column": "label"},
    "split": {"method": "random", "fractions": [0.8, 0.1, 0.1]},
    "features": {"numeric": ["I*"], "categorical": ["C*"], "crosses": [["C1", "C2"], ["C3", "C4"]]},
    "model": {"type": "wide_deep"},
}
_BOTH_STAGES = """
from rec_spark import Pipeline
pipeline = Pipeline.from_yaml("conf.yaml")
pipeline.ingest(force=True)
pipeline.prepare()
"""


def text_to_rows(bench: Bench) -> Iterator[Comparison]:
    """Ours is a new process, with Spark's start included. It also runs on a tenth of the rows, to show what grows."""
    measurements = []
    for rows in (bench.text_rows // 10, bench.text_rows):
        folder = bench.folder / f"text_to_rows-{rows}"
        folder.mkdir(exist_ok=True)
        data = {"format": "criteo", "source": str(bench.clicks(rows))}
        (folder / "conf.yaml").write_text(yaml.safe_dump(_EVERY_DEFAULT | {"data": data}))
        watched = watch_python("-c", _BOTH_STAGES, cwd=folder)
        measurements.append((rows, round(watched.seconds), *(watched.peaks[role] // 10**6 for role in ROLES[:3])))
    print(table_text(("rows", "seconds", *(f"{role} MB" for role in ROLES[:3])), measurements), flush=True)
    theirs = seconds_of_peer(bench, ".venv", "with_duckdb.py", str(bench.clicks(rows)))
    yield Comparison("ingest and prepare", "pyarrow and DuckDB", rows / watched.seconds, rows / theirs, 1 / 3)


def prepare(bench: Bench) -> Iterator[Comparison]:
    """All start from the same typed Parquet files."""
    context = Context(bench.criteo.config)
    raw = context.resolved(context.result_of(IngestManifest).sources["train"].table)
    files = [uri.removeprefix("file:") for uri in raw.read(context.spark).inputFiles()]

    ours = rate(bench.rows, lambda: bench.criteo.prepare(force=True))
    spark_ml = bench.rows / seconds_of_peer(bench, ".venv", "with_spark_ml.py", *files)
    yield Comparison("prepare", "Spark ML's StringIndexer", ours, spark_ml, 3)
    nvtabular = bench.rows / seconds_of_peer(bench, ".venv-peers/nvtabular", "with_nvtabular.py", *files)
    yield Comparison("prepare", "NVTabular on the CPU", ours, nvtabular, 5)
