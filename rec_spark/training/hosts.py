"""The machines that the ranks run on."""

import ctypes
import platform
import socket
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from itertools import count
from typing import TypeVar, cast

import psutil
import torch
import torch.distributed as dist

from rec_spark.machine import usable_cores, usable_memory

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_TIME_FOR_FILES = timedelta(hours=12)
_barrier_numbers = count()

Result = TypeVar("Result")


@dataclass(frozen=True)
class Hardware:
    """What the sharding planner needs to know. Memory is in bytes for each rank."""

    ranks: int
    ranks_per_host: int
    host_memory: int
    gpu_memory: int = 0
    gpu_numbers: tuple[int, ...] = ()
    """The CUDA device index of each rank's GPU. On executors that is 0 for all."""
    cores: int = 1
    """This rank's share of its host's cores."""


def detect_hardware(device: torch.device) -> Hardware:
    """Ask every rank for its hardware, and share a host's cores among its ranks.

    On executors each rank is launched as a node of its own, so only the host names tell which ranks share a host.
    """
    # Only free memory counts, since Spark's idle workers may still hold a model that they scored with.
    gpu_memory = torch.cuda.mem_get_info(device)[0] if device.type == "cuda" else 0
    local_facts = [zlib.crc32(socket.gethostname().encode()), usable_memory(), gpu_memory, device.index or 0]
    hosts, host_memory, gpu_memories, gpu_numbers = zip(*all_gather(local_facts, device), strict=True)
    ranks_on_host = [hosts.count(host) for host in hosts]
    # TorchRec's planner assumes that every host has the same number of ranks, and that they are consecutive.
    is_consecutive = all(host == hosts[rank - rank % ranks_on_host[0]] for rank, host in enumerate(hosts))
    cores = usable_cores(shared_by=ranks_on_host[dist.get_rank()])
    if device.type == "cpu":
        # torchrun leaves each rank one thread.
        torch.set_num_threads(cores)
    return Hardware(
        ranks=len(hosts),
        ranks_per_host=ranks_on_host[0] if is_consecutive and len(set(ranks_on_host)) == 1 else 1,
        host_memory=min(memory // ranks for memory, ranks in zip(host_memory, ranks_on_host, strict=True)),
        gpu_memory=min(gpu_memories),
        gpu_numbers=gpu_numbers,
        cores=cores,
    )


def keep_freed_memory() -> None:
    """Stop glibc from returning each step's activations to the kernel. The page faults cost a tenth of a step."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**28)


def all_gather(numbers: list[int], device: torch.device) -> list[list[int]]:
    """Return every rank's `numbers`, in the order of the ranks."""
    local = torch.tensor(numbers, device=device)
    gathered = [torch.empty_like(local) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, local)
    return [tensor.tolist() for tensor in gathered]


def wait_for_files() -> None:
    """Wait until every rank has read or written its files, however large they are.

    A collective would time out after half an hour, in which one rank may move 100 GB while the others move nothing.
    """
    if dist.get_world_size() == 1:
        return
    store, key = dist.distributed_c10d._get_default_store(), f"rec_spark/files/{next(_barrier_numbers)}"
    if store.add(key, 1) == dist.get_world_size():
        store.set(f"{key}/all", "")
    store.wait([f"{key}/all"], _TIME_FOR_FILES)


def from_rank_0(compute: Callable[[], Result]) -> Result:
    """Compute a value on rank 0, and give it to every rank."""
    values = [compute() if dist.get_rank() == 0 else None]
    dist.broadcast_object_list(values, src=0)
    return cast(Result, values[0])


def device_statistics(device: torch.device) -> dict[str, float]:
    statistics = {
        "device/cpu_percent": psutil.cpu_percent(),
        "device/memory_gb": psutil.Process().memory_info().rss / 1e9,
    }
    if device.type == "cuda":
        statistics["device/gpu_memory_gb"] = torch.cuda.memory_allocated(device) / 1e9
        statistics["device/gpu_peak_memory_gb"] = torch.cuda.max_memory_allocated(device) / 1e9
    return statistics
