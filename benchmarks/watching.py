"""Running a command, and measuring its processes."""

import os
import subprocess
import sys
import time
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

CHECKOUT = Path(__file__).parent.parent
ROLES = ("driver", "JVM", "worker", "rank")
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")


@dataclass(frozen=True)
class Watched:
    seconds: float
    peaks: Counter[str]
    """The most resident bytes of any one process, for each of `ROLES`."""


def rec_spark(*arguments: object, cwd: Path) -> Watched:
    return watch_python("-m", "rec_spark", *arguments, cwd=cwd)


def watch_python(*arguments: object, cwd: Path) -> Watched:
    command = [sys.executable, *map(str, arguments)]
    started, peaks = time.perf_counter(), Counter[str]()
    with psutil.Popen(command, cwd=cwd, stdout=sys.stderr) as driver:
        while driver.poll() is None:
            with suppress(psutil.Error):
                for process in (driver, *driver.children(recursive=True)):
                    # A process that has ended must not hide those after it.
                    with suppress(psutil.Error):
                        role = "driver" if process is driver else _role(process)
                        peaks[role] = max(peaks[role], process.memory_info().rss)
            time.sleep(0.25)
    if driver.returncode:
        raise subprocess.CalledProcessError(driver.returncode, command)
    return Watched(time.perf_counter() - started, peaks)


def _role(process: psutil.Process) -> str:
    if Path(process.exe()).name == "java":
        return "JVM"
    return "rank" if "LOCAL_RANK" in process.environ() else "worker"
