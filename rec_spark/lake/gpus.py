"""Which GPU a Spark task may use."""

import os
from typing import Any

from pyspark.sql import SparkSession

from rec_spark.lake.session import is_local
from rec_spark.lake.settings import setting
from rec_spark.terminal import warn

VISIBLE_GPUS = "CUDA_VISIBLE_DEVICES"
GPUS_PER_TASK = "spark.task.resource.gpu.amount"


def visible_gpus() -> list[str]:
    """Return the GPUs to which Slurm or a container's image has confined this process. None means no limit."""
    return [gpu.strip() for gpu in os.environ.get(VISIBLE_GPUS, "").split(",") if gpu.strip()]


def granted_gpu(task: Any) -> int | None:
    """Return the position, among those that this process can see, of the GPU that Spark has granted to a task."""
    granted = task.resources().get("gpu")
    if not granted:
        return None
    address, visible = granted.addresses[0], visible_gpus()
    # PySpark takes an address for a position. A discovery script may instead give the machine's own number.
    is_position = address.isdigit() and (not visible or int(address) < len(visible))
    if is_position:
        return int(address)
    return visible.index(address) if address in visible else 0


def device_of_task(task: Any, requested: str) -> str:
    """Return a task's device. With `auto` that is a GPU only if Spark has granted one, so that tasks never pile up."""
    import torch

    if requested not in ("auto", "cuda"):
        return requested
    gpu_count = torch.cuda.device_count()
    position = granted_gpu(task)
    if requested == "auto" and (position is None or not gpu_count):
        return "cpu"
    # A platform may show a task only its own GPU, and yet grant it under the machine's number.
    return f"cuda:{(task.partitionId() if position is None else position) % max(gpu_count, 1)}"


def max_gpu_tasks(spark: SparkSession, device: str) -> int | None:
    """Return how many tasks may run a model on this device, or None if Spark may choose."""
    if not device.startswith("cuda") or float(setting(spark, GPUS_PER_TASK, "0")):
        return None
    if not is_local(spark):
        warn(
            f"Spark grants no GPUs here, so an executor's tasks all share its GPUs. To limit them, set {GPUS_PER_TASK}."
        )
        return None
    import torch

    return max(torch.cuda.device_count(), 1) if device == "cuda" else 1
