"""A process on the driver's machine that imports what ranks need once, and forks for each program that it is sent.

It reads one request from each line of its input. A program's output is the server's own, and is followed by a line
with its exit status. When the input closes, as it does however the driver ends, the server kills its process group.
"""

import gc
import importlib
import json
import os
import runpy
import select
import signal
import sys
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from rec_spark.training.rank import die_with_parent, import_torchmetrics

EXIT_STATUS = "rec_spark.fork_server: exit status "


def serve() -> dict[str, Any]:
    """Serve requests. This returns only in a forked process, with the request that it is to carry out."""
    while line := _read_line():
        request = json.loads(line)
        _preload(request["preload"])
        if "module" not in request:
            continue
        child = os.fork()
        if child == 0:
            return request
        while (ended := os.waitpid(child, os.WNOHANG))[0] == 0:
            # Nothing is sent while a program runs, so the input becomes readable only by closing.
            if select.select([0], [], [], 0.05)[0]:
                os.killpg(0, signal.SIGKILL)
        print(f"{EXIT_STATUS}{os.waitstatus_to_exitcode(ended[1])}", flush=True)
    os._exit(0)


def _read_line() -> bytes:
    """Read with no buffer, which would hide the next request from `select` and hand it to a forked process."""
    with open(0, "rb", buffering=0, closefd=False) as requests:
        return requests.readline()


def _preload(modules: Iterable[str]) -> None:
    # Imports leave little garbage, and a collection in a forked process would copy every page that it visits.
    gc.disable()
    for module in modules:
        # The rank meets the same error, and reports it.
        with suppress(Exception):
            import_torchmetrics()
            importlib.import_module(module)
    gc.freeze()
    gc.enable()


def _become(request: dict[str, Any], *, first_environment: dict[str, str]) -> None:
    die_with_parent()
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    set_by_imports = dict(os.environ.items() - first_environment.items())
    os.environ.clear()
    os.environ.update(set_by_imports | request["environment"])
    importlib.invalidate_caches()
    sys.argv[1:] = request["arguments"]
    # The module may have been imported already, and is now to run as a program.
    sys.modules.pop(request["module"], None)
    runpy.run_module(request["module"], run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    environment = dict(os.environ)
    _become(serve(), first_environment=environment)
