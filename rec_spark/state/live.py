"""The state that `stream` writes, and how a served model follows it.

The manifest is replaced last and at once, and names only finished folders, so a reader never sees half of a batch.
"""

import logging
import math
import threading
import time
from typing import NamedTuple

from rec_spark import storage
from rec_spark.errors import RecSparkError, redacted
from rec_spark.features.keyed_store import KeyedStore
from rec_spark.records import Document, Record
from rec_spark.state.segments import Segment
from rec_spark.state.state import State

MANIFEST = "live.json"
POINTER = "follows.json"
# A request looks for a new manifest if none has for this long, and waits so long at most for what it names.
_SECONDS_BETWEEN_LOOKS = 0.2
_SECONDS_TO_WAIT = 2.0
_SECONDS_BETWEEN_WARNINGS = 60

logger = logging.getLogger("rec_spark.live")


class Increment(Record):
    folder: str
    events: int
    written_at: float
    """In seconds since 1970."""


class LiveManifest(Document):
    """Its paths are relative to its own folder."""

    base: str
    increments: tuple[Increment, ...] = ()
    in_base: tuple[Increment, ...] = ()
    """Increments whose events the base has, and which are kept until an ingest has read those too."""
    tables: str | None = None
    """A keyed store of the side tables."""
    built_from: str
    """A fingerprint of the base's ingest, its settings and the forgotten ids."""
    tables_from: str | None = None
    """A fingerprint of the side tables' sources."""

    @property
    def folders(self) -> set[str]:
        return {self.base, *(each.folder for each in (*self.increments, *self.in_base)), *filter(None, [self.tables])}


class Pointer(Document):
    """Where a registered model finds the live state."""

    folder: str


class Past(NamedTuple):
    """All that one request reads of the past."""

    state: State
    tables: KeyedStore | None = None


class LiveReader:
    """Opens the live state, and later reads only the increments that it has not counted yet."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._manifest: LiveManifest | None = None
        self._past: Past | None = None
        # The state after the base, and after each increment that a compaction has not replaced.
        self._after: dict[tuple[str, ...], State] = {}

    def read(self) -> Past | None:
        """Return None if no stream has run."""
        manifest = LiveManifest.read_if_present(storage.join(self._folder, MANIFEST))
        if manifest is None or manifest == self._manifest:
            return self._past if manifest else None
        names = (manifest.base, *(each.folder for each in manifest.increments))
        after = {}
        for count, name in enumerate(names, 1):
            key, folder = names[:count], storage.join(self._folder, name)
            if key in self._after:
                after[key] = self._after[key]
            else:
                after[key] = after[key[:-1]].with_segment(Segment(folder)) if count > 1 else State.open(folder)
        tables = self._past.tables if self._past else None
        if not self._manifest or manifest.tables != self._manifest.tables:
            tables = KeyedStore(storage.join(self._folder, manifest.tables)) if manifest.tables else None
        self._manifest, self._after, self._past = manifest, after, Past(after[names], tables)
        return self._past


class Follower:
    """Gives each request the newest state that has loaded whole. That is the model's own, until a stream passes it."""

    def __init__(self, own: State, folder: str) -> None:
        self._own, self._past, self._reader = own, Past(own), LiveReader(folder)
        self._looking = threading.Lock()
        self._looked_at = self._warned_at = -math.inf
        self._read_at = time.monotonic()

    def current(self) -> Past:
        if time.monotonic() - self._looked_at > _SECONDS_BETWEEN_LOOKS and self._looking.acquire(blocking=False):
            # In a thread of its own, a store that does not answer delays only one request.
            looking = threading.Thread(target=self._look, daemon=True)
            looking.start()
            looking.join(_SECONDS_TO_WAIT)
        return self._past

    def catch_up(self) -> None:
        """Look now, and wait for the result."""
        self._looking.acquire()
        self._look()

    def _look(self) -> None:
        try:
            past = self._reader.read()
            if past is None:
                raise FileNotFoundError("no stream has written it")
            settings, own = past.state.settings, self._own.settings
            if (settings.user, settings.item) != (own.user, own.item) or own.has_pairs > settings.has_pairs:
                raise RecSparkError("it was built for a model that reads other things")
            if past.state.clock >= self._own.clock:
                self._past = past
            self._read_at = time.monotonic()
        except Exception as error:
            if time.monotonic() - self._warned_at > _SECONDS_BETWEEN_WARNINGS:
                self._warned_at = time.monotonic()
                logger.warning(
                    "The live state cannot be read, so the last one is served. It was read %.0f s ago, and its newest "
                    "event is %.0f s old. The cause: %s",
                    time.monotonic() - self._read_at,
                    time.time() - self._past.state.clock / 1e6,
                    redacted(str(error)),
                )
        finally:
            self._looked_at = time.monotonic()
            self._looking.release()
