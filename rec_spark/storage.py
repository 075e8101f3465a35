"""Files on a disk, a volume or an object store, named by an absolute path or a URL."""

import hashlib
import io
import os
import posixpath
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import IO, Any

import fsspec
from filelock import FileLock

from rec_spark.errors import RecSparkError
from rec_spark.errors import without_secrets as without_secrets

# Object stores that Databricks mounts as folders. They are too slow to memory-map, and allow no random writes.
_MOUNTS = ("/Volumes/", "/dbfs/")


def is_url(path: str) -> bool:
    return "://" in path


def is_on_disk(path: str) -> bool:
    return not is_url(path) and not path.startswith(_MOUNTS)


def absolute(path: str) -> str:
    """Spark starts a relative path at the JVM's directory, so it is never given one."""
    path = path.removeprefix("file://")
    return path.rstrip("/") if is_url(path) else os.path.abspath(os.path.expanduser(path))


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names)


def locate(path: str) -> tuple[Any, str]:
    """The path's fsspec file system, and its name there."""
    if not is_url(path):
        return fsspec.filesystem("file", auto_mkdir=True), path
    try:
        # Other processes write to a workspace all the time, so a cached listing would be wrong.
        return fsspec.core.url_to_fs(path, use_listings_cache=False)
    except (ImportError, ValueError) as error:
        raise RecSparkError(f"Cannot open {without_secrets(path)}: {error}") from error


def exists(path: str) -> bool:
    filesystem, name = locate(path)
    return bool(filesystem.exists(name))


def children(folder: str) -> list[str]:
    """The sorted names in a folder; none if it is missing."""
    filesystem, name = locate(folder)
    try:
        return sorted(posixpath.basename(child.rstrip("/")) for child in filesystem.ls(name, detail=False))
    except FileNotFoundError:
        return []


def modified(path: str) -> datetime:
    """When a file, or any file in a folder, was last written."""
    filesystem, name = locate(path)
    return max(map(filesystem.modified, filesystem.find(name)), default=datetime.now(UTC))


def open_file(path: str, mode: str = "rb", **options: Any) -> IO[Any]:
    filesystem, name = locate(path)
    return filesystem.open(name, mode, **options)


def open_text(path: str, *, encoding: str = "utf-8-sig") -> io.TextIOWrapper:
    """A text file, unpacked if its name says that it is compressed."""
    return io.TextIOWrapper(open_file(path, compression="infer"), encoding=encoding)


def read_bytes(path: str) -> bytes:
    with open_file(path) as file:
        return file.read()


def remove(path: str) -> None:
    filesystem, name = locate(path)
    if filesystem.exists(name):
        filesystem.rm(name, recursive=True)


@contextmanager
def replacing(path: str) -> Iterator[IO[bytes]]:
    """Write a file that takes the place of `path` only once it is whole."""
    filesystem, name = locate(path)
    draft = join(posixpath.dirname(name), f".{uuid.uuid4().hex}.draft")
    try:
        with filesystem.open(draft, "wb") as file:
            yield file
        filesystem.mv(draft, name)
    except BaseException:
        if filesystem.exists(draft):
            filesystem.rm(draft)
        raise


def copy_folder(source: str, target: str) -> None:
    filesystem, name = locate(source)
    for found in filesystem.find(name):
        destination = join(target, posixpath.relpath(found, name))
        with filesystem.open(found, "rb") as reader, open_file(destination, "wb") as writer:
            shutil.copyfileobj(reader, writer)


def host_cache() -> Path:
    """The folder that this user's processes on one host share."""
    cache = Path(os.environ.get("REC_SPARK_CACHE") or Path(tempfile.gettempdir(), f"rec_spark-{os.getuid()}"))
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    if cache.stat().st_uid != os.getuid():
        raise RecSparkError(f"The cache {cache} belongs to another user. Set REC_SPARK_CACHE to a folder of your own.")
    return cache


def local_copy(folder: str) -> Path:
    """A folder that never changes, on this host's disk. The host's processes share one copy."""
    if is_on_disk(folder):
        return Path(folder)
    copy = host_cache() / hashlib.sha256(folder.encode()).hexdigest()[:24]
    with FileLock(copy.with_suffix(".lock")):
        if not copy.exists():
            draft = copy.with_suffix(".draft")
            copy_folder(folder, str(draft))
            draft.rename(copy)
    return copy
