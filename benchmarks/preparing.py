"""`prepare`, against Spark ML and NVTabular. All start from the same typed Parquet files."""

import subprocess
from collections.abc import Iterator

from benchmarks.bench import Bench
from benchmarks.comparing import Comparison, rate
from benchmarks.watching import CHECKOUT
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import IngestManifest


def prepare(bench: Bench) -> Iterator[Comparison]:
    """Each side runs once, since it takes minutes."""
    context = Context(bench.criteo.config)
    raw = context.resolved(context.result_of(IngestManifest).sources["train"].table)
    files = [uri.removeprefix("file:") for uri in raw.read(context.spark).inputFiles()]

    def peer(environment: str, script: str) -> float:
        """In a process of its own, which prints its seconds."""
        command = [
            CHECKOUT / environment / "bin/python",
            CHECKOUT / "benchmarks/peers" / script,
            bench.folder / script.removesuffix(".py"),
            *files,
        ]
        return bench.rows / float(subprocess.check_output(list(map(str, command))).splitlines()[-1])

    ours = rate(bench.rows, lambda: bench.criteo.prepare(force=True))
    yield Comparison("prepare", "NVTabular on the CPU", ours, peer(".venv-peers/nvtabular", "with_nvtabular.py"), 2)
    yield Comparison("prepare", "Spark ML's StringIndexer", ours, peer(".venv", "with_spark_ml.py"), 2)
