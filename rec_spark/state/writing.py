"""Adding events to the live state, and compacting its increments."""

import re
import time
import uuid

import numpy as np
import pyarrow as pa

from rec_spark import storage
from rec_spark.state.live import MANIFEST, Increment, LiveManifest, LiveReader
from rec_spark.state.segments import write_merged
from rec_spark.state.state import State

# The last increments are merged while that gives no more events than this, which one process holds with ease.
_MOST_MERGED_EVENTS = 300_000
# Each increment costs a request one more look-up.
_MOST_INCREMENTS = 24
# A clock may be this far ahead, and a log may pause for this long.
_MICROS_AHEAD = 300 * 10**6
_LONGEST_PAUSE = 90 * 86_400 * 10**6
_EVENTS_THAT_MOVE_THE_CLOCK = 20


class LiveWriter:
    """Its caller holds the lock of the live folder."""

    def __init__(self, folder: str) -> None:
        self.folder, self._reader = folder, LiveReader(folder)

    @property
    def manifest(self) -> LiveManifest | None:
        return LiveManifest.read_if_present(storage.join(self.folder, MANIFEST))

    @property
    def state(self) -> State:
        past = self._reader.read()
        assert past is not None
        return past.state

    @property
    def is_crowded(self) -> bool:
        """Whether the base should be built again."""
        return len(self.state.segments) > _MOST_INCREMENTS

    def new_folder(self) -> tuple[str, str]:
        name = uuid.uuid4().hex[:12]
        return name, storage.join(self.folder, name)

    def add(self, events: pa.Table) -> int:
        """Return how many of the events were new."""
        manifest, state, (name, folder) = self.manifest, self.state, self.new_folder()
        assert manifest is not None
        added = state.add(_with_plausible_times(events, state.clock), folder)
        if added is state:
            return 0
        new = Increment(folder=name, events=added.segments[-1].manifest.events, written_at=time.time())
        self.publish(manifest.model_copy(update={"increments": (*manifest.increments, new)}))
        return new.events

    def compact(self) -> None:
        """Merge the last increments as a binary counter carries, so that each event is rewritten only a few times."""
        manifest = self.manifest
        assert manifest is not None
        kept, merged = list(manifest.increments[:-1]), list(manifest.increments[-1:])
        while (
            kept
            and kept[-1].events <= 2 * (total := sum(each.events for each in merged))
            and kept[-1].events + total <= _MOST_MERGED_EVENTS
        ):
            merged.insert(0, kept.pop())
        if len(merged) > 1:
            name, folder = self.new_folder()
            segment = write_merged(folder, self.state.segments[-len(merged) :])
            new = Increment(folder=name, events=segment.manifest.events, written_at=merged[-1].written_at)
            self.publish(manifest.model_copy(update={"increments": (*kept, new)}))

    def publish(self, manifest: LiveManifest) -> None:
        manifest.write(storage.join(self.folder, MANIFEST))

    def remove_unused(self) -> None:
        """A process that has mapped a removed file keeps it, and one that was about to tries the new manifest."""
        used = manifest.folders if (manifest := self.manifest) else set()
        unused = [
            name for name in storage.children(self.folder) if re.fullmatch("[0-9a-f]{12}", name) and name not in used
        ]
        for name in unused:
            storage.remove(storage.join(self.folder, name))


def _with_plausible_times(events: pa.Table, clock: int) -> pa.Table:
    """One event from a wrong clock would make all the others old. It counts as long past, unless many agree with it."""
    times, now = events["time"].to_numpy(), int(time.time() * 10**6)
    limit = max(now, clock) + _MICROS_AHEAD
    is_ahead = (times > limit) | ((times > clock + _LONGEST_PAUSE) & (times < now - _LONGEST_PAUSE))
    is_possible = times < now + 86_400 * 10**6
    if np.count_nonzero(is_ahead & is_possible) >= max(len(times) / 2, _EVENTS_THAT_MOVE_THE_CLOCK):
        is_ahead = ~is_possible
    return events.set_column(events.column_names.index("time"), "time", [np.where(is_ahead, 0, times)])
