"""The names in a workspace and in a pipeline's folder, and how such a folder is told from a user's own."""

import json
import re
from contextlib import suppress
from typing import NamedTuple

from rec_spark import storage
from rec_spark.errors import RecSparkError, listing

DATABASE = "mlflow.db"
ARTIFACTS = "_artifacts"
DOWNLOADS = "_downloads"
WORKSPACE_ENTRIES = (DATABASE, ARTIFACTS, DOWNLOADS)

MARKER = ".rec_spark"
LOCK = "lock"
LEASES = "leases"
TABLES = "tables"
FEATURES = "features"
SPLITS = "splits"
RUNS = "runs"
ATTEMPTS = "attempts"
STUDIES = "studies"
RETRIEVERS = "retrievers"
CARRIED = "carried"
LIVE = "live"
TOPIC = "topic"
FORGOTTEN = "forgotten"
OUTPUTS = "outputs"
SERVED = "served"
SCRATCH = "scratch"
REPORT = "report.html"
OUTCOMES = "outcomes.html"
SUMMARY = "summary.json"
BEST = "best.yaml"
_INGESTED = "ingest.json"

_ID = "[0-9a-f]{12}"
_FINGERPRINT = "[0-9a-f]{16}"
_UUID = "[0-9a-f]{32}"
_DRAFT = rf"\.{_UUID}\.draft"


class Entry(NamedTuple):
    is_derived: bool = False
    """Whether it can be removed whole: the next command makes it again, and no registered version needs it."""
    children: str | None = None
    """For a folder, a pattern of the names that rec_spark gives to its entries. Nothing else in it is ever removed."""


PIPELINE_ENTRIES = {
    MARKER: Entry(),
    LOCK: Entry(),
    LEASES: Entry(children=_UUID),
    _INGESTED: Entry(),
    # A later stage's manifest comes first, so that a removal in this order leaves none without its input.
    **{f"{stage}.json": Entry(is_derived=True) for stage in ("register", "evaluate", "train", "refit", "prepare")},
    SUMMARY: Entry(is_derived=True),
    REPORT: Entry(is_derived=True),
    OUTCOMES: Entry(),
    BEST: Entry(),
    TABLES: Entry(children="raw(_.+)?|(stream_)?rejects|(refit_|retriever_)?(encoded|catalogue)"),
    FEATURES: Entry(children=_ID),
    SPLITS: Entry(children=_ID),
    RUNS: Entry(children=_ID),
    ATTEMPTS: Entry(children=rf"{_FINGERPRINT}\.json"),
    STUDIES: Entry(children=rf"{_FINGERPRINT}\.json"),
    CARRIED: Entry(children=_ID),
    LIVE: Entry(children=".+"),
    TOPIC: Entry(children=".+"),
    FORGOTTEN: Entry(children=".+"),
    OUTPUTS: Entry(children=_FINGERPRINT),
    RETRIEVERS: Entry(is_derived=True, children=_FINGERPRINT),
    SERVED: Entry(is_derived=True, children=f"(m-)?{_UUID}(-before-refit)?(-without-{_FINGERPRINT})?"),
    SCRATCH: Entry(is_derived=True, children=f"(probe-)?{_ID}|{_UUID}"),
}


def own_entries(folder: str, name: str) -> list[str]:
    """Return what rec_spark has put in one of a pipeline's subfolders, as paths relative to the pipeline's `folder`."""
    pattern = f"{PIPELINE_ENTRIES[name].children}|{_DRAFT}"
    return [f"{name}/{child}" for child in storage.children(storage.join(folder, name)) if re.fullmatch(pattern, child)]


def derived_entries(folder: str) -> list[str]:
    """Return the derived files and copies that a pipeline's `folder` holds, as paths relative to it."""
    paths = []
    for name, entry in PIPELINE_ENTRIES.items():
        if entry.is_derived and entry.children:
            paths += own_entries(folder, name)
        elif entry.is_derived and storage.exists(storage.join(folder, name)):
            paths.append(name)
    return paths


def claim_folder(folder: str) -> None:
    """Mark a folder as a pipeline's, before anything is written or removed there. Refuse one that is the user's own."""
    names = storage.children(folder)
    if MARKER in names:
        return
    names = [name for name in names if not name.startswith(".")]
    if not _holds_a_pipeline(folder, names):
        raise RecSparkError(
            f"The pipeline keeps its files in {storage.without_secrets(folder)}, but rec_spark did not make that "
            f"folder, which holds {listing(names, most=5)}. Choose another `name` or `workspace`, or move those away."
        )
    storage.open_file(storage.join(folder, MARKER), "wb").close()


def pipeline_names(workspace: str) -> set[str]:
    """Return the names of the folders that may be pipelines'. A workspace may also hold the user's other folders."""
    signs = (MARKER, _INGESTED, LOCK, LEASES, SERVED)
    names = set()
    for name in storage.children(workspace):
        with suppress(PermissionError):
            if any(storage.exists(storage.join(workspace, name, sign)) for sign in signs):
                names.add(name)
    return names


def _holds_a_pipeline(folder: str, names: list[str]) -> bool:
    """Whether a folder that lacks the marker is empty or a pipeline's, as a copy without hidden files would be."""
    if _INGESTED in names:
        with suppress(ValueError, TypeError):
            return {"format", "settings", "sources"} <= set(json.loads(storage.read_bytes(f"{folder}/{_INGESTED}")))
        return False
    # Inference alone leaves only copies of models, and a first ingest that fails leaves its lock and some tables.
    has_locked = LOCK in names or LEASES in names
    folders = (LEASES, SERVED, SCRATCH, *([TABLES] if has_locked else []))
    return all(
        name in folders and len(own_entries(folder, name)) == len(storage.children(storage.join(folder, name)))
        for name in names
        if name != LOCK
    )
