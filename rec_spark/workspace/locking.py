"""One run at a time in a pipeline's folder."""

import threading
import time
import uuid
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock, Timeout

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.terminal import say

# A lease that is not renewed for three beats belongs to a run that has died.
SECONDS_PER_BEAT = 10.0


def _busy(folder: str) -> RecSparkError:
    return RecSparkError(f"Another run is at work in {folder}. Wait for it, or give this one another `name`.")


@contextmanager
def exclusive(folder: str) -> Iterator[Callable[[], None]]:
    """Lock a folder, and yield a function that raises if the lock has been lost.

    On a disk this is the system's own lock, which cannot be lost, and which a killed process gives up at once.
    """
    if not storage.is_on_disk(folder):
        with leased(folder) as require_lease:
            yield require_lease
        return
    Path(folder).mkdir(parents=True, exist_ok=True)
    try:
        lock = FileLock(Path(folder, "lock")).acquire(blocking=False)
    except Timeout:
        raise _busy(folder) from None
    with lock:
        yield lambda: None


@contextmanager
def leased(folder: str) -> Iterator[Callable[[], None]]:
    """Each run renews a file of its own, and goes on only if no other's is being renewed.

    Of two that start at once, each writes before it looks, so at least one sees the other.
    """
    leases, name = storage.join(folder, "leases"), uuid.uuid4().hex
    ended, lost = threading.Event(), threading.Event()

    def renew() -> None:
        with storage.open_file(storage.join(leases, name), "wb") as file:
            file.write(uuid.uuid4().hex.encode())

    def require_lease() -> None:
        """A run that takes over removes the stalled holder's file, which must then never be written again."""
        if lost.is_set() or not storage.exists(storage.join(leases, name)):
            lost.set()
            raise RecSparkError(
                f"This run stalled, and another has taken over its lease of {folder}. It has written nothing since."
            )

    def keep_renewing() -> None:
        while not ended.wait(SECONDS_PER_BEAT):
            with suppress(OSError, RecSparkError):
                require_lease()
                renew()

    def others() -> dict[str, bytes]:
        found = {}
        for other in set(storage.children(leases)) - {name}:
            with suppress(FileNotFoundError):
                found[other] = storage.read_bytes(storage.join(leases, other))
        return found

    renew()
    renewing = threading.Thread(target=keep_renewing, daemon=True)
    renewing.start()
    try:
        if before := others():
            say("Another run holds a lease. Waiting to see whether it is alive.")
            time.sleep(3 * SECONDS_PER_BEAT)
            if others().items() - before.items():
                raise _busy(folder)
            for dead in before:
                storage.remove(storage.join(leases, dead))
        yield require_lease
    finally:
        ended.set()
        renewing.join()
        storage.remove(storage.join(leases, name))
