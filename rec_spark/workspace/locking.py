"""The lock that allows only one run at a time in a pipeline's folder."""

import random
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.terminal import say
from rec_spark.workspace import layout

# A lease that is not renewed for three heartbeats belongs to a run that has died.
HEARTBEAT_SECONDS = 10.0


class BusyError(RecSparkError):
    """Another process holds the lock."""


@contextmanager
def in_turn(folder: str) -> Iterator[Callable[[], None]]:
    """Lock a folder as `exclusive` does, but wait while another process has it."""
    with ExitStack() as stack:
        while True:
            try:
                require_lock = stack.enter_context(exclusive(folder))
                break
            except BusyError:
                time.sleep(random.uniform(0.1, 0.5))
        yield require_lock


def _busy_error(folder: str) -> RecSparkError:
    return BusyError(f"Another run is at work in {folder}. Wait for it, or give this one another `name`.")


@contextmanager
def exclusive(folder: str) -> Iterator[Callable[[], None]]:
    """Lock a folder, and yield a function that raises if the lock has been lost.

    On a disk this is an operating system lock, which cannot be lost, and which is released at once if the process is
    killed. On a volume or an object store it is a lease.
    """
    if not storage.is_on_disk(folder):
        with leased(folder) as require_lease:
            yield require_lease
        return
    Path(folder).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(Path(folder, layout.LOCK)).acquire(blocking=False)
    except Timeout:
        raise _busy_error(folder) from None
    with lock:
        yield lambda: None


@contextmanager
def leased(folder: str) -> Iterator[Callable[[], None]]:
    """Lock a folder with a lease, and yield a function that raises if the lease has been lost.

    Each run renews its own lease file, and proceeds only if no other lease is being renewed. A run writes its file
    before it looks for others, so of two runs that start at once, at least one sees the other.
    """
    leases_folder = storage.join(folder, layout.LEASES)
    lease_name = uuid.uuid4().hex
    lease_file = storage.join(leases_folder, lease_name)
    ended = threading.Event()
    lost = threading.Event()

    def renew() -> None:
        with storage.open_file(lease_file, "wb") as file:
            file.write(uuid.uuid4().hex.encode())

    def require_lease() -> None:
        # A run that takes over removes the stalled holder's file, which must then never be written again.
        if lost.is_set() or not storage.exists(lease_file):
            lost.set()
            raise RecSparkError(
                f"This run stalled, and another has taken over its lease of {folder}. It has written nothing since."
            )

    def keep_renewing() -> None:
        while not ended.wait(HEARTBEAT_SECONDS):
            # A store's client has errors of its own, and the next beat may well get through.
            with suppress(Exception):
                require_lease()
                renew()

    def read_other_leases() -> dict[str, bytes]:
        contents = {}
        for name in set(storage.children(leases_folder)) - {lease_name}:
            with suppress(FileNotFoundError):
                contents[name] = storage.read_bytes(storage.join(leases_folder, name))
        return contents

    renew()
    heartbeat = threading.Thread(target=keep_renewing, daemon=True)
    heartbeat.start()
    try:
        if leases_before := read_other_leases():
            say("Another run holds a lease. Waiting to see whether it is alive.")
            time.sleep(3 * HEARTBEAT_SECONDS)
            new_or_renewed = read_other_leases().items() - leases_before.items()
            if new_or_renewed:
                raise _busy_error(folder)
            for expired in leases_before:
                storage.remove(storage.join(leases_folder, expired))
        yield require_lease
    finally:
        ended.set()
        heartbeat.join()
        storage.remove(lease_file)
