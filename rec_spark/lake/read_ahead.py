"""Keep a Python worker from deadlocking with Spark's JVM.

The two exchange rows over one TCP connection, and the JVM keeps the worker's side of it full. If that overflows, Linux
can withdraw its window, and then ignore the JVM's own window updates. A worker that is writing a large batch then waits
for ever. Reading some of its input frees it.
"""

import threading
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import pyarrow as pa

BatchFunction = Callable[[Iterable[pa.RecordBatch]], Iterable[pa.RecordBatch]]

_PATIENCE_SECONDS = 2.0
# A JVM that is merely slow looks the same, so the input that is held grows only with the length of the wait.
_BYTES_PER_SECOND = 32 * 2**20


def reading_ahead_when_blocked(function: BatchFunction) -> BatchFunction:
    """Wrap a function for `mapInArrow`. It must read all of its input."""

    def guarded(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        source = _Input(iter(batches))
        threading.Thread(target=source.watch, daemon=True).start()
        try:
            for result in function(source):
                source.writing_since = time.monotonic()
                yield result
                source.writing_since = None
        finally:
            source.is_finished.set()

    return guarded


class _Input:
    def __init__(self, batches: Iterator[pa.RecordBatch]) -> None:
        self._batches = batches
        self._held: deque[pa.RecordBatch] = deque()
        self._error: Exception | None = None
        self._lock = threading.Lock()
        self.writing_since: float | None = None
        self.is_finished = threading.Event()

    def __iter__(self) -> "_Input":
        return self

    def __next__(self) -> pa.RecordBatch:
        with self._lock:
            if self._held:
                return self._held.popleft()
            if self._error:
                raise self._error
            return next(self._batches)

    def watch(self) -> None:
        while not self.is_finished.wait(_PATIENCE_SECONDS / 4):
            while self._read_one_more():
                pass

    def _read_one_more(self) -> bool:
        with self._lock:
            started = self.writing_since
            waited = 0 if started is None else time.monotonic() - started
            if waited < _PATIENCE_SECONDS or self._error or self.is_finished.is_set():
                return False
            if sum(batch.nbytes for batch in self._held) > waited * _BYTES_PER_SECOND:
                return False
            try:
                self._held.append(next(self._batches))
            except Exception as error:
                # The function meets it in its turn. At the end of the input it is a `StopIteration`.
                self._error = error
            return True
