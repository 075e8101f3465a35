"""`rec-spark doctor --train`: the whole pipeline on a tiny model, through the real launcher and on every GPU."""

import platform
import tempfile
import time
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import pyspark

import rec_spark
from rec_spark import storage
from rec_spark.config.load import parse_config
from rec_spark.doctor.checks import check_gpus, check_torchrec, report_line
from rec_spark.doctor.reference import difference_from_plain_pytorch
from rec_spark.errors import RecSparkError, listing, redacted
from rec_spark.installation import Finding, installed_versions
from rec_spark.lake.executors import probe_executors, require_shared
from rec_spark.lake.faults import short_spark_errors
from rec_spark.lake.session import get_session, is_connect, is_local
from rec_spark.lake.settings import setting
from rec_spark.pipeline import Pipeline
from rec_spark.stages.placement import place_ranks, task_slots
from rec_spark.synthetic.ratings import generate_ratings
from rec_spark.workspace.context import Context
from rec_spark.workspace.manifests import RegisterManifest, TrainManifest, new_id
from rec_spark.workspace.tracking import ambient_uri

_NAME = "rec_spark_doctor"
_BATCH_SIZE = 64
_STEPS_BETWEEN_CHECKPOINTS = 8
# TF32 rounds each product to about a thousandth. A rank's rows that went missing would change far more.
_MAX_WEIGHT_DIFFERENCE = 0.02
_MAX_SCORE_DIFFERENCE = 1e-4
_SHOWN_SETTINGS = (
    "spark.master",
    "spark.submit.deployMode",
    "spark.executor.instances",
    "spark.executor.cores",
    "spark.executor.resource.gpu.amount",
    "spark.task.resource.gpu.amount",
    "spark.databricks.clusterUsageTags.sparkVersion",
)
_REPORT_IT = "report this as a bug, with this report"


def run_self_test(workspace: str | None, overrides: Mapping[str, Any], *, verbose: bool = False) -> None:
    """Run the steps until one fails, and print a report. Only a failed test leaves its files behind."""
    with tempfile.TemporaryDirectory() as driver_folder:
        self_test = _SelfTest(workspace, overrides, driver_folder=driver_folder, verbose=verbose)
        steps: dict[str, Callable[[], Finding]] = {
            "Spark": self_test.start_spark,
            "Hosts": self_test.check_hosts,
            "Tables": self_test.prepare,
            "Training": self_test.train,
            "Weights": self_test.compare_weights,
            "Registry": self_test.register,
            "Scores": self_test.compare_scores,
        }
        lines = [
            f"Python {platform.python_version()}, {platform.platform()}",
            _versions({"pyspark": pyspark.__version__, **installed_versions()}),
        ]
        failed_step = None
        for name, step in steps.items():
            started = time.perf_counter()
            try:
                with short_spark_errors(f"checking {name.lower()}"):
                    finding = step()
            except RecSparkError as error:
                finding = Finding(str(error), "follow that advice, or add --verbose to see more")
            lines.append(report_line(f"{name} ({time.perf_counter() - started:.0f} s)", finding))
            if finding.remedy:
                failed_step = name
                break
        print(redacted("\n".join(["```", *lines, "```"])), flush=True)
        if failed_step:
            raise RecSparkError(f"The self-test failed at {failed_step}.")
        self_test.clean_up()


class _SelfTest:
    def __init__(
        self, workspace: str | None, overrides: Mapping[str, Any], *, driver_folder: str, verbose: bool
    ) -> None:
        self._has_workspace = workspace is not None
        self._workspace = storage.join(storage.absolute(workspace or tempfile.gettempdir()), f"{_NAME}-{new_id()}")
        self._overrides = overrides
        self._driver_folder = driver_folder
        self._verbose = verbose

    def start_spark(self) -> Finding:
        spark = self._spark = get_session(verbose=self._verbose, paths=[self._workspace])
        if not (self._has_workspace or is_local(spark)):
            return Finding("this is a cluster", "name a folder that every host shares, with --workspace")
        settings = [f"{key}={value}" for key in _SHOWN_SETTINGS if (value := setting(spark, key))]
        return Finding(f"{spark.version}, {', '.join(settings)}")

    def check_hosts(self) -> Finding:
        """Check that every executor reaches the workspace, and that the hosts of the ranks have a matched TorchRec."""
        spark = self._spark
        train = parse_config(self._settings(), self._overrides).train
        self._placement = place_ranks(spark, train)
        slots = None if is_connect(spark) else task_slots(spark, None)
        if train.processes is None and not self._placement.on_gpu:
            # Without GPUs, two ranks still have to shard the tables and talk.
            processes = 2 if self._placement.on_driver else min(slots or 1, 2)
            self._placement = place_ranks(spark, train.model_copy(update={"processes": processes}))
        reports = probe_executors(spark, self._workspace, slots=slots)
        require_shared(self._workspace, reports)
        if self._placement.on_driver and self._placement.on_gpu:
            for finding in (check_torchrec(), check_gpus()):
                if finding.remedy:
                    return finding
        for report in reports:
            if report.versions.get("rec-spark", rec_spark.__version__) != rec_spark.__version__:
                return Finding(f"{report.host} has {_versions(report.versions)}", "install one wheel on every host")
        hosts = sorted({report.host for report in reports})
        versions = "; ".join(sorted({_versions(report.versions) for report in reports}))
        return Finding(
            f"{len(reports)} tasks on {listing(hosts, most=5)} read and wrote the workspace, with {versions}"
        )

    def prepare(self) -> Finding:
        ranks = self._placement.processes
        # The training split then has more than the steps need, so they all lie in its first epoch.
        ratings = generate_ratings(3 * _STEPS_BETWEEN_CHECKPOINTS * _BATCH_SIZE * ranks, users=200, items=100)
        self._ratings = ratings.assign(hour=ratings["timestamp"] // 3600 % 24).drop(columns="timestamp")
        sharding = {"userId": "column_wise", "movieId": "table_wise"}
        if self._placement.on_gpu:
            sharding |= {"movieId": "row_wise", "hour": "host_memory"}
        placement = {"train.processes": ranks, "train.sharding": sharding}
        config = parse_config(self._settings(), {**placement, **self._overrides})
        self._pipeline = Pipeline(config, source=self._ratings, verbose=self._verbose)
        self._context = Context(config, verbose=self._verbose)
        # A mistake in MLflow's settings is reported before the training.
        _ = self._context.tracking
        self._pipeline.ingest()
        self._pipeline.prepare()
        return Finding(f"wrote {len(ratings):,} generated rows to Delta tables in {self._workspace}")

    def train(self) -> Finding:
        self._pipeline.train()
        self._run = self._context.result_of(TrainManifest).best
        sharding = self._context.config.train.sharding
        kinds = sorted(set(sharding.values())) if isinstance(sharding, dict) else [sharding]
        return Finding(f"{self._run.outcome.steps} steps with {self._placement}, sharded {listing(kinds)}")

    def compare_weights(self) -> Finding:
        difference = difference_from_plain_pytorch(
            self._context.path(self._run.run),
            ranks=self._placement.processes,
            first_step=_STEPS_BETWEEN_CHECKPOINTS,
            last_step=2 * _STEPS_BETWEEN_CHECKPOINTS,
        )
        text = f"their updates differ from plain PyTorch's on one CPU by at most {difference:.1e} of their size"
        if difference <= _MAX_WEIGHT_DIFFERENCE:
            return Finding(text)
        return Finding(text, f"try again with --set train.overlap=false, and {_REPORT_IT}")

    def register(self) -> Finding:
        self._model_uri = self._pipeline.register().model_uri
        return Finding(f"{self._model_uri} in {self._context.tracking.registry_uri}")

    def compare_scores(self) -> Finding:
        import mlflow

        rows = self._ratings.drop(columns="rating").head(500)
        on_spark = self._pipeline.score(rows, model=self._model_uri)["score"]
        with self._context.tracking.as_default():
            on_driver = mlflow.pyfunc.load_model(self._model_uri, model_config={"device": "cpu"}).predict(rows)
        difference = float(np.abs(on_spark.to_numpy() - np.asarray(on_driver)).max())
        text = f"Spark's differ from the registered model's on the driver's CPU by at most {difference:.1e}"
        return Finding(text, None if difference <= _MAX_SCORE_DIFFERENCE else _REPORT_IT)

    def clean_up(self) -> None:
        tracking = self._context.tracking
        version = self._context.result_of(RegisterManifest).version
        tracking.client.delete_registered_model_alias(tracking.model_name, tracking.alias)
        tracking.client.delete_model_version(tracking.model_name, str(version))
        tracking.client.delete_run(self._run.mlflow_run)
        storage.remove(self._workspace)

    def _settings(self) -> dict[str, Any]:
        # The alias is one that no real model has, so a user's own `model_name` comes to no harm.
        tracking = {"alias": _NAME}
        if not ambient_uri() and not storage.is_on_disk(self._workspace):
            tracking["tracking_uri"] = f"sqlite:///{self._driver_folder}/mlflow.db"
        train = {
            "batch_size": _BATCH_SIZE,
            "max_steps": 2 * _STEPS_BETWEEN_CHECKPOINTS,
            "eval_every": _STEPS_BETWEEN_CHECKPOINTS,
            "keep": 2,
            "patience": None,
            "optimizer": "sgd",
            "learning_rate": 0.3,
            "embedding_optimizer": "sgd",
            "embedding_learning_rate": 3,
            "id_dropout": 0,
            "decay": "none",
            "warmup_steps": 0,
            "precision": "float32",
        }
        return {
            "name": _NAME,
            "workspace": self._workspace,
            "label": {"column": "rating", "binarize": "mean"},
            "features": {"categorical": ["userId", "movieId", "hour"]},
            "model": {"type": "wide_deep", "dim": 16, "layers": [32], "dropout": 0},
            "train": train,
            "mlflow": tracking,
        }


def _versions(versions: Mapping[str, object]) -> str:
    return ", ".join(f"{name} {version}" for name, version in versions.items())
