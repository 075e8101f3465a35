"""Chooses the number of ranks, their hosts and their devices, and refuses an impossible choice before the launch."""

import os
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace

from pyspark.sql import SparkSession

from rec_spark.config.train import Train
from rec_spark.errors import RecSparkError
from rec_spark.installation import has_nvidia_driver, is_on_databricks
from rec_spark.lake.gpus import GPUS_PER_TASK
from rec_spark.lake.session import is_connect, is_local
from rec_spark.lake.settings import setting
from rec_spark.machine import THREADS

_SECONDS_FOR_EXECUTORS = 30
# Where nothing says how many executors to expect, all have registered once their slots stay the same for this long.
_SECONDS_UNCHANGED = 10
# The device files of NVIDIA's driver, of AMD's, and of the one that WSL provides.
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
_EXECUTORS = "spark.executor.instances"
_DATABRICKS_WORKERS = "spark.databricks.clusterUsageTags.clusterWorkers"


@dataclass(frozen=True)
class Placement:
    processes: int
    on_driver: bool
    on_gpu: bool
    spark_assigns_gpus: bool
    threads: str | None = None
    """The value that the user has given OMP_NUM_THREADS on the ranks' hosts."""
    has_spark_context: bool = True
    launcher: Callable[[str], object] | None = None
    """The user's own function that starts the ranks of a run's folder."""

    def __str__(self) -> str:
        ranks = "ranks" if self.processes > 1 else "rank"
        hosts = "the launcher's hosts" if self.launcher else "the driver" if self.on_driver else "executors"
        devices = "GPUs" if self.on_gpu else "CPUs"
        return f"{self.processes} {ranks} on {hosts}, on {devices}"


def place_ranks(spark: SparkSession, train: Train, launcher: Callable[[str], object] | None = None) -> Placement:
    # Serverless compute and standard access mode have no barrier tasks. Any GPUs are the notebook's own.
    has_only_driver = is_on_databricks() and is_connect(spark)
    if has_only_driver and train.on_driver is False:
        raise RecSparkError("Ranks on executors need a cluster in dedicated access mode. Remove train.on_driver.")
    on_driver = (has_only_driver or is_local(spark)) if train.on_driver is None else train.on_driver
    if launcher:
        # Its ranks may be on other machines, so nothing is checked here.
        gpus = 0 if train.accelerator == "cpu" else _gpu_count()
        on_gpu = gpus > 0 or train.accelerator == "gpu"
        return Placement(train.processes or max(gpus, 1), True, on_gpu, spark_assigns_gpus=False, launcher=launcher)
    placement = _on_driver(spark, train) if on_driver else _on_executors(spark, train)
    sharding_types = train.sharding.values() if isinstance(train.sharding, dict) else [train.sharding]
    cuda_only = {"row_wise", "host_memory"}.intersection(sharding_types)
    if cuda_only and not placement.on_gpu:
        raise RecSparkError(f"train.sharding has {min(cuda_only)}, which needs CUDA. On CPUs, use column_wise.")
    threads = os.environ.get(THREADS) if on_driver else setting(spark, f"spark.executorEnv.{THREADS}")
    return replace(placement, threads=threads or None, has_spark_context=not is_connect(spark))


def may_have_gpu() -> bool:
    """Return False only if this machine has no driver through which torch could find a GPU."""
    return has_nvidia_driver() or any(map(os.path.exists, _GPU_DEVICES))


def _gpu_count() -> int:
    # Importing torch takes seconds.
    if "torch" not in sys.modules and not may_have_gpu():
        return 0
    import torch

    return torch.cuda.device_count()


def _on_driver(spark: SparkSession, train: Train) -> Placement:
    gpus_from_spark = 0 if is_connect(spark) else int(setting(spark, "spark.driver.resource.gpu.amount", "0"))
    gpus = 0
    if train.accelerator != "cpu":
        gpus = gpus_from_spark or _gpu_count()
    processes = train.processes or max(gpus, 1)
    if processes > gpus and (gpus or train.accelerator == "gpu"):
        raise RecSparkError(
            f"Training needs {processes} GPU(s), one for each of train.processes, but the driver has {gpus}. "
            "Lower that, set train.accelerator to cpu, or set train.on_driver to false to use the executors' GPUs."
        )
    return Placement(processes, on_driver=True, on_gpu=gpus > 0, spark_assigns_gpus=gpus > 0 and gpus_from_spark > 0)


def _on_executors(spark: SparkSession, train: Train) -> Placement:
    if setting(spark, "spark.dynamicAllocation.enabled").lower() == "true":
        raise RecSparkError("Ranks must all start at once, which needs spark.dynamicAllocation.enabled=false.")
    gpus_per_task = setting(spark, GPUS_PER_TASK, "0")
    on_gpu = train.accelerator == "gpu" or (train.accelerator == "auto" and float(gpus_per_task) > 0)
    if on_gpu and gpus_per_task != "1":
        raise RecSparkError(f"Each rank needs one GPU, so {GPUS_PER_TASK} must be 1, and is {gpus_per_task}.")
    takes_every_gpu = on_gpu and train.processes is None
    slots = None if is_connect(spark) else task_slots(spark, None if takes_every_gpu else train.processes or 1)
    default_processes = slots if on_gpu and slots else 1
    processes = train.processes or default_processes
    if slots is not None and slots < processes:
        raise RecSparkError(
            f"train.processes is {processes}, but the cluster can run only {slots} task(s) at once. "
            "Lower that, or add executors."
        )
    return Placement(processes, on_driver=False, on_gpu=on_gpu, spark_assigns_gpus=on_gpu)


def task_slots(spark: SparkSession, wanted: int | None) -> int:
    """Return how many tasks the cluster's cores and GPUs can run at once. Spark takes ten minutes to report too few.

    Executors may still be registering, so this waits for `wanted` slots, or with None for all the executors.
    """
    context = spark.sparkContext._jsc.sc()
    expected_executors = int(setting(spark, _EXECUTORS, "0"))
    # Only YARN and Kubernetes must honour that setting.
    if not setting(spark, "spark.master").startswith(("yarn", "k8s")):
        expected_executors = int(setting(spark, _DATABRICKS_WORKERS, "0"))
    started = changed = time.monotonic()
    slots = 0
    while True:
        previous_slots = slots
        slots = context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile())
        now = time.monotonic()
        if slots != previous_slots:
            changed = now
        # The list has the driver too.
        executors = len(context.statusTracker().getExecutorInfos()) - 1
        if wanted:
            is_complete = slots >= wanted
        elif expected_executors:
            is_complete = executors >= expected_executors
        else:
            is_complete = slots > 0 and now - changed >= _SECONDS_UNCHANGED
        if is_complete or is_local(spark):
            return slots
        if now - started > _SECONDS_FOR_EXECUTORS * (1 if wanted else 4):
            if not wanted and executors < expected_executors:
                raise RecSparkError(
                    f"Only {executors} of {expected_executors} executors have started, and fewer ranks would change "
                    "the global batch. Run again, or set train.processes."
                )
            return slots
        time.sleep(0.5)
