"""The data and the pipelines that the comparisons of speed share."""

import os
import statistics
import subprocess
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

from benchmarks.watching import CHECKOUT
from rec_spark import Pipeline
from rec_spark.synthetic.criteo import write_criteo
from rec_spark.terminal import say
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import PrepareManifest, TrainManifest


@dataclass
class Bench:
    folder: Path
    rows: int
    text_rows: int
    rounds: int
    device: str

    @property
    def accelerator(self) -> str:
        return "gpu" if self.device == "cuda" else "cpu"

    def clicks(self, rows: int) -> Path:
        source = self.folder / f"clicks-{rows}"
        if not source.exists():
            write_criteo(source, rows)
        return source

    @cached_property
    def criteo(self) -> Pipeline:
        """The classic recipe on generated clicks, ingested. It keeps every id, as the peers do."""
        overrides = {
            "workspace": str(self.folder),
            "data.source": str(self.clicks(self.rows)),
            "split.fractions": [0.998, 0.001, 0.001],
            "features.categorical": [{"column": "C*", "min_count": 1}],
            "train.max_steps": 2000 if self.device == "cuda" else 150,
            "train.processes": 1,
            "train.accelerator": self.accelerator,
        }
        pipeline = Pipeline.from_yaml(CHECKOUT / "conf/criteo_wide_deep.yaml", overrides=overrides)
        pipeline.ingest()
        return pipeline


def prepared_of(pipeline: Pipeline) -> tuple[Context, PrepareManifest]:
    pipeline.prepare()
    context = Context(pipeline.config)
    return context, context.result_of(PrepareManifest)


def training_rate(pipeline: Pipeline) -> float:
    """Of a real launch, as it logs it. Start-up is what comes before the first log, and is shown apart."""
    started = time.time()
    pipeline.train(force=True)
    context = Context(pipeline.config)
    run = context.result_of(TrainManifest).best.mlflow_run

    def logged(name: str) -> list[Any]:
        return sorted(context.tracking.client.get_metric_history(run, f"train/{name}"), key=lambda point: point.step)

    first, *rates = logged("rows_per_second")
    waiting = statistics.median(point.value for point in logged("data_wait_share")[1:])
    say(
        f"Start-up and {first.step} steps took {first.timestamp / 1000 - started:.0f} s. "
        f"Then {waiting:.1%} of the time was spent waiting for data."
    )
    return statistics.median(point.value for point in rates)


def seconds_of_peer(bench: Bench, environment: str, script: str, *inputs: str) -> float:
    """Run a peer in a process of its own, which prints its seconds."""
    output = bench.folder / script.removesuffix(".py")
    command = [CHECKOUT / environment / "bin/python", CHECKOUT / "benchmarks/peers" / script, output, *inputs]
    variables = os.environ | {"PYTHONPATH": str(CHECKOUT / ".venv-peers/shared")}
    return float(subprocess.check_output(list(map(str, command)), env=variables).splitlines()[-1])
