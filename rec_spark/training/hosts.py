"""The machines that the ranks run on."""

import ctypes
import os
import platform
import socket
import zlib
from dataclasses import dataclass
from pathlib import Path

import psutil
import torch
import torch.distributed as dist

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


@dataclass(frozen=True)
class Hardware:
    """What the sharding planner needs to know. Memory is in bytes for each rank."""

    ranks: int
    ranks_per_host: int
    host_memory: int
    gpu_memory: int = 0
    gpu_numbers: tuple[int, ...] = ()
    """The number by which each rank knows its own GPU. On executors that is 0 for all."""


def detect_hardware(device: torch.device) -> Hardware:
    """Ask every rank. On executors each is launched as a node of its own, so only the hosts' names tell who shares."""
    gpu_memory = torch.cuda.get_device_properties(device).total_memory if device.type == "cuda" else 0
    own = [zlib.crc32(socket.gethostname().encode()), _host_memory(), gpu_memory, device.index or 0]
    hosts, host_memory, gpu_memories, gpu_numbers = zip(*gather(own, device), strict=True)
    sharing = [hosts.count(host) for host in hosts]
    in_even_blocks = all(host == hosts[rank - rank % sharing[0]] for rank, host in enumerate(hosts))
    if device.type == "cpu":
        # torchrun leaves each rank one thread.
        torch.set_num_threads(max(_cores() // sharing[dist.get_rank()], 1))
    return Hardware(
        ranks=len(hosts),
        ranks_per_host=sharing[0] if in_even_blocks and len(set(sharing)) == 1 else 1,
        host_memory=min(memory // count for memory, count in zip(host_memory, sharing, strict=True)),
        gpu_memory=min(gpu_memories),
        gpu_numbers=gpu_numbers,
    )


def keep_freed_memory() -> None:
    """glibc would hand each step's activations back to the kernel, and faulting them in again costs a tenth of it."""
    if platform.libc_ver()[0] == "glibc":
        mallopt = ctypes.CDLL(None).mallopt
        mallopt(_M_MMAP_THRESHOLD, 2**25)
        mallopt(_M_TRIM_THRESHOLD, 2**28)


def gather(numbers: list[int], device: torch.device) -> list[list[int]]:
    """Every rank's `numbers`."""
    own = torch.tensor(numbers, device=device)
    gathered = [torch.empty_like(own) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, own)
    return [tensor.tolist() for tensor in gathered]


def device_statistics(device: torch.device) -> dict[str, float]:
    statistics = {
        "device/cpu_percent": psutil.cpu_percent(),
        "device/memory_gb": psutil.Process().memory_info().rss / 1e9,
    }
    if device.type == "cuda":
        statistics["device/gpu_memory_gb"] = torch.cuda.memory_allocated(device) / 1e9
        statistics["device/gpu_peak_memory_gb"] = torch.cuda.max_memory_allocated(device) / 1e9
    return statistics


def _cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def _host_memory() -> int:
    """The machine's memory, or its container's limit."""
    limits = [Path("/sys/fs/cgroup/memory.max"), Path("/sys/fs/cgroup/memory/memory.limit_in_bytes")]
    stated = [path.read_text().strip() for path in limits if path.exists()]
    return min([psutil.virtual_memory().total, *(int(limit) for limit in stated if limit.isdigit())])
