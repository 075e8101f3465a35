"""`Pipeline`, the Python interface to the stages."""

import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from os import PathLike
from typing import Any

from pyspark.sql import DataFrame

from rec_spark import storage
from rec_spark.config import Config
from rec_spark.config.load import load_config, parse_config
from rec_spark.errors import RecSparkError
from rec_spark.lake.faults import short_spark_errors
from rec_spark.lake.output import check_destination, write_output
from rec_spark.records import Document
from rec_spark.serving.runtime import Runtime
from rec_spark.stages.context import Context
from rec_spark.stages.evaluate import evaluate
from rec_spark.stages.ingest import ingest
from rec_spark.stages.manifests import Evaluated
from rec_spark.stages.plan import plan
from rec_spark.stages.prepare import prepare
from rec_spark.stages.score import score
from rec_spark.stages.served import checkpoint_bundle, registered_bundle
from rec_spark.stages.train import train
from rec_spark.terminal import say


class Result(Document):
    """What a run produced. It is also the file `summary.json`."""

    model_uri: str
    """The registered version, for `mlflow.pyfunc.load_model`."""
    tracking_uri: str
    run_id: str
    metrics: dict[str, float]
    """The model's, and with the prefix `baseline_` the trivial baseline's."""
    metrics_split: str | None
    """`test`, or `validation` where there are no test rows."""


class Pipeline:
    """One config's stages. They use the active SparkSession, or start a local one."""

    def __init__(
        self, config: Config | Mapping[str, Any], *, source: DataFrame | None = None, verbose: bool = False
    ) -> None:
        """`source` takes the place of `data.source`. `verbose` shows the libraries' own logs."""
        self.config = config if isinstance(config, Config) else parse_config(config)
        self._context = Context(self.config, source=source, verbose=verbose)

    @classmethod
    def from_yaml(
        cls,
        path: str | PathLike[str],
        *,
        overrides: Mapping[str, Any] | None = None,
        source: DataFrame | None = None,
        verbose: bool = False,
    ) -> "Pipeline":
        """`overrides` maps keys such as `train.epochs` to values."""
        return cls(load_config(path, overrides), source=source, verbose=verbose)

    def run(self, *, force: bool = False) -> Result:
        """Every stage, from the source to the registry. Without `force`, one whose inputs are unchanged is skipped."""
        # A mistake in the `mlflow` section should not wait for the data to be prepared.
        _ = self._context.tracking
        for stage in (self.ingest, self.prepare, self.train, self.evaluate):
            stage(force=force)
        return self.register(force=force)

    def ingest(self, *, force: bool = False) -> None:
        """Read the sources into Delta tables."""
        with _stage("ingest"):
            ingest(self._context, force=force)

    def prepare(self, *, force: bool = False) -> None:
        """Split the rows, fit the features, and write the encoded table."""
        with _stage("prepare"):
            prepare(self._context, force=force)

    def train(self, *, force: bool = False) -> None:
        """Train, or resume an interrupted run, and export the best checkpoint."""
        with _stage("train"):
            train(self._context, force=force)

    def evaluate(self, *, force: bool = False) -> dict[str, float]:
        """Measure the exported model on the test split."""
        with _stage("evaluate"):
            return evaluate(self._context, force=force).metrics

    def register(self, *, force: bool = False) -> Result:
        """Register the exported model and move the alias. Afterwards MLflow's own functions use the same stores."""
        from rec_spark.stages.register import register

        with _stage("register"):
            registered = register(self._context, force=force)
        evaluated = self._context.last(Evaluated)
        if evaluated and evaluated.inputs != registered.inputs:
            evaluated = None
        result = Result(
            model_uri=registered.model_uri,
            tracking_uri=storage.without_secrets(self._context.tracking.uri),
            run_id=registered.mlflow_run,
            metrics=evaluated.metrics if evaluated else {},
            metrics_split=evaluated.split if evaluated else None,
        )
        result.write(self._context.path("summary.json"))
        return result

    def score(
        self,
        rows: "str | PathLike[str] | DataFrame",
        output: str | PathLike[str] | None = None,
        *,
        model: str | None = None,
        checkpoint: str | int | None = None,
        column: str = "score",
        device: str = Runtime.device,
        batch_size: int = Runtime.batch_size,
        cache_share: float = Runtime.cache_share,
    ) -> DataFrame:
        """`rows` with each one's score, as a lazy frame. With `output`, it is also written there.

        The model is the version with the pipeline's alias, the one at the MLflow URI `model`, or a kept `checkpoint`.
        """
        runtime, context = Runtime(device, batch_size, cache_share), self._context
        if model and checkpoint is not None:
            raise RecSparkError("Give a model or a checkpoint to score with, and not both.")
        if output is not None:
            check_destination(str(output))
        context.other_paths += [path for path in (rows, output) if isinstance(path, str)]
        with _stage("score"):
            bundle = registered_bundle(context, model) if checkpoint is None else checkpoint_bundle(context, checkpoint)
            scored = score(context, str(rows) if isinstance(rows, PathLike) else rows, bundle, runtime, name=column)
            if output is not None:
                write_output(scored, str(output), scratch=context.path("scratch"))
                say(f"The scores are in {output}.")
        return scored

    def plan(self, *, gpus: int, gpu_memory: float = 80, gpus_per_host: int = 8, host_memory: float = 1000) -> str:
        """Where each table would go on these GPUs, whose memory is in GB. It raises if the tables do not fit."""
        return plan(
            self._context, gpus=gpus, gpu_memory=gpu_memory, gpus_per_host=gpus_per_host, host_memory=host_memory
        )


@contextmanager
def _stage(name: str) -> Iterator[None]:
    say(name, style="bold cyan")
    started = time.perf_counter()
    try:
        with short_spark_errors(f"running {name}"):
            yield
    except OSError as error:
        raise RecSparkError(f"{name} could not use a file: {error}") from error
    except Exception as error:
        if "mlflow" in sys.modules and isinstance(error, sys.modules["mlflow"].MlflowException):
            raise RecSparkError(f"MLflow failed while running {name}: {error}") from error
        raise
    say(f"{name} took {time.perf_counter() - started:,.1f} s.\n", style="dim")
