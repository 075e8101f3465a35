"""Events that rank 0 sends to the driver. Only the driver shows progress and talks to MLflow.

Events travel as small files, since executors have no credentials for the tracking server, and volumes allow no appends.
"""

import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

from rec_spark import storage
from rec_spark.records import Document, Record

_FOLDER = "events"
_SECONDS_BETWEEN_FILES = 1.0


class Measurement(Record):
    step: int
    time: float
    values: dict[str, float]


class Events(Document):
    step: int
    steps: int
    rows_per_second: float
    measurements: tuple[Measurement, ...]
    texts: dict[str, str]
    """Reports such as the sharding plan, by file name."""


class EventWriter:
    """Gathers events, and writes them off the training thread. On other ranks than 0 it does nothing."""

    def __init__(self, run: str, *, rank: int) -> None:
        self._folder = storage.join(run, _FOLDER) if rank == 0 else None
        self._pool = ThreadPoolExecutor(1)
        self._writing = self._pool.submit(lambda: None)
        self._written_at = 0.0
        self._step = 0
        self._last_step = 0
        self.rows_per_second = 0.0
        self._measurements: list[Measurement] = []
        self._texts: dict[str, str] = {}

    def measure(self, step: int, values: dict[str, float]) -> None:
        self._measurements.append(Measurement(step=step, time=time.time(), values=values))

    def report(self, name: str, text: str) -> None:
        self._texts[name] = text

    def advance(self, step: int, last_step: int) -> None:
        self._step = step
        self._last_step = last_step
        if time.monotonic() - self._written_at > _SECONDS_BETWEEN_FILES and self._writing.done():
            self.flush()

    def close(self) -> None:
        self.flush()
        self._writing.result()
        self._pool.shutdown()

    def flush(self) -> None:
        self._writing.result()
        if self._folder:
            events = Events(
                step=self._step,
                steps=self._last_step,
                rows_per_second=self.rows_per_second,
                measurements=tuple(self._measurements),
                texts=self._texts,
            )
            self._writing = self._pool.submit(events.write, storage.join(self._folder, f"{time.time_ns()}.json"))
        self._measurements = []
        self._texts = {}
        self._written_at = time.monotonic()


def take_events(run: str) -> Iterator[Events]:
    """Yield the events written so far, oldest first. Each is removed once the caller asks for the next."""
    folder = storage.join(run, _FOLDER)
    for name in storage.children(folder):
        if name.endswith(".json"):
            yield Events.read(storage.join(folder, name))
            storage.remove(storage.join(folder, name))
