"""`Pipeline`, the Python interface to the stages."""

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from importlib.util import find_spec
from os import PathLike
from typing import Any

from pyspark.sql import DataFrame

from rec_spark import storage
from rec_spark.config import Config
from rec_spark.config.load import load_config, parse_config
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.inference_inputs import with_version
from rec_spark.errors import RecSparkError
from rec_spark.family import CanForecast, CanPlanSharding, CanRetrieve, CanRevise, CanScore, family_of
from rec_spark.installation import has_nvidia_driver, installed_versions, torchrec_fault
from rec_spark.lake.faults import short_spark_errors
from rec_spark.lake.frames import INPUT_POSITION, to_input_library, to_spark
from rec_spark.result import Result
from rec_spark.serving.rules import MaxPer, Rules
from rec_spark.serving.runtime import Runtime, check_top
from rec_spark.sources.destination import Destination, Partition, partition_text
from rec_spark.stages.clean import clean
from rec_spark.stages.evaluate import evaluate
from rec_spark.stages.ingest import ingest
from rec_spark.stages.outputs import Output, checked_output
from rec_spark.stages.prepare import prepare
from rec_spark.stages.promote import promote
from rec_spark.stages.report import is_random_split_of_timed_log
from rec_spark.stages.score import score, score_without_spark
from rec_spark.stages.train import check_callbacks, train
from rec_spark.terminal import say, warn
from rec_spark.workspace import layout
from rec_spark.workspace.context import Context
from rec_spark.workspace.locking import exclusive
from rec_spark.workspace.manifests import (
    EvaluateManifest,
    IngestManifest,
    PrepareManifest,
    RefitManifest,
    TrainManifest,
)
from rec_spark.workspace.model_copies import model_for_inference

Path = str | PathLike[str]
Rows = Any
"""A path, a table name, or a Spark, pandas or polars frame."""


class Pipeline:
    """Runs the stages of one config, on the active SparkSession or on a new local one.

    `score`, `recommend`, `similar`, `vectors` and `forecast` use the version with the pipeline's alias, or the MLflow
    URI `model`. They return a lazy Spark frame, or a pandas or polars frame if the input was one. With `output` they
    also write the result there. With `partition`, as `column=value` or a mapping, they replace only that partition.
    `overwrite` lets them replace a table or a file that rec_spark did not write.
    """

    def __init__(
        self,
        config: Config | Mapping[str, Any],
        *,
        source: Rows = None,
        verbose: bool = False,
        config_file: Path | None = None,
    ) -> None:
        """`source` replaces `data.source`. `verbose` shows the libraries' own logs, and examples in `evaluate`.

        `config_file` is the file that the config was read from. An output that would overwrite it is refused.
        """
        self._config_file = None if config_file is None else storage.absolute(str(config_file))
        self.config = config if isinstance(config, Config) else parse_config(config)
        self._context = Context(self.config, source=source, verbose=verbose)
        self._is_locked = False
        if isinstance(self.config, RecommenderConfig) and find_spec("torchrec") is None:
            # A job that only prepares or scores needs none, so this is no error yet.
            warn(str(torchrec_fault(installed_versions(), has_driver=has_nvidia_driver())))

    @classmethod
    def from_yaml(
        cls, path: Path, *, overrides: Mapping[str, Any] | None = None, source: Rows = None, verbose: bool = False
    ) -> "Pipeline":
        """Load a config file. `overrides` maps keys such as `train.epochs` to values."""
        return cls(load_config(path, overrides), source=source, verbose=verbose, config_file=path)

    def run(self, *, force: bool = False) -> Result:
        """Run every stage from ingest to register. Without `force`, a stage whose inputs are unchanged is skipped."""
        with self._locked():
            # Connect to MLflow now, so that a mistake in its settings is reported before the data is prepared.
            _ = self._context.tracking
            check_callbacks(self.config)
            for stage in (self.ingest, self.prepare, self.train, self.evaluate):
                stage(force=force)
            return self.register(force=force)

    def ingest(self, *, force: bool = False) -> None:
        """Read the sources into Delta tables."""
        with self._locked(), _stage("ingest"):
            ingest(self._context, force=force)

    def prepare(self, *, force: bool = False) -> None:
        """Split the rows, fit the features, and write the encoded table."""
        with self._locked(), _stage("prepare"):
            prepare(self._context, force=force)

    def train(self, *, force: bool = False) -> None:
        """Train, or resume an interrupted run, and export the best checkpoint."""
        with self._locked(), _stage("train"):
            train(self._context, force=force)

    def evaluate(self, *, force: bool = False) -> dict[str, float]:
        """Measure the exported model on the test split, and log the report."""
        with self._locked(), _stage("evaluate"):
            return evaluate(self._context, force=force).metrics

    def register(self, *, force: bool = False) -> Result:
        """Register the exported model, and move the alias.

        Afterwards MLflow's own functions use the same stores, unless the user has pointed them at others.
        """
        from rec_spark.stages.register import register

        context = self._context
        with self._locked(), _stage("register"):
            registered = register(context, force=force)
            evaluated = context.last_manifest(EvaluateManifest)
            if evaluated and evaluated.inputs != registered.inputs:
                # The last evaluation was of a different model.
                evaluated = None
            refitted = context.last_manifest(RefitManifest) if context.result_of(TrainManifest).refit else None
            turnover = (refitted or context.result_of(PrepareManifest)).turnover
            result = Result(
                model_uri=registered.model_uri,
                tracking_uri=storage.without_secrets(context.tracking.uri),
                run_id=registered.mlflow_run,
                metrics=evaluated.metrics if evaluated else {},
                metrics_split=evaluated.split if evaluated else None,
                metrics_before_refit=refitted is not None,
                random_split_of_timed_log=is_random_split_of_timed_log(context, evaluated.split if evaluated else None),
                omitted=evaluated.omitted if evaluated else {},
                intervals=evaluated.metric_intervals if evaluated else {},
                slices=evaluated.slices if evaluated else (),
                chosen=evaluated.chosen if evaluated else None,
                counts=context.result_of(PrepareManifest).counts,
                promoted=registered.promoted,
                reason=registered.reason,
                drift=context.result_of(PrepareManifest).drift,
                rejected=sum(source.rejected for source in context.result_of(IngestManifest).sources.values()),
                unmatched=context.result_of(IngestManifest).unmatched,
                ids_added={name: each.added for name, each in turnover.items()},
                ids_retired={name: each.retired for name, each in turnover.items()},
                importances=evaluated.importances if evaluated else {},
            )
            context.require_lock()
            result.write(context.path(layout.SUMMARY))
        context.tracking.make_default()
        return result

    def tune(self, *, force: bool = False) -> Result:
        """Search `tune.space`, write the best settings to `best.yaml`, and evaluate and register their model."""
        from rec_spark.stages.tune import check_space, tune

        check_space(self.config)
        with self._locked():
            self.ingest()
            self.prepare()
            with _stage("tune"):
                best = Pipeline(tune(self._context, force=force))
            # The best trial's pipeline shares this one's Spark session, MLflow stores and lock.
            best._context = self._context.with_config(best.config)
            best._is_locked = True
            best.train()
            best.evaluate()
            return best.register()

    def promote(self, version: int) -> None:
        """Move the alias to a version, bypassing the gate. This is also the way to roll back.

        If the version has ids that were forgotten since, the alias goes to a new version without them.
        """
        with self._locked(), _stage("promote"):
            promote(self._context, version)

    def refresh(self) -> str:
        """Ingest, and register the champion again with what it carries as of now. Return the new version's URI."""
        from rec_spark.stages.refresh import refresh

        family = family_of(self._context)
        if not isinstance(family, CanRevise):
            raise self._unsupported("be refreshed")
        with self._locked():
            self.ingest()
            with _stage("refresh"):
                version = refresh(self._context, family)
        self._context.tracking.make_default()
        return f"models:/{self._context.tracking.model_name}/{version}"

    def forget(self, rows: Rows, *, purge: bool = False, confirm: Callable[[list[str]], bool] | None = None) -> None:
        """Erase the ids in `rows`, whose columns are id columns, from the tables and from the served model.

        `purge` also deletes, for good, every earlier table version, run and registered version that holds them. If
        `confirm` is given, it first gets the list of those, and nothing changes unless it returns True.
        """
        from rec_spark.stages.erasure.forget import forget

        if not isinstance(family_of(self._context), CanRevise):
            raise self._unsupported("forget ids")
        self._context.other_paths += [rows] if isinstance(rows, str) else []
        with self._locked(), _stage("forget"):
            forget(self._context, self._to_spark(rows), purge=purge, confirm=confirm)

    def clean(self, *, keep: int = 3) -> None:
        """Delete old runs and table versions, except the last `keep` and those that a model with an alias needs."""
        with self._locked(), _stage("clean"):
            clean(self._context, keep=keep)

    def score(
        self,
        rows: Rows,
        output: Path | None = None,
        *,
        model: str | None = None,
        checkpoint: str | int | None = None,
        column: str = "score",
        group: str | None = None,
        top: int | None = None,
        partition: Partition = None,
        overwrite: bool = False,
        device: str = Runtime.device,
        batch_size: int = Runtime.batch_size,
        cache_share: float = Runtime.cache_share,
    ) -> Any:
        """Return `rows` with a score for each row.

        `checkpoint` selects `best`, `last` or a kept step instead of a registered model. With `group`, each row also
        gets its `rank` among the rows with the same value in that column, and `top` keeps only that many of each group.
        """
        context = self._context
        runtime = Runtime(device, batch_size, cache_share)
        family = family_of(context)
        if not isinstance(family, CanScore):
            raise self._unsupported("score")
        destination = self._destination(output, partition, {"--input": rows}, overwrite=overwrite)
        with _stage("score"), self._context.in_time_zone():
            bundle_and_version = model_for_inference(context, model, checkpoint)
            if destination is None and group is None and top is None:
                scored = score_without_spark(family, rows, bundle_and_version, runtime, name=column)
                if scored is not None:
                    return scored
            numbered = to_spark(context.spark, rows, numbered=True)
            scored = score(context, family, numbered, bundle_and_version, runtime, name=column, group=group, top=top)
            return self._deliver(scored, destination, rows)

    def recommend(
        self,
        output: Path | None = None,
        *,
        top: int = 10,
        queries: Rows = None,
        candidates: Rows = None,
        keep_seen: bool = False,
        index: str = "exact",
        where: str | None = None,
        max_per: MaxPer = None,
        model: str | None = None,
        partition: Partition = None,
        overwrite: bool = False,
        device: str = Runtime.device,
    ) -> Any:
        """Return the `top` items for each user.

        `queries` and `candidates` default to all users and all items. `index` is `exact` or `faiss`. `where` is a
        condition on `item.` and `query.` columns, and `max_per`, such as `{"brand": 2}`, caps the items of one group.
        """
        check_top(top)
        rules = Rules.of(where, max_per)
        family = family_of(self._context)
        if not isinstance(family, CanRetrieve):
            raise self._unsupported("recommend")
        destination = self._destination(
            output, partition, {"--queries": queries, "--candidates": candidates}, overwrite=overwrite
        )
        with _stage("recommend"), self._context.in_time_zone():
            bundle, version = model_for_inference(self._context, model)
            recommendations = family.recommend(
                bundle,
                Runtime(device),
                top=top,
                queries=self._to_spark(queries),
                candidates=self._to_spark(candidates),
                keep_seen=keep_seen,
                index=index,
                rules=rules,
            )
            return self._deliver(with_version(recommendations, version), destination, queries)

    def similar(
        self,
        output: Path | None = None,
        *,
        top: int = 10,
        items: Rows = None,
        candidates: Rows = None,
        model: str | None = None,
        partition: Partition = None,
        overwrite: bool = False,
        device: str = Runtime.device,
    ) -> Any:
        """Return the `top` nearest of the `candidates` for each of `items`. Both default to all items."""
        check_top(top)
        family = family_of(self._context)
        if not isinstance(family, CanRetrieve):
            raise self._unsupported("find similar items")
        destination = self._destination(
            output, partition, {"--items": items, "--candidates": candidates}, overwrite=overwrite
        )
        with _stage("similar"), self._context.in_time_zone():
            bundle, version = model_for_inference(self._context, model)
            nearest = family.similar(
                bundle, Runtime(device), top=top, items=self._to_spark(items), candidates=self._to_spark(candidates)
            )
            return self._deliver(with_version(nearest, version), destination, items)

    def vectors(
        self,
        side: str,
        output: Path | None = None,
        *,
        rows: Rows = None,
        model: str | None = None,
        overwrite: bool = False,
        device: str = Runtime.device,
    ) -> Any:
        """Return the id and `vector` of each of `rows`, or by default of every user or item.

        `side` is `query` or `candidate`. The dot product of a query vector and a candidate vector is the model's logit.
        """
        if side not in ("query", "candidate"):
            raise RecSparkError(f"The side is query or candidate, and not {side!r}.")
        family = family_of(self._context)
        if not isinstance(family, CanRetrieve):
            raise self._unsupported("give vectors")
        destination = self._destination(output, None, {"--input": rows}, overwrite=overwrite)
        with _stage("vectors"), self._context.in_time_zone():
            bundle, version = model_for_inference(self._context, model)
            compute_vectors = family.query_vectors if side == "query" else family.candidate_vectors
            vectors = compute_vectors(bundle, Runtime(device), self._to_spark(rows))
            return self._deliver(with_version(vectors, version), destination, rows)

    def forecast(
        self,
        history: Rows = None,
        output: Path | None = None,
        *,
        future: Rows = None,
        model: str | None = None,
        partition: Partition = None,
        overwrite: bool = False,
        device: str = Runtime.device,
    ) -> Any:
        """Forecast the next horizon of each series in `history`, or by default of each ingested series.

        `future` holds the series' future covariates.
        """
        family = family_of(self._context)
        if not isinstance(family, CanForecast):
            raise self._unsupported("forecast")
        destination = self._destination(
            output, partition, {"--input": history, "--future": future}, overwrite=overwrite
        )
        with _stage("forecast"):
            bundle, version = model_for_inference(self._context, model)
            with self._context.in_time_zone(family.time_zone(bundle)):
                forecasts = family.forecast(
                    bundle, Runtime(device), history=self._to_spark(history), future=self._to_spark(future)
                )
                return self._deliver(with_version(forecasts, version), destination, history)

    def plan(self, *, gpus: int, gpu_memory: float = 80, gpus_per_host: int = 8, host_memory: float = 1000) -> str:
        """Describe how the embedding tables would be sharded, or raise if they do not fit. Memory is in GB."""
        family = family_of(self._context)
        if not isinstance(family, CanPlanSharding):
            raise self._unsupported("be sharded")
        with _short_errors("planning"):
            return family.plan(gpus=gpus, gpu_memory=gpu_memory, gpus_per_host=gpus_per_host, host_memory=host_memory)

    def _unsupported(self, action: str) -> RecSparkError:
        return RecSparkError(f"{self.config.FAMILY_NAME}, as this config's model is, cannot {action}.")

    def _destination(
        self, output: Path | None, partition: Partition, inputs: Mapping[str, Rows], *, overwrite: bool
    ) -> Output | None:
        """Check the places that inference writes to: the pipeline's folder, and the output if there is one."""
        context = self._context
        context.other_paths += [path for path in (output, *inputs.values()) if isinstance(path, str)]
        with _short_errors("checking the output"):
            checked = None
            if output is not None:
                destination = Destination(str(output), partition_text(partition))
                checked = checked_output(
                    context, destination, inputs, config_file=self._config_file, overwrite=overwrite
                )
            layout.claim_folder(context.folder)
        return checked

    def _to_spark(self, rows: Rows) -> Any:
        return None if rows is None else to_spark(self._context.spark, rows)

    def _deliver(self, frame: DataFrame, destination: Output | None, input_rows: Rows) -> Any:
        """Write the frame if there is a destination, and return it as the same kind of frame as `input_rows`."""
        if destination:
            destination.write(frame.drop(INPUT_POSITION))
        return to_input_library(input_rows, self._context.with_zone_fixed(frame))

    @contextmanager
    def _locked(self) -> Iterator[None]:
        """Hold the lock on the pipeline's folder. It is reentrant, since `run` and `tune` call the other stages."""
        with ExitStack() as stack:
            if not self._is_locked:
                with _short_errors("taking the lock"):
                    layout.claim_folder(self._context.folder)
                    require_lock = stack.enter_context(exclusive(self._context.folder))
                stack.callback(setattr, self._context, "require_lock", self._context.require_lock)
                self._context.require_lock = require_lock
                self._is_locked = True
                stack.callback(setattr, self, "_is_locked", False)
                stack.enter_context(self._context.in_time_zone())
            self._context.require_lock()
            yield


@contextmanager
def _stage(name: str) -> Iterator[None]:
    say(name, style="bold cyan")
    started = time.perf_counter()
    with _short_errors(f"running {name}"):
        yield
    say(f"{name} took {time.perf_counter() - started:,.1f} s.\n", style="dim")


@contextmanager
def _short_errors(activity: str) -> Iterator[None]:
    """Turn errors from Spark, the file system and MLflow into a `RecSparkError` that names the activity."""
    try:
        with short_spark_errors(activity):
            yield
    except OSError as error:
        raise RecSparkError(f"A file could not be used while {activity}: {error}") from error
    except Exception as error:
        if "mlflow" in sys.modules and isinstance(error, sys.modules["mlflow"].MlflowException):
            raise RecSparkError(f"MLflow failed while {activity}: {error}") from error
        raise
