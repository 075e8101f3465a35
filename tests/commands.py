"""The product in a process of its own, as a user starts it."""

import os
import socket
import subprocess
import sys
import time
from contextlib import contextmanager, suppress
from pathlib import Path
from signal import SIGKILL

BIN = Path(sys.executable).parent
CHECKOUT = Path(__file__).parent.parent


def environment(**more):
    """Without what a session in this process has left there for its own children."""
    stale = ("SPARK_AUTH_SOCKET_TIMEOUT", "SPARK_BUFFER_SIZE", "MLFLOW_TRACKING_URI", "MLFLOW_REGISTRY_URI")
    inherited = {name: value for name, value in os.environ.items() if name not in stale and "PYTEST" not in name}
    return inherited | {"PATH": f"{BIN}{os.pathsep}{os.environ['PATH']}", "SPARK_LOCAL_IP": "127.0.0.1"} | more


def run(*command, cwd, status=0, **variables):
    """The command's output and its errors, together."""
    done = subprocess.run(
        list(map(str, command)),
        cwd=cwd,
        env=environment(**variables),
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=550,
    )
    assert done.returncode == status, done.stdout[-6000:]
    return done.stdout


@contextmanager
def started(*command, cwd, **variables):
    """The command's process, which is killed afterwards with all its children."""
    process = subprocess.Popen(list(map(str, command)), cwd=cwd, env=environment(**variables), start_new_session=True)
    try:
        yield process
    finally:
        with suppress(ProcessLookupError):
            os.killpg(process.pid, SIGKILL)
        process.wait()


@contextmanager
def serving(*command, port, cwd, **variables):
    with started(*command, cwd=cwd, **variables) as server:
        while True:
            with socket.socket() as probe:
                if probe.connect_ex(("127.0.0.1", port)) == 0:
                    break
            assert server.poll() is None, "the server has ended"
            time.sleep(0.2)
        yield server
