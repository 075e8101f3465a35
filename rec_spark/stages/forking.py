"""Runs programs in forks of a server that has imported torch, so that only a process's first launch waits for that."""

import atexit
import json
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import IO, Any, cast

from rec_spark.stages.placement import may_have_gpu
from rec_spark.training.fork_server import EXIT_STATUS

_IDLE_SECONDS = 600
# A rank imports the last two only once it needs them. One that is not installed is skipped.
_MODULES_OF_EVERY_RANK = ("rec_spark.training.fit", "torch.distributed.optim", "petastorm")
# Python and the libraries read such variables as they load, so a server that started with others is of no use.
_READ_AT_IMPORT = ("PYTHON", "LD_", "OMP_", "MKL_", "OPENBLAS_", "MALLOC_", "TORCH_", "FBGEMM_", "HF_")


def can_preload() -> bool:
    """Whether it is safe to fork after the imports. One of them may start CUDA, which a forked process cannot use."""
    return sys.platform == "linux" and not may_have_gpu()


def preload(learner: str) -> None:
    """Start importing what the ranks of this learner need, and return at once."""
    if can_preload():
        server = _take_server()
        server.send(preload=_modules_of(learner))
        _keep(server)


def run_module(module: str, arguments: Sequence[str], *, learner: str, variables: Mapping[str, str]) -> int:
    """Do as `python -m` does, copy the output to `sys.stdout`, and return the exit status."""
    # MLflow imports polars, whose handler has Ctrl-C restart a read. Python would then act on it only at the next line.
    signal.siginterrupt(signal.SIGINT, True)
    server = _take_server()
    try:
        modules = _modules_of(learner) if can_preload() else []
        # A rank needs no way into Spark's JVM.
        inherited = {name: value for name, value in os.environ.items() if not name.startswith("PYSPARK_GATEWAY_")}
        server.send(preload=modules, module=module, arguments=arguments, environment={**inherited, **variables})
        for line in cast(IO[str], server.process.stdout):
            output, is_last, status = line.partition(EXIT_STATUS)
            sys.stdout.write(output)
            if is_last:
                _keep(server)
                return int(status)
    except BaseException:
        server.close()
        raise
    server.close()
    return server.process.returncode


def _modules_of(learner: str) -> list[str]:
    module = learner.partition(":")[0]
    # A user's own code may change between two launches.
    return [*_MODULES_OF_EVERY_RANK, *([module] if module.startswith("rec_spark.") else [])]


def _import_conditions() -> tuple[str, dict[str, str]]:
    return os.getcwd(), {name: value for name, value in os.environ.items() if name.startswith(_READ_AT_IMPORT)}


class _Server:
    def __init__(self) -> None:
        self.conditions = _import_conditions()
        self.idle_timer: threading.Timer | None = None
        self.process = subprocess.Popen(
            [sys.executable, "-u", "-m", "rec_spark.training.fork_server"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            errors="replace",
            # Ctrl-C then reaches only the driver, which ends the whole group.
            start_new_session=True,
        )

    def send(self, **request: Any) -> None:
        # If the server has died, its output says why.
        with suppress(BrokenPipeError):
            print(json.dumps(request), file=self.process.stdin, flush=True)

    def close(self) -> None:
        if self.process.returncode is None:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, signal.SIGKILL)
        with suppress(BrokenPipeError), self.process:
            pass


# A server is taken off this list while it is in use, so no two threads have the same one.
_idle_servers: list[_Server] = []


def _take_server() -> _Server:
    with suppress(IndexError):
        while server := _idle_servers.pop():
            if server.idle_timer:
                server.idle_timer.cancel()
            if server.process.poll() is None and server.conditions == _import_conditions():
                return server
            server.close()
    return _Server()


def _keep(server: _Server) -> None:
    """Keep the server for the next launch, but give its memory back if none comes, as in a notebook."""
    server.idle_timer = threading.Timer(_IDLE_SECONDS, close_idle_servers)
    server.idle_timer.daemon = True
    server.idle_timer.start()
    _idle_servers.append(server)


@atexit.register
def close_idle_servers() -> None:
    with suppress(IndexError):
        while True:
            _idle_servers.pop().close()
