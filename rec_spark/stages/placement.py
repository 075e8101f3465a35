"""Chooses the number of ranks, their hosts and their devices, and refuses an impossible choice before the launch."""

import time
from dataclasses import dataclass

from pyspark.sql import SparkSession

from rec_spark.config.train import Train
from rec_spark.errors import RecSparkError
from rec_spark.lake.session import is_connect, is_local

# Executors may still be registering when a short job gets here.
_SECONDS_FOR_EXECUTORS = 30


@dataclass(frozen=True)
class Placement:
    processes: int
    on_driver: bool
    on_gpu: bool
    spark_assigns_gpus: bool

    def __str__(self) -> str:
        ranks = "ranks" if self.processes > 1 else "rank"
        hosts = "the driver" if self.on_driver else "executors"
        devices = "GPUs" if self.on_gpu else "CPUs"
        return f"{self.processes} {ranks} on {hosts}, on {devices}"


def place_ranks(spark: SparkSession, train: Train) -> Placement:
    on_driver = is_local(spark) if train.on_driver is None else train.on_driver
    placement = _on_driver(spark, train) if on_driver else _on_executors(spark, train)
    sharding_types = train.sharding.values() if isinstance(train.sharding, dict) else [train.sharding]
    cuda_only = {"row_wise", "host_memory"}.intersection(sharding_types)
    if cuda_only and not placement.on_gpu:
        raise RecSparkError(f"train.sharding has {min(cuda_only)}, which needs CUDA. On CPUs, use column_wise.")
    return placement


def _on_driver(spark: SparkSession, train: Train) -> Placement:
    import torch

    gpus_from_spark = int(spark.conf.get("spark.driver.resource.gpu.amount", "0") or 0)
    gpus = 0
    if train.accelerator != "cpu":
        gpus = gpus_from_spark or torch.cuda.device_count()
    processes = train.processes or max(gpus, 1)
    if processes > gpus and (gpus or train.accelerator == "gpu"):
        raise RecSparkError(
            f"Training needs {processes} GPU(s), one for each of train.processes, but the driver has {gpus}. "
            "Lower that, set train.accelerator to cpu, or set train.on_driver to false to use the executors' GPUs."
        )
    return Placement(processes, on_driver=True, on_gpu=gpus > 0, spark_assigns_gpus=gpus > 0 and gpus_from_spark > 0)


def _on_executors(spark: SparkSession, train: Train) -> Placement:
    if (spark.conf.get("spark.dynamicAllocation.enabled", "false") or "").lower() == "true":
        raise RecSparkError("Ranks must all start at once, which needs spark.dynamicAllocation.enabled=false.")
    gpus_per_task = spark.conf.get("spark.task.resource.gpu.amount", "0") or "0"
    on_gpu = train.accelerator == "gpu" or (train.accelerator == "auto" and float(gpus_per_task) > 0)
    if on_gpu and gpus_per_task != "1":
        raise RecSparkError(
            f"Each rank needs one GPU, so spark.task.resource.gpu.amount must be 1, and is {gpus_per_task}."
        )
    slots = None if is_connect(spark) else _task_slots(spark, train.processes or 1)
    default_processes = slots if on_gpu and slots else 1
    processes = train.processes or default_processes
    if slots is not None and slots < processes:
        raise RecSparkError(
            f"train.processes is {processes}, but the cluster can run only {slots} task(s) at once. "
            "Lower that, or add executors."
        )
    return Placement(processes, on_driver=False, on_gpu=on_gpu, spark_assigns_gpus=on_gpu)


def _task_slots(spark: SparkSession, wanted: int) -> int:
    """Return how many tasks the cluster's cores and GPUs can run at once, waiting briefly for `wanted` slots.

    Spark itself would take ten minutes to report that there are too few.
    """
    context = spark.sparkContext._jsc.sc()
    deadline = time.monotonic() + (0 if is_local(spark) else _SECONDS_FOR_EXECUTORS)
    while True:
        slots = context.maxNumConcurrentTasks(context.resourceProfileManager().defaultResourceProfile())
        if slots >= wanted or time.monotonic() > deadline:
            return slots
        time.sleep(0.5)
