"""Files on a disk, a volume or an object store, named by an absolute path or a URL."""

import errno
import fcntl
import hashlib
import io
import math
import os
import posixpath
import re
import shutil
import sys
import tempfile
import time
import uuid
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import IO, Any

import fsspec
from filelock import FileLock, Timeout

from rec_spark.errors import RecSparkError
from rec_spark.errors import without_secrets as without_secrets

# Object stores that Databricks mounts as folders. They are too slow to memory-map, and allow no random writes.
# On a Mac, /Volumes holds ordinary disks.
_MOUNTS = ("/Volumes/", "/dbfs/") if sys.platform == "linux" else ()
# adlfs finds the account in the URL of an ordinary storage account, but not in that of Microsoft Fabric's OneLake.
_ONELAKE = re.compile(r"abfss?://[^/]*@(?P<account>[\w-]*onelake)\.(dfs|blob)\.fabric\.microsoft\.com(/|$)")
_EXTRA_FOR_SCHEME = {"s3": "s3", "s3a": "s3", "abfs": "azure", "abfss": "azure", "gs": "gcs"}
_OBJECT_STORES = (*_EXTRA_FOR_SCHEME, "az", "gcs")
_DRAFT = ".draft"
_CONCURRENT_COPIES = 8
_DEFAULT_CACHE_GB = 20
_SECONDS_BETWEEN_TRIES = (0.1, 0.2, 0.5, 1.0)
_SECONDS_FOR_COPIES = 3600
_NO_SUCH_FILE = (errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG)

# The copies in the host's cache that this process has used, each with the descriptor that holds its shared lock.
_held_copies: dict[Path, int] = {}


def is_url(path: str) -> bool:
    return "://" in path


def is_on_disk(path: str) -> bool:
    return not is_url(path) and not path.startswith(_MOUNTS)


def absolute(path: str) -> str:
    """Return an absolute path or a URL. It takes Hadoop's spellings too, such as `file:/x` and `dbfs:/x`."""
    path = re.sub(r"^file:(//(localhost(?=/))?|(?=/))", "", path)
    path = re.sub(r"^dbfs:/+(?=Volumes/)", "/", path)
    path = re.sub(r"^dbfs:/+", "/dbfs/", path)
    path = re.sub(r"^([a-z][a-z0-9]+):/(?!/)", r"\1:///", path)
    return path.rstrip("/") if is_url(path) else os.path.abspath(os.path.expanduser(path))


def for_spark(path: str) -> str:
    """Spell an absolute path so that Spark finds the place that Python does.

    Spark looks for a path with no scheme in Hadoop's default file system, which is HDFS on YARN and DBFS on Databricks.
    """
    if is_on_disk(path):
        return f"file:{path}"
    return re.sub(r"^/dbfs/", "dbfs:/", path)


def path_of(name: str, *, beside: str) -> str:
    """Return the full path of a name in the file system of `beside`. This is the inverse of `locate`.

    A name need not be the end of its URL: that of `abfss://box@account.dfs.core.windows.net/a` is `box/a`.
    """
    if not is_url(beside):
        return name
    scheme, _, address = beside.partition("://")
    root_url = f"{scheme}://{address.partition('/')[0]}"
    _, name_in_root = locate(f"{root_url}/x")
    return root_url + name.removeprefix(name_in_root.removesuffix("/x"))


def join(folder: str, *names: str) -> str:
    return posixpath.join(folder, *names)


def locate(path: str) -> tuple[Any, str]:
    """Return the path's fsspec file system, and its name in that file system."""
    if not is_url(path):
        return fsspec.filesystem("file", auto_mkdir=True), path
    options = {}
    if onelake := _ONELAKE.match(path):
        account = onelake["account"]
        options = {"account_name": account, "account_host": f"{account}.blob.fabric.microsoft.com"}
    try:
        # Other processes write to a workspace all the time, so a cached listing would be wrong.
        return fsspec.core.url_to_fs(path, use_listings_cache=False, **options)
    except (ImportError, ValueError) as error:
        extra = _EXTRA_FOR_SCHEME.get(path.partition("://")[0]) if isinstance(error, ImportError) else None
        advice = f". It comes with rec_spark's `{extra}` extra." if extra else ""
        raise RecSparkError(f"Cannot open {without_secrets(path)}: {error}{advice}") from error


def exists(path: str) -> bool:
    """Whether there is a file or a folder at the path. If that cannot be found out, this raises."""
    if is_url(path):
        filesystem, name = locate(path)
        return bool(filesystem.exists(name))
    # fsspec would take any error for absence, and a network mount fails now and then.
    pauses = iter(_SECONDS_BETWEEN_TRIES)
    while True:
        try:
            os.stat(path)
            return True
        except OSError as error:
            if error.errno in _NO_SUCH_FILE:
                return False
            if isinstance(error, PermissionError) or (pause := next(pauses, None)) is None:
                raise
            time.sleep(pause)


def children(folder: str) -> list[str]:
    """Return the sorted names in a folder, or an empty list if the folder is missing."""
    filesystem, name = locate(folder)
    try:
        return sorted(posixpath.basename(child.rstrip("/")) for child in filesystem.ls(name, detail=False))
    except FileNotFoundError:
        return []


def modified(path: str) -> datetime:
    """Return the time of the last write to a file, or to any file in a folder."""
    filesystem, _ = locate(path)
    return max(map(filesystem.modified, _file_sizes(path)), default=datetime.now(timezone.utc))


def open_file(path: str, mode: str = "rb", **options: Any) -> IO[Any]:
    filesystem, name = locate(path)
    return filesystem.open(name, mode, **options)


def open_text(path: str, *, encoding: str = "utf-8-sig") -> io.TextIOWrapper:
    """Open a text file, decompressing it if its extension is that of a compressed file."""
    return io.TextIOWrapper(open_file(path, compression="infer"), encoding=encoding)


def read_bytes(path: str) -> bytes:
    with open_file(path) as file:
        return file.read()


def read_range(path: str, start: int, stop: int) -> bytes:
    """Fetch just these bytes. An open file on an object store would read 50 MB ahead."""
    filesystem, name = locate(path)
    return filesystem.cat_file(name, start=start, end=stop)


def size(path: str) -> int:
    """Return the number of bytes in a file, or in all of a folder's files, which is 0 if it is missing."""
    return sum(_file_sizes(path).values())


def _file_sizes(path: str) -> dict[str, int]:
    """Return the size of the file, or of each file under the folder, by its name in the file system."""
    filesystem, name = locate(path)
    if is_url(path):
        found = filesystem.find(name, detail=True)
        # Given a file, some file systems return only its name.
        details = found if isinstance(found, dict) else dict.fromkeys(found)
        return {file: (info or filesystem.info(file))["size"] for file, info in details.items()}
    # fsspec's `find` would pass over a folder that it fails to list.
    try:
        entries = filesystem.ls(name, detail=True)
    except (FileNotFoundError, NotADirectoryError):
        return {}
    sizes: dict[str, int] = {}
    for entry in entries:
        sizes |= _file_sizes(entry["name"]) if entry["type"] == "directory" else {entry["name"]: entry["size"]}
    return sizes


def remove(path: str) -> None:
    filesystem, name = locate(path)
    if exists(path):
        filesystem.rm(name, recursive=True)


@contextmanager
def atomic_write(path: str) -> Iterator[IO[bytes]]:
    """Write a file that replaces `path` only once it is complete."""
    filesystem, name = locate(path)
    if path.partition("://")[0] in _OBJECT_STORES:
        with _upload(filesystem, name) as file:
            yield file
        return
    draft = _draft_beside(name)
    try:
        with filesystem.open(draft, "wb") as file:
            yield file
        filesystem.mv(draft, name)
    except BaseException:
        if filesystem.exists(draft):
            filesystem.rm(draft)
        raise


@contextmanager
def _upload(filesystem: Any, name: str) -> Iterator[IO[bytes]]:
    """Write straight to an object, which appears when its upload ends. A move would be a copy that may land late."""
    file = filesystem.open(name, "wb")
    try:
        yield file
        if file.offset is None and not file.closed:
            # Nothing has been sent yet. On Azure, only a single request is safe from another writer of the same name.
            filesystem.pipe_file(name, file.buffer.getvalue())
        else:
            file.close()
    finally:
        if not file.closed:
            # Closing the file, as the garbage collector would too, publishes what has been written so far.
            file.closed = True
            file.discard()
            file.close()


def _draft_beside(path: str) -> str:
    return join(posixpath.dirname(path), f".{uuid.uuid4().hex}{_DRAFT}")


def copy_folder(source: str, target: str) -> None:
    """Copy a folder's files, several at a time. Within one object store they do not pass through this host."""
    source_system, source_name = locate(source)
    target_system, target_name = locate(target)
    # fsspec does not expand globs when it is given lists of files.
    sizes = {name: byte_count for name, byte_count in _file_sizes(source).items() if not name.endswith(_DRAFT)}
    sources = list(sizes)
    targets = [join(target_name, posixpath.relpath(name, source_name)) for name in sources]

    def stream(source_file: str, target_file: str) -> None:
        path = path_of(target_file, beside=target)
        with source_system.open(source_file, "rb") as reader, atomic_write(path) as writer:
            shutil.copyfileobj(reader, writer)

    if is_url(source) and is_on_disk(target):
        source_system.get(sources, targets, batch_size=_CONCURRENT_COPIES)
    elif is_url(target) and not is_url(source):
        target_system.put(sources, targets, batch_size=_CONCURRENT_COPIES)
    elif is_url(target) and source_system == target_system:
        target_system.copy(sources, targets, batch_size=_CONCURRENT_COPIES)
        _wait_for_copies(target, dict(zip(targets, sizes.values(), strict=True)))
    else:
        with ThreadPoolExecutor(_CONCURRENT_COPIES) as pool:
            list(pool.map(stream, sources, targets))


def _wait_for_copies(folder: str, sizes: dict[str, int]) -> None:
    """Azure may finish a copy after it has answered, and until then the new file is empty."""
    deadline = time.monotonic() + _SECONDS_FOR_COPIES
    while not sizes.items() <= _file_sizes(folder).items():
        if time.monotonic() > deadline:
            raise RecSparkError(f"The store has not finished copying files to {without_secrets(folder)}. Run again.")
        time.sleep(0.5)


def link_or_copy_folder(source: str, target: Path) -> None:
    """Make a folder's files readable under `target` on this host. Only those that have no path here are copied."""
    if is_url(source):
        copy_folder(source, str(target))
        return
    for file in Path(source).rglob("*"):
        if file.is_file() and not file.name.endswith(_DRAFT):
            link = target / file.relative_to(source)
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(file)


def publish_copy(sources: Mapping[str, str], target: str, *, marker: str) -> None:
    """Copy each source folder to its name in `target`, which is complete once it has the file `marker`.

    Several processes may do so at once with the same sources, while others read what the first has published.
    """

    def fill(folder: str) -> None:
        for name, source in sources.items():
            copy_folder(source, join(folder, name))
        open_file(join(folder, marker), "wb").close()

    if not is_on_disk(target):
        # An object store cannot rename a folder, but it replaces each file atomically.
        fill(target)
        return
    draft = _draft_beside(target)
    try:
        fill(draft)
        os.rename(draft, target)
    except OSError as error:
        if error.errno not in (errno.ENOTEMPTY, errno.EEXIST):
            raise
        if not exists(join(target, marker)):
            # A removal of the target was interrupted.
            # Filling it in is safe, since each file on a disk is replaced atomically.
            fill(target)
    finally:
        shutil.rmtree(draft, ignore_errors=True)


def host_cache() -> Path:
    """Return the cache folder that this user's processes on one host share."""
    cache = Path(os.environ.get("REC_SPARK_CACHE") or Path(tempfile.gettempdir(), f"rec_spark-{os.getuid()}"))
    cache.mkdir(mode=0o700, parents=True, exist_ok=True)
    if cache.stat().st_uid != os.getuid():
        raise RecSparkError(f"The cache {cache} belongs to another user. Set REC_SPARK_CACHE to a folder of your own.")
    return cache


def local_copy(folder: str) -> Path:
    """Return a copy of an immutable folder on this host's disk. The host's processes share one copy.

    The copy stays for as long as this process lives. Other copies are evicted to make room, least recently used first.
    """
    if is_on_disk(folder):
        return Path(folder)
    copy = host_cache() / hashlib.sha256(folder.encode()).hexdigest()[:24]
    with FileLock(copy.with_suffix(".lock")):
        if not copy.exists():
            draft = copy.with_suffix(_DRAFT)
            shutil.rmtree(draft, ignore_errors=True)
            _shrink_cache(_cache_limit() - size(folder))
            copy_folder(folder, str(draft))
            draft.rename(copy)
            if copy in _held_copies:
                os.close(_held_copies.pop(copy))
        if copy not in _held_copies:
            _held_copies[copy] = os.open(copy, os.O_RDONLY)
            fcntl.flock(_held_copies[copy], fcntl.LOCK_SH)
        os.utime(copy)
    return copy


def _cache_limit() -> float:
    """Return the cache's size limit in bytes."""
    setting = os.environ.get("REC_SPARK_CACHE_GB") or _DEFAULT_CACHE_GB
    try:
        gigabytes = float(setting)
    except ValueError:
        gigabytes = math.nan
    if not gigabytes >= 0:
        raise RecSparkError(f"REC_SPARK_CACHE_GB is {setting!r}. Set it to a number of gigabytes, such as 50.")
    return gigabytes * 1e9


def _shrink_cache(limit: float) -> None:
    """Remove abandoned drafts, and copies that no live process has used until at most `limit` bytes are left."""
    entries = []
    for path in host_cache().iterdir():
        # The folder may be one that the user keeps other files in, and another process may be shrinking it too.
        if re.fullmatch(rf"[0-9a-f]{{24}}({re.escape(_DRAFT)})?", path.name):
            with suppress(FileNotFoundError):
                entries.append((path.stat().st_mtime_ns, size(str(path)), path))
    total = sum(byte_count for _, byte_count, _ in entries)
    for _, byte_count, path in sorted(entries):
        if (total > limit or path.suffix == _DRAFT) and _evict(path):
            total -= byte_count


def _evict(path: Path) -> bool:
    """Remove a copy or a draft, unless it is being written or is in use. Return True if it is gone."""
    try:
        with FileLock(path.with_suffix(".lock")).acquire(blocking=False):
            descriptor = os.open(path, os.O_RDONLY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
            finally:
                os.close(descriptor)
            # If this is interrupted, what is left must not look like a complete copy.
            shutil.rmtree(path.rename(path.with_suffix(_DRAFT)))
    except FileNotFoundError:
        return True
    except (Timeout, OSError):
        return False
    return True
