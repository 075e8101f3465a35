"""Copy into the workspace what Spark cannot read directly: URLs and members of zip archives."""

import hashlib
import posixpath
import shutil
import uuid
import zipfile
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import IO
from urllib.parse import unquote, urlsplit

import requests
from rich.progress import BarColumn, DownloadColumn, Progress, TextColumn, TimeRemainingColumn, TransferSpeedColumn

from rec_spark import storage
from rec_spark.errors import RecSparkError, listing, suggestion
from rec_spark.terminal import console

MAX_MEMBER_BYTES = 200 * 10**9
RATINGS_FILES = ("ratings.csv", "ratings.dat", "u.data")


@dataclass(frozen=True)
class Cache:
    folder: str
    refresh: bool = False
    """Whether to make each copy again, since its original may have changed without its identity changing."""
    written: set[str] = field(default_factory=set)
    """The copies that need no refresh any more. Two sources may be members of one download."""

    def path_of(self, identity: object, name: str) -> str:
        folder = hashlib.sha256(repr(identity).encode()).hexdigest()[:16]
        # Spark skips names that start with a dot or an underscore, and Hadoop refuses a colon.
        return storage.join(self.folder, folder, posixpath.basename(name).lstrip("._").replace(":", "-") or "data")

    def staged(self, identity: object, name: str, write: Callable[[IO[bytes]], None]) -> str:
        """Return the path of the copy with this identity. If it is missing or due for a refresh, `write` makes it."""
        path = self.path_of(identity, name)
        if not storage.exists(path):
            with storage.atomic_write(path) as file:
                write(file)
        elif self.refresh and path not in self.written:
            _replace_if_different(path, write)
        self.written.add(path)
        return path


def _replace_if_different(path: str, write: Callable[[IO[bytes]], None]) -> None:
    """Leave an unchanged copy with its modification time, so that the pipelines that share it see no change."""
    draft = storage.join(posixpath.dirname(path), f".{uuid.uuid4().hex}.draft")
    try:
        with storage.open_file(draft, "wb") as file:
            write(file)
        if _checksum(draft) != _checksum(path):
            filesystem, name = storage.locate(path)
            filesystem.mv(storage.locate(draft)[1], name)
    finally:
        storage.remove(draft)


def _checksum(path: str) -> bytes:
    digest = hashlib.sha256()
    with storage.open_file(path) as file:
        while chunk := file.read(2**20):
            digest.update(chunk)
    return digest.digest()


def is_download(source: str) -> bool:
    return source.startswith(("http://", "https://"))


def download(url: str, cache: Cache) -> str:
    name = posixpath.basename(unquote(urlsplit(url).path))

    def write(file: IO[bytes]) -> None:
        columns = (BarColumn(), DownloadColumn(), TransferSpeedColumn(), TimeRemainingColumn())
        title = TextColumn("{task.description}", markup=False)
        with requests.get(url, stream=True, timeout=60) as response, Progress(title, *columns, console=console) as bar:
            response.raise_for_status()
            task = bar.add_task(name, total=int(response.headers.get("Content-Length", 0)) or None)
            for chunk in response.iter_content(2**20):
                file.write(chunk)
                bar.advance(task, len(chunk))

    try:
        return cache.staged(url, name, write)
    except requests.RequestException as error:
        # The error's own text repeats the URL, with any token in it.
        cause = type(error).__name__ if error.response is None else f"HTTP {error.response.status_code}"
        raise RecSparkError(
            f"Could not download {storage.without_secrets(url)} ({cause}). "
            "Check the address, or fetch the file yourself and give its path."
        ) from None


def extract(archive_path: str, member: str | None, cache: Cache) -> str:
    """Unpack one member of a zip archive into the cache, and return its path."""
    try:
        with storage.open_file(archive_path) as file, zipfile.ZipFile(file) as archive:
            entry = archive.getinfo(_choose_member(archive, member, archive_path))
            if entry.file_size > MAX_MEMBER_BYTES:
                raise RecSparkError(
                    f"{entry.filename} unpacks to {entry.file_size / 1e9:,.0f} GB, and the limit is "
                    f"{MAX_MEMBER_BYTES / 1e9:,.0f} GB. Unpack it yourself, and give its path."
                )
            identity = (archive_path, entry.filename, entry.CRC, entry.file_size)
            # The member's checksum is in its identity, so its copy is never stale.
            members = Cache(cache.folder)
            return members.staged(identity, entry.filename, lambda copy: shutil.copyfileobj(archive.open(entry), copy))
    except zipfile.BadZipFile as error:
        raise RecSparkError(f"{archive_path} is not a whole zip archive: {error}.") from None


def _choose_member(archive: zipfile.ZipFile, member: str | None, path: str) -> str:
    names = [name for name in archive.namelist() if not name.endswith("/") and not name.startswith("__MACOSX/")]
    if member in names:
        return str(member)
    if len(names) == 1 and not member:
        return names[0]
    wanted = (member,) if member else RATINGS_FILES
    matches = [name for name in names if posixpath.basename(name) in wanted]
    if len(matches) == 1:
        return matches[0]
    requirement = f"data.member names {member!r}" if member else "data.member must name one file"
    raise RecSparkError(f"{requirement}, but {path} holds {listing(names)}.{suggestion(member or '', names)}")
