"""TorchDistributor, with each rank on an executor given its own GPU, and the ranks of a host numbered in a row."""

import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

from pyspark import BarrierTaskContext
from pyspark.ml.torch.distributor import TorchDistributor

from rec_spark.lake.gpus import VISIBLE_GPUS, granted_gpu, visible_gpus
from rec_spark.stages import forking


class Distributor(TorchDistributor):
    def _get_spark_task_function(self, framework_wrapper_fn: Any, *args: Any, **kwargs: Any) -> Any:
        return super()._get_spark_task_function(partial(_start_rank, framework_wrapper_fn), *args, **kwargs)

    def run_forked(self, function: Callable[..., None], *args: Any, learner: str) -> None:
        """Do as `run` does in local mode, but fork torchrun and its ranks from a process that has their imports."""

        def run_script(parameters: dict[str, Any], script: str) -> None:
            # The command begins with `python -m` and the module in which TorchDistributor wraps torchrun.
            arguments = ["--start-method=fork", "--run-path", *self._create_torchrun_command(parameters, script)[3:]]
            forking.run_module("torch.distributed.run", arguments, learner=learner, variables={})

        self._run(function, run_script, *args)


def _start_rank(start_torchrun: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """This runs in a barrier task, once TorchDistributor has set the variables that torchrun reads."""
    task = BarrierTaskContext.get()
    visible, position = visible_gpus(), granted_gpu(task)
    # TorchDistributor leaves the variable alone if it is set, which would put all of a host's ranks on one GPU.
    if len(visible) > 1 and position is not None:
        os.environ[VISIBLE_GPUS] = visible[position]
    hosts = [info.address.rpartition(":")[0] for info in task.getTaskInfos()]
    os.environ["RANK"] = os.environ["NODE_RANK"] = str(ranks_by_host(hosts)[task.partitionId()])
    return start_torchrun(*args, **kwargs)


def ranks_by_host(hosts: Sequence[str]) -> list[int]:
    """Return each task's rank. Spark deals tasks to hosts in turn, but TorchRec's planner needs a host's in a row.

    The first task keeps rank 0, since the others look for it at that task's address.
    """
    tasks_in_order = sorted(range(len(hosts)), key=lambda task: hosts.index(hosts[task]))
    return [tasks_in_order.index(task) for task in range(len(hosts))]
