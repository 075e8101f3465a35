"""Running a command, and measuring its processes."""

import os
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

CHECKOUT = Path(__file__).parent.parent
ROLES = ("driver", "JVM", "worker", "rank")
MEMORY_HEADINGS = tuple(f"{role} MB" for role in ROLES)
os.environ.setdefault("MLFLOW_DISABLE_TELEMETRY", "true")


class Watched(NamedTuple):
    seconds: float
    peaks: dict[str, int]
    """The most resident bytes of any one process, for each of `ROLES`."""

    @property
    def megabytes(self) -> list[int]:
        return [self.peaks[role] // 10**6 for role in ROLES]


def rec_spark(*arguments: object, cwd: Path, checkout: Path = CHECKOUT) -> Watched:
    return watch([sys.executable, "-m", "rec_spark", *arguments], cwd=cwd, checkout=checkout)


def timed_call(call: str, *, config: str, cwd: Path, checkout: Path = CHECKOUT) -> Watched:
    """Time a method of `Pipeline` in a new process. Spark's start is left out, since it would hide any growth."""
    program = f"""
import pathlib, time
from rec_spark import Pipeline
from rec_spark.lake.session import get_session
pipeline = Pipeline.from_yaml({config!r})
get_session()
started = time.perf_counter()
pipeline.{call}
pathlib.Path("seconds").write_text(str(time.perf_counter() - started))
"""
    watched = watch([sys.executable, "-c", program], cwd=cwd, checkout=checkout)
    return Watched(float((cwd / "seconds").read_text()), watched.peaks)


def watch(command: Sequence[object], *, cwd: Path, checkout: Path = CHECKOUT) -> Watched:
    """Run a command whose Python processes import rec_spark from `checkout`."""
    words = [str(word) for word in command]
    variables = {"PYTHONPATH": str(checkout), "PYSPARK_PYTHON": sys.executable, "SPARK_LOCAL_IP": "127.0.0.1"}
    started, peaks = time.perf_counter(), Counter[str]()
    with psutil.Popen(words, cwd=cwd, env=os.environ | variables, stdout=sys.stderr) as root:
        while root.poll() is None:
            with suppress(psutil.Error):
                for process in (root, *root.children(recursive=True)):
                    # A process that has ended must not hide those after it.
                    with suppress(psutil.Error):
                        role = _role(process)
                        peaks[role] = max(peaks[role], process.memory_info().rss)
            time.sleep(0.25)
    if root.returncode:
        raise subprocess.CalledProcessError(root.returncode, words)
    return Watched(time.perf_counter() - started, {role: peaks[role] for role in ROLES})


def _role(process: psutil.Process) -> str:
    if Path(process.exe()).name == "java":
        return "JVM"
    words = process.cmdline()
    module = words[2] if words[1:2] == ["-m"] else ""
    if "daemon" in module or "worker" in module:
        return "worker"
    return "rank" if "LOCAL_RANK" in process.environ() or module.endswith(".rank") else "driver"
