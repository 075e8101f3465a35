"""`Pipeline`, the Python interface to the stages."""

import re
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib.util import find_spec
from os import PathLike
from typing import Any

from pyspark.sql import DataFrame

from rec_spark import storage
from rec_spark.arms import checked_shares
from rec_spark.config import Config
from rec_spark.config.load import load_config, parse_config
from rec_spark.config.recommender import RecommenderConfig
from rec_spark.datasets.inference_inputs import with_version
from rec_spark.errors import RecSparkError
from rec_spark.family import (
    CanForecast,
    CanPlanSharding,
    CanRetrieve,
    CanRevise,
    CanScore,
    CanStream,
    ListRequest,
    family_of,
)
from rec_spark.installation import has_nvidia_driver, installed_versions, torchrec_fault
from rec_spark.lake.faults import short_spark_errors
from rec_spark.lake.frames import INPUT_POSITION, to_input_library, to_spark
from rec_spark.lake.workers import scratch_for_driver
from rec_spark.result import Result
from rec_spark.serving.list_requests import ListOptions
from rec_spark.serving.rules import Boosts, MaxPer, Pins, Rules
from rec_spark.serving.runtime import Runtime
from rec_spark.sources.destination import Destination, Partition, partition_text
from rec_spark.stages.arm_lists import lists_by_arm
from rec_spark.stages.clean import clean
from rec_spark.stages.evaluate import evaluate
from rec_spark.stages.ingest import ingest
from rec_spark.stages.outputs import Output, checked_output
from rec_spark.stages.prepare import prepare
from rec_spark.stages.promote import promote
from rec_spark.stages.report import is_random_split_of_timed_log
from rec_spark.stages.score import score, score_without_spark
from rec_spark.stages.stream import stream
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
_ACTIONS = {
    "recommend": "recommend",
    "similar": "find similar items",
    "complete": "complete baskets",
    "audience": "find audiences",
}
# The options that give a command's `ListRequest.queries` and `ListRequest.items`.
_INPUT_OPTIONS = {
    "recommend": ("--queries", "--candidates"),
    "similar": ("--items", "--candidates"),
    "complete": ("--input", "--candidates"),
    "audience": ("--queries", "--items"),
}


class Pipeline:
    """Runs the stages of one config, on the active SparkSession or on a new local one.

    Rows are given as a path, a table's name, or a Spark, pandas or polars frame. `score`, `recommend`, `similar`,
    `vectors` and `forecast` return a lazy Spark frame, which has no set order, or a pandas or polars frame if their
    input was one. Every fault of the config, the data or the environment raises `rec_spark.RecSparkError`.

    After `run`, `register`, `tune` and `refresh`, MLflow's own functions use the pipeline's stores, so that
    `mlflow.pyfunc.load_model(result.model_uri)` works. If you have pointed MLflow at other stores, it stays with yours:
    call `mlflow.set_tracking_uri` before you load the model. No other pipeline and no child process inherits the
    stores, and no other method changes MLflow's settings.
    """

    def __init__(
        self,
        config: Config | Mapping[str, Any],
        *,
        source: Rows = None,
        verbose: bool = False,
        config_file: Path | None = None,
        launcher: Callable[[str], object] | None = None,
    ) -> None:
        """Make a pipeline from a config's settings.

        Args:
            config: A mapping with the keys of a config file, or a parsed config.
            source: Rows that replace `data.source`.
            verbose: Whether to show the libraries' own logs, and examples in `evaluate`.
            config_file: The file that the config was read from. An output that would overwrite it is refused.
            launcher: A function that [starts the ranks](clusters.md#a-launcher-of-your-own) in place of rec_spark.
        """
        self._config_file = None if config_file is None else storage.absolute(str(config_file))
        self.config = config if isinstance(config, Config) else parse_config(config)
        self._context = Context(self.config, source=source, verbose=verbose)
        self._context.launcher = launcher
        self._is_locked = False
        if isinstance(self.config, RecommenderConfig) and find_spec("torchrec") is None:
            # A job that only prepares or scores needs none, so this is no error yet.
            warn(str(torchrec_fault(installed_versions(), has_driver=has_nvidia_driver())))

    @classmethod
    def from_yaml(
        cls,
        path: Path,
        *,
        overrides: Mapping[str, Any] | None = None,
        source: Rows = None,
        verbose: bool = False,
        launcher: Callable[[str], object] | None = None,
    ) -> "Pipeline":
        """Make a pipeline from a config file.

        Args:
            path: The YAML file.
            overrides: Values that replace the file's, by their paths, such as `{"train.epochs": 5}`.
            source: Rows that replace `data.source`.
            verbose: Whether to show the libraries' own logs, and examples in `evaluate`.
            launcher: A function that [starts the ranks](clusters.md#a-launcher-of-your-own) in place of rec_spark.

        Returns:
            The pipeline.
        """
        return cls(load_config(path, overrides), source=source, verbose=verbose, config_file=path, launcher=launcher)

    def run(self, *, force: bool = False) -> Result:
        """Run every stage from `ingest` to `register`. A stage whose inputs and settings are unchanged is skipped.

        Args:
            force: Whether to run even if nothing has changed. Training then does not resume.

        Returns:
            The new version's `Result`.
        """
        with self._locked():
            # Connect to MLflow now, so that a mistake in its settings is reported before the data is prepared.
            _ = self._context.tracking
            check_callbacks(self.config)
            for stage in (self.ingest, self.prepare, self.train, self.evaluate):
                stage(force=force)
            return self.register(force=force)

    def ingest(self, *, force: bool = False) -> None:
        """Read the sources into Delta tables.

        Args:
            force: Whether to run even if nothing has changed. Training then does not resume.
        """
        with self._locked(), self._stage("ingest"):
            ingest(self._context, force=force)

    def prepare(self, *, force: bool = False) -> None:
        """Split the rows, fit the features, and write the encoded table.

        Args:
            force: Whether to run even if nothing has changed. Training then does not resume.
        """
        with self._locked(), self._stage("prepare"):
            prepare(self._context, force=force)

    def train(self, *, force: bool = False) -> None:
        """Train, or resume an interrupted run, and export the best checkpoint. With `train.refit`, also refit it.

        Args:
            force: Whether to run even if nothing has changed. Training then does not resume.
        """
        with self._locked(), self._stage("train"):
            train(self._context, force=force)

    def evaluate(self, *, force: bool = False) -> dict[str, float]:
        """Measure the exported model on the held-out rows, and write the report.

        Args:
            force: Whether to run even if nothing has changed. Training then does not resume.

        Returns:
            The model's metrics and, with prefixes such as `baseline_`, those of the baselines.
        """
        with self._locked(), self._stage("evaluate"):
            return evaluate(self._context, force=force).metrics

    def register(self, *, force: bool = False) -> Result:
        """Register the exported model, and give it the alias if it passes the gate.

        Args:
            force: Whether to run even if nothing has changed. Training then does not resume.

        Returns:
            The new version's `Result`.
        """
        from rec_spark.stages.register import register

        context = self._context
        with self._locked(), self._stage("register"):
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
                counts=context.result_of(PrepareManifest).series_tally,
                members=leaderboard.standings if (leaderboard := context.result_of(TrainManifest).leaderboard) else (),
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
        """Search `tune.space`, write the best settings to `best.yaml`, and evaluate and register their model.

        Args:
            force: Whether to start a new study, in place of continuing the last one.

        Returns:
            The new version's `Result`.
        """
        from rec_spark.stages.tune import check_space, tune

        check_space(self.config)
        with self._locked():
            self.ingest()
            self.prepare()
            with self._stage("tune"):
                best = Pipeline(tune(self._context, force=force))
            # The best trial's pipeline shares this one's Spark session, MLflow stores and lock.
            best._context = self._context.with_config(best.config)
            best._is_locked = True
            best.train()
            best.evaluate()
            return best.register()

    def promote(self, version: int) -> None:
        """Move the alias to a version, bypassing the gate. This is also the way to roll back.

        Args:
            version: The version's number. If it has ids that were forgotten since, the alias goes to a new version
                without them.
        """
        with self._locked(), self._stage("promote"):
            promote(self._context, version)

    def refresh(self) -> str:
        """Ingest, and register the champion again with what it carries as of now.

        Returns:
            The new version's URI.
        """
        from rec_spark.stages.refresh import refresh

        family = family_of(self._context)
        if not isinstance(family, CanRevise):
            raise self._unsupported("be refreshed")
        with self._locked():
            self.ingest()
            with self._stage("refresh"):
                version = refresh(self._context, family)
        self._context.tracking.make_default()
        return f"models:/{self._context.tracking.model_name}/{version}"

    def stream(self, *, once: bool = False, output: Path | None = None, top: int = 10, overwrite: bool = False) -> None:
        """Follow the source, and keep the past that a model with `serving.live` reads up to date.

        Args:
            once: Whether to take in what is there and return. Otherwise it triggers every `serving.every`, for good.
            output: A Delta path or a catalog table, into which the lists of the users who had events are merged.
            top: The length of those lists.
            overwrite: Whether `output` may replace a table that rec_spark did not write.
        """
        context, family = self._context, family_of(self._context)
        if not isinstance(family, CanStream):
            raise self._unsupported("follow a stream")
        context.other_paths += [str(output)] if output else []
        with self._stage("stream"), context.in_time_zone():
            layout.claim_folder(context.folder)
            name = None if output is None else str(output)
            stream(context, family, once=once, output=name, top=top, overwrite=overwrite, config_file=self._config_file)

    def outcomes(
        self,
        lists: Rows,
        output: Path | None = None,
        *,
        within: str = "7d",
        value: str | None = None,
        arms: Mapping[str | int, float] | str | None = None,
        lift: float = 0.05,
        overwrite: bool = False,
    ) -> Any:
        """Ingest, and report what each arm's users did after they were given their lists.

        Args:
            lists: What `recommend` wrote, on one day or on many.
            output: A Delta path, a catalog table or a `.csv` file, to which the result is also written.
            within: How long after `listed_at` an event counts.
            value: The events' column to add up for each user, such as a price. The default is `label.weight`.
            arms: The arms' shares, if the lists do not record them. The first arm is the one to compare with.
            lift: The lift for which to say how many users would be needed.
            overwrite: Whether `output` may replace a table or a file that rec_spark did not write.

        Returns:
            A row for each arm: `arm`, `users`, `rate`, `lift`, `lift_low`, `lift_high`, and
            [more](experiments.md#the-figures).
        """
        from rec_spark.stages.outcomes.report import outcomes

        if not isinstance(self.config, RecommenderConfig):
            raise self._unsupported("have outcomes")
        if not re.fullmatch(r"[1-9]\d* ?[smhdw]", str(within)) or not lift > 0:
            raise RecSparkError(
                f"`within` is a duration such as 7d, and `lift` is above 0. They are {within!r} and {lift}."
            )
        destination = self._destination(output, None, {"--lists": lists}, overwrite=overwrite)
        self.ingest()
        with self._stage("outcomes"), self._context.in_time_zone():
            if not self._context.config.time_column:
                raise RecSparkError("`outcomes` needs the events' times. Name their column in data.time.")
            figures = outcomes(
                self._context, self._to_spark(lists), within=within, value=value, arms=arms, wanted_lift=lift
            )
            return self._deliver(figures, destination, lists)

    def forget(self, rows: Rows, *, purge: bool = False, confirm: Callable[[list[str]], bool] | None = None) -> None:
        """Erase ids from the pipeline's tables and from the served model.

        Args:
            rows: The ids. Every column must be one of the config's id columns.
            purge: Whether to also delete, for good, every earlier table version, run and registered version that holds
                them.
            confirm: With `purge`, a function that first gets the list of those. Nothing changes unless it returns True.
        """
        from rec_spark.stages.erasure.forget import forget

        if not isinstance(family_of(self._context), CanRevise):
            raise self._unsupported("forget ids")
        self._context.other_paths += [rows] if isinstance(rows, str) else []
        with self._locked(), self._stage("forget"):
            forget(self._context, self._to_spark(rows), purge=purge, confirm=confirm)

    def clean(self, *, keep: int = 3) -> None:
        """Delete old runs and table versions, except those that a model with an alias needs.

        Args:
            keep: The number of finished runs, and of each table's versions, to keep.
        """
        with self._locked(), self._stage("clean"):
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
        """Score each row. If the rows have the config's time column, each sees only the events before its time.

        Args:
            rows: The rows to score. A feature that they lack comes from `data.joins`.
            output: A Delta path, a catalog table or a `.csv` file, to which the result is also written.
            model: An alias, a version's number or an MLflow URI. The default is the version with the pipeline's alias.
            checkpoint: `best`, `last` or a kept step, in place of a registered model.
            column: The name of the score's column.
            group: A column. Each row also gets its `rank` among the rows with the same value in it.
            top: With `group`, the number of rows to keep of each group.
            partition: A column and a value, as `"day=2025-01-31"` or `{"day": "2025-01-31"}`. The column is added, and
                only the output's rows with that value are replaced.
            overwrite: Whether `output` may replace a table or a file that rec_spark did not write.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.
            batch_size: The number of rows in one forward pass.
            cache_share: On a GPU, the share of each embedding table's rows that is kept on the device.

        Returns:
            The input's columns, the score and `model_version`. A pandas or polars frame keeps its order and its index.
        """
        context = self._context
        runtime = Runtime(device, batch_size, cache_share)
        family = family_of(context)
        if not isinstance(family, CanScore):
            raise self._unsupported("score")
        destination = self._destination(output, partition, {"--input": rows}, overwrite=overwrite)
        with self._stage("score"), self._context.in_time_zone():
            bundle_and_version = model_for_inference(context, model, checkpoint)
            ingested = context.last_manifest(IngestManifest)
            if destination is None and group is None and top is None and not (ingested and ingested.list_column):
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
        boost: Boosts = None,
        pin: Pins = None,
        reasons: bool = False,
        arms: Mapping[str | int, float] | str | None = None,
        model: str | None = None,
        partition: Partition = None,
        overwrite: bool = False,
        device: str = Runtime.device,
    ) -> Any:
        """List the best items for each user.

        Args:
            output: A Delta path, a catalog table or a `.csv` file, to which the result is also written.
            top: The length of each list.
            queries: The users, who may bring their own `seen`, `events` and history. The default is all ingested users.
            candidates: The items to choose from. The default is the model's catalogue.
            keep_seen: Whether a list may have items that its user has had.
            index: `exact`, or `faiss` for an approximate search.
            where: A condition on `item.` and `query.` columns, which every listed item must meet.
            max_per: The most items of one group in a list, such as `{"brand": 2}`.
            boost: Factors that multiply an item's odds where a condition holds, such as `{"item.margin > 0.3": 2}`.
            pin: Items with fixed places, such as `{"85123A": 1}`. A pin breaks no condition and no cap.
            reasons: Whether to add `reason` and `reason_item`.
            arms: Shares of the users by alias, version or `none`, such as `{"champion": 0.9, "challenger": 0.1}`. It
                replaces `model`, and adds `arm` and `listed_at`.
            model: An alias, a version's number or an MLflow URI. The default is the version with the pipeline's alias.
            partition: A column and a value, as `"day=2025-01-31"` or `{"day": "2025-01-31"}`. The column is added, and
                only the output's rows with that value are replaced.
            overwrite: Whether `output` may replace a table or a file that rec_spark did not write.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.

        Returns:
            The query's id, the item's, `rank` from 1, `score` and `model_version`.
        """
        options = ListOptions(top, Rules.of(where, max_per, boost, pin, top=top), keep_seen, reasons)
        request = ListRequest(options, queries, candidates, index, Runtime(device))
        if arms is None:
            return self._lists("recommend", request, output, model, partition, overwrite=overwrite)
        if model is not None:
            raise RecSparkError("Give a model or arms, and not both.")
        return self._lists("recommend", request, output, checked_shares(arms), partition, overwrite=overwrite)

    def similar(
        self,
        output: Path | None = None,
        *,
        top: int = 10,
        items: Rows = None,
        candidates: Rows = None,
        where: str | None = None,
        max_per: MaxPer = None,
        boost: Boosts = None,
        pin: Pins = None,
        model: str | None = None,
        partition: Partition = None,
        overwrite: bool = False,
        device: str = Runtime.device,
    ) -> Any:
        """List the nearest items for each item.

        Args:
            output: A Delta path, a catalog table or a `.csv` file, to which the result is also written.
            top: The length of each list.
            items: The items that get a list. The default is all items.
            candidates: The items to choose from. The default is all items.
            where: A condition on `item.` and `query.` columns, which every listed item must meet.
            max_per: The most items of one group in a list, such as `{"brand": 2}`.
            boost: As for `recommend`.
            pin: As for `recommend`.
            model: An alias, a version's number or an MLflow URI. The default is the version with the pipeline's alias.
            partition: A column and a value, as `"day=2025-01-31"` or `{"day": "2025-01-31"}`. The column is added, and
                only the output's rows with that value are replaced.
            overwrite: Whether `output` may replace a table or a file that rec_spark did not write.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.

        Returns:
            The item's id, `similar_<id>`, `rank`, `score` and `model_version`.
        """
        options = ListOptions(top, Rules.of(where, max_per, boost, pin, top=top))
        request = ListRequest(options, items, candidates, runtime=Runtime(device))
        return self._lists("similar", request, output, model, partition, overwrite=overwrite)

    def complete(
        self,
        rows: Rows,
        output: Path | None = None,
        *,
        top: int = 10,
        candidates: Rows = None,
        where: str | None = None,
        max_per: MaxPer = None,
        boost: Boosts = None,
        pin: Pins = None,
        reasons: bool = False,
        model: str | None = None,
        partition: Partition = None,
        overwrite: bool = False,
        device: str = Runtime.device,
    ) -> Any:
        """List the items that go with each basket. The config needs `data.basket`.

        Args:
            rows: A row for each basket's id and item. If they have the user too, that user's past counts.
            output: A Delta path, a catalog table or a `.csv` file, to which the result is also written.
            top: The length of each list.
            candidates: The items to choose from. The default is all items.
            where: A condition on `item.` and `query.` columns, which every listed item must meet.
            max_per: The most items of one group in a list, such as `{"brand": 2}`.
            boost: As for `recommend`.
            pin: As for `recommend`.
            reasons: Whether to add `reason` and `reason_item`.
            model: An alias, a version's number or an MLflow URI. The default is the version with the pipeline's alias.
            partition: As for `recommend`.
            overwrite: Whether `output` may replace a table or a file that rec_spark did not write.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.

        Returns:
            The basket's id, another item, `rank`, `score` and `model_version`.
        """
        options = ListOptions(top, Rules.of(where, max_per, boost, pin, top=top), reasons=reasons)
        request = ListRequest(options, rows, candidates, runtime=Runtime(device))
        return self._lists("complete", request, output, model, partition, overwrite=overwrite)

    def audience(
        self,
        items: Rows,
        output: Path | None = None,
        *,
        top: int = 10,
        queries: Rows = None,
        new_buyers: bool = False,
        where: str | None = None,
        model: str | None = None,
        partition: Partition = None,
        overwrite: bool = False,
        device: str = Runtime.device,
    ) -> Any:
        """List the users who are most likely to take each item.

        Args:
            items: The items that get a list.
            output: A Delta path, a catalog table or a `.csv` file, to which the result is also written.
            top: The length of each list.
            queries: The users to choose from. The default is all ingested users.
            new_buyers: Whether to leave out those who have had the item. Without `data.repeats`, they always are.
            where: A condition on `query.` and `item.` columns, which every listed user must meet.
            model: An alias, a version's number or an MLflow URI. The default is the version with the pipeline's alias.
            partition: As for `recommend`.
            overwrite: Whether `output` may replace a table or a file that rec_spark did not write.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.

        Returns:
            The item's id, the user's, `rank`, `score` and `model_version`. Scores can be compared between users.
        """
        options = ListOptions(top, Rules.of(where, None), keep_seen=self.config.data.repeats and not new_buyers)
        request = ListRequest(options, queries, items, runtime=Runtime(device))
        return self._lists("audience", request, output, model, partition, overwrite=overwrite)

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
        """Compute a retriever's vectors. The dot product of a query's and a candidate's is the model's logit.

        Args:
            side: `query` or `candidate`.
            output: A Delta path, a catalog table or a `.csv` file, to which the result is also written.
            rows: The users or the items. The default is all of them.
            model: An alias, a version's number or an MLflow URI. The default is the version with the pipeline's alias.
            overwrite: Whether `output` may replace a table or a file that rec_spark did not write.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.

        Returns:
            The id, `vector` and `model_version`.
        """
        if side not in ("query", "candidate"):
            raise RecSparkError(f"The side is query or candidate, and not {side!r}.")
        family = family_of(self._context)
        if not isinstance(family, CanRetrieve):
            raise self._unsupported("give vectors")
        destination = self._destination(output, None, {"--input": rows}, overwrite=overwrite)
        with self._stage("vectors"), self._context.in_time_zone():
            bundle, version = model_for_inference(self._context, model)
            vectors = family.vectors(bundle, side, self._to_spark(rows), Runtime(device))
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
        """Forecast the next horizon of each series.

        Args:
            history: The series. The default is the ingested ones.
            output: A Delta path, a catalog table or a `.csv` file, to which the result is also written.
            future: The future covariates, in place of the history's own future rows.
            model: An alias, a version's number or an MLflow URI. The default is the version with the pipeline's alias.
            partition: A column and a value, as `"day=2025-01-31"` or `{"day": "2025-01-31"}`. The column is added, and
                only the output's rows with that value are replaced.
            overwrite: Whether `output` may replace a table or a file that rec_spark did not write.
            device: `auto`, `cpu`, `cuda` or `cuda:N`.

        Returns:
            The series' id, the time, `forecast`, a column for each quantile and each model, and `model_version`.
        """
        family = family_of(self._context)
        if not isinstance(family, CanForecast):
            raise self._unsupported("forecast")
        destination = self._destination(
            output, partition, {"--input": history, "--future": future}, overwrite=overwrite
        )
        with self._stage("forecast"):
            bundle, version = model_for_inference(self._context, model)
            with self._context.in_time_zone(family.time_zone(bundle)):
                forecasts = family.forecast(
                    bundle, Runtime(device), history=self._to_spark(history), future=self._to_spark(future)
                )
                return self._deliver(with_version(forecasts, version), destination, history)

    def plan(self, *, gpus: int, gpu_memory: float = 80, gpus_per_host: int = 8, host_memory: float = 1000) -> str:
        """Plan the sharding of the embedding tables with no GPU, and raise if they do not fit.

        Args:
            gpus: The number of GPUs in all.
            gpu_memory: Each GPU's memory, in GB.
            gpus_per_host: The number of GPUs in a host.
            host_memory: Each host's memory, in GB.

        Returns:
            A description of where each table would go.
        """
        family = family_of(self._context)
        if not isinstance(family, CanPlanSharding):
            raise self._unsupported("be sharded")
        with _short_errors("planning"):
            return family.plan(gpus=gpus, gpu_memory=gpu_memory, gpus_per_host=gpus_per_host, host_memory=host_memory)

    def _lists(
        self,
        command: str,
        request: ListRequest,
        output: Path | None,
        model: str | Mapping[str, float] | None,
        partition: Partition,
        *,
        overwrite: bool,
    ) -> Any:
        """Run one of the commands that make lists, with one model or with the shares of several."""
        context, family = self._context, family_of(self._context)
        if not isinstance(family, CanRetrieve):
            raise self._unsupported(_ACTIONS[command])
        inputs = dict(zip(_INPUT_OPTIONS[command], (request.queries, request.items), strict=True))
        destination = self._destination(output, partition, inputs, overwrite=overwrite)
        given = request.items if command == "audience" else request.queries
        with self._stage(command), context.in_time_zone():
            if isinstance(model, Mapping):
                return self._deliver(lists_by_arm(context, family, self._in_spark(request), model), destination, given)
            bundle, version = model_for_inference(context, model)
            lists = getattr(family, command)(bundle, self._in_spark(request))
            return self._deliver(with_version(lists, version), destination, given)

    def _in_spark(self, request: ListRequest) -> ListRequest:
        return replace(request, queries=self._to_spark(request.queries), items=self._to_spark(request.items))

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
    def _stage(self, name: str) -> Iterator[None]:
        say(name, style="bold cyan")
        started = time.perf_counter()
        with _short_errors(f"running {name}"), scratch_for_driver(self._context.new_scratch):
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
