"""Starts the ranks, and follows them until they end."""

import io
import logging
import os
import re
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import redirect_stdout
from functools import partial
from typing import TextIO

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from rec_spark import storage
from rec_spark.errors import RecSparkError, redacted
from rec_spark.installation import is_serverless
from rec_spark.machine import THREADS, usable_cores
from rec_spark.stages import forking
from rec_spark.stages.placement import Placement
from rec_spark.terminal import console, say
from rec_spark.training import rank
from rec_spark.training.events import Events, take_events
from rec_spark.training.job import FAILURES, JOB, OUTCOME, Failure, Job, Outcome

_LOST_PEER = re.compile("gloo.*Connection (reset|closed) by peer")


class _Tail(io.StringIO):
    """Keeps the last lines of the ranks' output, with secrets removed, and passes all of it on to `echo`."""

    def __init__(self, echo: TextIO | None) -> None:
        super().__init__()
        self._echo = echo
        self.lines: deque[str] = deque(maxlen=500)

    def write(self, text: str) -> int:
        redacted_text = redacted(text)
        self.lines.extend(redacted_text.splitlines())
        if self._echo:
            self._echo.write(redacted_text)
        return len(text)


def launch(run: str, placement: Placement, *, record: Callable[[Events], None], verbose: bool = False) -> Outcome:
    """Train the job in the folder `run`, passing its events to `record`."""
    for stale in (OUTCOME, FAILURES):
        storage.remove(storage.join(run, stale))
    start_ranks = _starter(run, placement, verbose=verbose)
    tail = _Tail(sys.stdout if verbose else None)
    ended = threading.Event()
    error = None
    with ThreadPoolExecutor(1) as pool, redirect_stdout(tail):
        follower = pool.submit(_follow, run, record, ended)
        try:
            start_ranks()
        except Exception as raised:
            error = raised
        finally:
            ended.set()
    follower.result()
    # TorchDistributor's wrapper exits with 0 even if a rank failed, so only the outcome file shows success.
    if outcome := Outcome.read_if_present(storage.join(run, OUTCOME)):
        return outcome
    raise _failure_error(run, [*tail.lines, *redacted(str(error or "")).splitlines()]) from error


def _starter(run: str, placement: Placement, *, verbose: bool) -> Callable[[], object]:
    """Return a function that runs the ranks to their end, and prints their output."""
    if placement.launcher:
        return partial(placement.launcher, run)
    learner = Job.read(storage.join(run, JOB)).learner
    if placement.on_driver and placement.processes == 1 and not placement.spark_assigns_gpus:
        return partial(_run_only_rank, run, learner)
    if placement.on_driver and not placement.has_spark_context:
        # TorchDistributor reads settings that serverless compute refuses, even in local mode.
        return partial(_run_torchrun, run, learner, placement.processes)
    # Importing Spark ML takes a second, which the other stages are spared.
    from rec_spark.stages.distributor import Distributor

    distributor = Distributor(placement.processes, local_mode=placement.on_driver, use_gpu=placement.spark_assigns_gpus)
    distributor.logger.setLevel(logging.INFO if verbose else logging.ERROR)
    if placement.on_driver and not placement.on_gpu and forking.can_preload():
        return partial(distributor.run_forked, rank.launched, run, placement.threads, learner=learner)
    return partial(distributor.run, rank.launched, run, placement.threads)


def _run_only_rank(run: str, learner: str) -> None:
    status = forking.run_module(rank.__name__, [run], learner=learner, variables=rank.only_rank_variables())
    if status < 0:
        print(_ended_by(-status))


def _run_torchrun(run: str, learner: str, processes: int) -> None:
    arguments = ["--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={processes}"]
    arguments += (
        ["--start-method=fork", "--run-path", rank.__file__] if forking.can_preload() else ["-m", rank.__name__]
    )
    variables = {THREADS: str(usable_cores(shared_by=processes))}
    if is_serverless():
        # As Databricks's own launcher does, since the image's plug-in is for networks between machines.
        variables["NCCL_NET_PLUGIN"] = os.environ.get("NCCL_NET_PLUGIN", "none")
    forking.run_module("torch.distributed.run", [*arguments, run], learner=learner, variables=variables)


def _ended_by(signal_number: int) -> str:
    return f"The rank was ended by signal {signal_number:d} ({signal.strsignal(signal_number)})."


def _follow(run: str, record: Callable[[Events], None], ended: threading.Event) -> None:
    """Poll the run's events until it ends, recording them and updating a progress bar."""
    speed = TextColumn("{task.fields[speed]:,.0f} rows/s")
    columns = (TextColumn("step"), MofNCompleteColumn(), BarColumn(), speed, TimeRemainingColumn())
    with Progress(*columns, console=console, redirect_stdout=False, redirect_stderr=False) as bar:
        task = bar.add_task("training", total=None, speed=0)
        is_last_poll = False
        while not is_last_poll:
            is_last_poll = ended.wait(0.5)
            for events in take_events(run):
                record(events)
                _show(events)
                if events.steps:
                    bar.update(task, completed=events.step, total=events.steps, speed=events.rows_per_second)


def _show(events: Events) -> None:
    if summary := events.texts.get("model_summary.txt"):
        say(summary.removesuffix("\n"))
    for measurement in events.measurements:
        metrics = [
            f"{name.split('/')[1]} {value:.4f}"
            for name, value in measurement.values.items()
            if name.startswith("validation/")
        ]
        if metrics:
            say(f"step {measurement.step:,}, validation: {', '.join(metrics[:4])}")


def _failure_error(run: str, output: list[str]) -> RecSparkError:
    """Save the ranks' output, and return the error of the rank that failed first, which makes the others fail."""
    log = storage.join(run, FAILURES, "output.log")
    with storage.atomic_write(log) as file:
        file.write("\n".join(output).encode())
    names = [name for name in storage.children(storage.join(run, FAILURES)) if name.endswith(".json")]
    failures = {name: Failure.read(storage.join(run, FAILURES, name)) for name in names}
    # A killed rank records nothing, and the others may notice that before their launcher does.
    lost_a_peer = failures and all(_LOST_PEER.search(failure.message) for failure in failures.values())
    if lost_a_peer or _was_killed("\n".join(output)):
        return RecSparkError(
            f"A rank was killed, perhaps for lack of memory. Run again to resume. Its output is in {log}."
        )
    if not failures:
        return RecSparkError("The ranks ended without a result. Their last lines:\n" + "\n".join(output[-25:]))
    first_name = min(failures, key=lambda name: failures[name].time)
    first = failures[first_name]
    return RecSparkError(
        f"Rank {first.rank} failed: {first.message}\nIts traceback is in {storage.join(run, FAILURES, first_name)}."
    )


def _was_killed(output: str) -> bool:
    """Whether a rank got SIGKILL from outside. torchrun itself kills the ranks that outlive one that has failed."""
    killed = re.findall(r"Signal 9 \(SIGKILL\) received by PID (\d+)", output)
    killed_by_torchrun = re.findall(r"Unable to shutdown process (\d+) via .*forcefully exiting", output)
    return _ended_by(signal.SIGKILL) in output or bool(set(killed) - set(killed_by_torchrun))
