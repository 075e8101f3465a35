"""A class-data archive in the host's cache, from which a local session's JVM maps Spark's classes ready to run.

Each session lists the classes that it loads. If many are not in the archive, a process in the background dumps a new
one once the program has ended. A JVM checks an archive before it maps it, and starts without one that does not fit.
"""

import hashlib
import os
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from filelock import FileLock, Timeout

from rec_spark import storage

# A dump takes as long as loading tens of thousands of classes, so a few new ones do not pay for it.
_NEW_CLASSES_FOR_A_DUMP = 2000
_UNUSED_SECONDS = 7 * 24 * 3600
_ARCHIVE, _ARCHIVED_CLASSES = "classes.jsa", "classes.txt"


@dataclass(frozen=True)
class ClassArchive:
    """The archive for one Java, one class path and one size of heap, which decides the layout of objects."""

    java: str
    class_path: Sequence[str]
    """JARs, and folders of JARs as `folder/*`. A session's class path must begin with these."""
    heap: str

    @property
    def folder(self) -> Path:
        files = [Path(self.java).resolve()]
        for entry in map(Path, self.class_path):
            files += sorted(entry.parent.glob("*.jar")) if entry.name == "*" else [entry]
        identity = [self.heap, *((str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files)]
        return jvm_cache() / hashlib.sha256(repr(identity).encode()).hexdigest()[:16]

    def java_options(self) -> list[str]:
        archive = self.folder / _ARCHIVE
        if not archive.exists():
            return []
        os.utime(archive.parent)
        return [f"-XX:SharedArchiveFile={archive}"]

    def update_in_background(self, class_list: Path) -> subprocess.Popen[bytes] | None:
        """Take over a session's list of classes, and return the process that adds them if that is worth a dump."""
        if len(_entries(class_list).keys() - _entries(self.folder / _ARCHIVED_CLASSES)) < _NEW_CLASSES_FOR_A_DUMP:
            class_list.unlink(missing_ok=True)
            return None
        return subprocess.Popen(
            [sys.executable, "-m", __name__, str(class_list), self.java, self.heap, *self.class_path],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )

    def update(self, class_list: Path) -> None:
        """Replace the archive with one that has these classes too, unless another process is dumping one."""
        folder = self.folder
        loaded = _entries(class_list)
        class_list.unlink(missing_ok=True)
        with suppress(Timeout), FileLock(jvm_cache() / "dump.lock").acquire(blocking=False):
            folder.mkdir(exist_ok=True)
            for abandoned in folder.glob("*.draft"):
                abandoned.unlink()
            # The JVM of a killed dump may still be writing, so each dump has names of its own.
            classes, archive = (folder / f"{name}.{os.getpid()}.draft" for name in (_ARCHIVED_CLASSES, _ARCHIVE))
            classes.write_text("".join(f"{entry}\n" for entry in _entries(folder / _ARCHIVED_CLASSES) | loaded))
            command = [self.java, "-Xshare:dump", f"-Xmx{self.heap}", "-cp", os.pathsep.join(self.class_path)]
            command += [f"-XX:SharedClassListFile={classes}", f"-XX:SharedArchiveFile={archive}"]
            if subprocess.run(command, cwd=folder, check=False).returncode == 0:
                with archive.open("rb") as file:
                    os.fsync(file.fileno())
                archive.replace(folder / _ARCHIVE)
            archive.unlink(missing_ok=True)
            # The list is kept after a failure too, or every session would try again.
            classes.replace(folder / _ARCHIVED_CLASSES)
            _remove_unused()


def jvm_cache() -> Path:
    folder = storage.host_cache() / "jvm"
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def _entries(class_list: Path) -> dict[str, None]:
    """Return a list's classes and lambdas in order, without the ids that hold only within one list."""
    if not class_list.exists():
        return {}
    # The last line is empty, or is one that the JVM has not finished.
    lines = class_list.read_text(encoding="ascii", errors="replace").split("\n")[:-1]
    is_plain = (line for line in lines if line.isascii() and not line.startswith(("#", "@cp")))
    # A class with a source came from a loader of Spark's own, whose JARs are not on the class path.
    return dict.fromkeys(line.partition(" id: ")[0] for line in is_plain if " source: " not in line)


def _remove_unused() -> None:
    """Remove the archives of earlier installations, and the lists of sessions that were killed."""
    for path in jvm_cache().iterdir():
        with suppress(FileNotFoundError):
            if time.time() - path.stat().st_mtime < _UNUSED_SECONDS:
                continue
            if path.is_dir():
                shutil.rmtree(path)
            elif path.suffix == ".classes":
                path.unlink()


if __name__ == "__main__":
    # In a process group of its own the dump outlives the command, and gets no Ctrl-C that is meant for the next one.
    os.setpgid(0, 0)
    os.nice(19)
    ClassArchive(java=sys.argv[2], heap=sys.argv[3], class_path=sys.argv[4:]).update(Path(sys.argv[1]))
