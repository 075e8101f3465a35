"""The settings, the kept results and the pipeline that the comparisons of speed share."""

import hashlib
import json
import os
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, cached_property
from itertools import pairwise
from pathlib import Path
from typing import Any

from benchmarks import generated
from benchmarks.watching import CHECKOUT, Watched
from rec_spark import Pipeline
from rec_spark.terminal import say
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import PrepareManifest, TrainManifest

_PEERS = CHECKOUT / "benchmarks/peers"


@dataclass
class Bench:
    folder: Path
    rows: int
    text_rows: int
    events: int
    rounds: int
    device: str
    against: Path | None
    log: Path | None = None

    @property
    def accelerator(self) -> str:
        return "gpu" if self.device == "cuda" else "cpu"

    def folder_of(self, code: Path = CHECKOUT / "rec_spark") -> Path:
        """Return the folder for what this code computes, so that no result or stage outlasts an edit of the code."""
        folder = self.folder / f"{code.stem}-{_digest(code)}"
        folder.mkdir(exist_ok=True)
        return folder

    def kept(self, name: str, measure: Callable[[], Any], *, code: Path = CHECKOUT / "rec_spark") -> Any:
        """Return a measurement in JSON's types. It is taken only if the folder has none of this name and this code."""
        path = self.folder_of(code) / f"{name}.json"
        if path.exists():
            say(f"Reusing {path}.")
        else:
            path.write_text(json.dumps(measure()))
        return json.loads(path.read_text())

    def steps(
        self, name: str, measure: Callable[[Path], dict[str, Watched]], *, checkout: Path = CHECKOUT
    ) -> dict[str, Watched]:
        """Keep the measurements of some commands. `measure` runs them in an empty folder, which is then removed."""
        code = checkout / "rec_spark"

        def in_empty_folder() -> dict[str, Watched]:
            folder = self.folder_of(code) / name
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            measured = measure(folder)
            shutil.rmtree(folder)
            return measured

        return {step: Watched(*fields) for step, fields in self.kept(name, in_empty_folder, code=code).items()}

    def kept_seconds_of_peer(self, script: str, source: Path, *, environment: str | None = None) -> float:
        def measure() -> float:
            return seconds_of_peer(self, script, str(source), environment=environment)

        return self.kept(source.name, measure, code=_PEERS / script)

    @cached_property
    def criteo(self) -> Pipeline:
        """The classic recipe on generated clicks, ingested. It keeps every id, as the peers do."""
        overrides = {
            "name": f"criteo{self.rows}",
            "workspace": str(self.folder_of()),
            "data.source": str(generated.clicks(self.folder, self.rows)),
            "split.fractions": [0.998, 0.001, 0.001],
            "features.categorical": [{"column": "C*", "min_count": 1}],
            "train.max_steps": 2000 if self.device == "cuda" else 150,
            "train.processes": 1,
            "train.accelerator": self.accelerator,
            "mlflow.gate": False,
        }
        pipeline = Pipeline.from_yaml(CHECKOUT / "conf/criteo_wide_deep.yaml", overrides=overrides)
        pipeline.ingest()
        return pipeline


def prepared_of(pipeline: Pipeline) -> tuple[Context, PrepareManifest]:
    pipeline.prepare()
    context = Context(pipeline.config)
    return context, context.result_of(PrepareManifest)


def training_rate(pipeline: Pipeline) -> float:
    """Return a real launch's rows over its seconds, slow steps included. What precedes the first log is start-up."""
    started = time.time()
    pipeline.train(force=True)
    context = Context(pipeline.config)
    run = context.result_of(TrainManifest).best.mlflow_run

    def logged(name: str) -> list[Any]:
        return sorted(context.tracking.client.get_metric_history(run, f"train/{name}"), key=lambda point: point.step)

    rates = logged("rows_per_second")
    waiting = statistics.median(point.value for point in logged("data_wait_share")[1:])
    say(
        f"Start-up and {rates[0].step} steps took {rates[0].timestamp / 1000 - started:.0f} s. "
        f"Then {waiting:.1%} of the time was spent waiting for data."
    )
    step_counts = [later.step - earlier.step for earlier, later in pairwise(rates)]
    return statistics.harmonic_mean([point.value for point in rates[1:]], weights=step_counts)


def seconds_of_peer(bench: Bench, script: str, *inputs: str, environment: str | None = None) -> float:
    """Run a peer in a process of its own, which prints its seconds. By default it shares our environment."""
    output = bench.folder / script.removesuffix(".py")
    python = CHECKOUT / environment / "bin/python" if environment else sys.executable
    variables = os.environ | {"PYTHONPATH": os.pathsep.join(map(str, [CHECKOUT / ".venv-peers/shared", CHECKOUT]))}
    try:
        printed = subprocess.check_output(list(map(str, [python, _PEERS / script, output, *inputs])), env=variables)
    finally:
        shutil.rmtree(output, ignore_errors=True)
    return float(printed.splitlines()[-1])


@cache
def _digest(code: Path) -> str:
    files = sorted(code.rglob("*.py")) if code.is_dir() else [code]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files)).hexdigest()[:10]
