"""The SQLite database of an embedded MLflow: creating it atomically, and updating its paths when a workspace moves."""

import os
import re
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from functools import cached_property
from pathlib import Path
from urllib.parse import quote, unquote

import mlflow
from filelock import FileLock
from sqlalchemy.engine import make_url
from sqlalchemy.exc import SQLAlchemyError

from rec_spark import storage
from rec_spark.errors import RecSparkError
from rec_spark.workspace.layout import ARTIFACTS

_LOCK_TIMEOUT_SECONDS = 60
# MLflow's migrations put rows in these tables, so they have rows even in an unused database.
_SEEDED_TABLES = ("alembic_version", "workspaces")
# The columns in which MLflow records where a run's or a model's files are. MLflow has no API to change them.
_LOCATION_COLUMNS = (
    ("runs", "artifact_uri"),
    ("logged_models", "artifact_location"),
    ("model_versions", "storage_location"),
    ("model_versions", "source"),
)
_LOCATION = re.compile(rf"(?P<workspace>.+)/{ARTIFACTS}/(?P<owner>(models/)?[^/]+)(?P<rest>/artifacts(/.*)?)")


def database_path(uri: str) -> Path | None:
    """Return the file that a SQLite URI names, or None for any other store."""
    if not uri.startswith("sqlite:///"):
        return None
    url = make_url(uri)
    if not url.database or url.database == ":memory:" or "uri" in url.query:
        return None
    return Path(os.path.abspath(url.database))


def database_uri(path: str) -> str:
    if "?" in path or "%" in path:
        path = quote(path, safe="/ ")
    return f"sqlite:///{path}"


def artifact_uri(path: str) -> str:
    """Convert a path to a URI, since MLflow would decode any `%` in a plain path."""
    return path if storage.is_url(path) else Path(path).as_uri()


def artifact_path(uri: str) -> str:
    return unquote(uri.removeprefix("file://")) if uri.startswith("file://") else uri


class Database:
    """The database at `path`, as a pipeline in `workspace` uses it. It need not lie in the workspace."""

    def __init__(self, path: Path, workspace: str) -> None:
        self.path = path
        self._workspace = workspace
        self._artifacts = storage.join(workspace, ARTIFACTS)

    def prepare(self) -> None:
        """Create the database, or check the existing one and bring its artifact locations up to date."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        with self._connection() as connection:
            (verdict,) = connection.execute("PRAGMA quick_check(1)").fetchone()
            if verdict != "ok":
                raise self._damaged(verdict.splitlines()[-1])
            if _is_unused(connection):
                with FileLock(f"{self.path}.lock"):
                    # Another command may have created it in the meantime.
                    if _is_unused(connection):
                        self._create(connection)
            self._relocate(connection)

    def claim_experiment(self, name: str) -> None:
        """Store the experiment's new artifacts in this workspace, unless a user chose its artifact location."""
        with self._connection() as connection:
            self._claim(connection, name)

    def _create(self, connection: sqlite3.Connection) -> None:
        """Copy an empty database in one transaction, since MLflow's migrations cannot resume."""
        with closing(sqlite3.connect(_empty_database())) as source:
            source.backup(connection)
        # This adds the default experiment, so that a command that waits for the lock finds the database in use.
        mlflow.MlflowClient(database_uri(str(self.path)))

    def _relocate(self, connection: sqlite3.Connection) -> None:
        """Point each run and model whose files came along with the workspace at those files."""
        for table, column in _LOCATION_COLUMNS:
            if column not in _columns(connection, table):
                continue
            for row_id, location in connection.execute(f"SELECT rowid, {column} FROM {table}").fetchall():
                match = _LOCATION.fullmatch(location or "")
                if match and self._has_moved_here(artifact_path(match["workspace"]), match["owner"]):
                    new_location = f"{artifact_uri(self._artifacts)}/{match['owner']}{match['rest']}"
                    connection.execute(f"UPDATE {table} SET {column} = ? WHERE rowid = ?", (new_location, row_id))
        if self._is_in_workspace and _columns(connection, "experiments"):
            for (name,) in connection.execute("SELECT name FROM experiments").fetchall():
                self._claim(connection, name)

    def _has_moved_here(self, old_workspace: str, owner: str) -> bool:
        """Return True if a run's or a model's folder belongs to this workspace. Others may share the database."""
        if old_workspace == self._workspace:
            return False
        old_folder = storage.join(old_workspace, ARTIFACTS, owner)
        if self._is_in_workspace or self._is_copy_of_database_of(old_workspace):
            # A run that has logged no file yet has no folder in either workspace.
            return owner in self._owners or not storage.exists(old_folder)
        return owner in self._owners and not storage.exists(old_folder)

    def _is_copy_of_database_of(self, old_workspace: str) -> bool:
        """Return True if this database was copied along with the workspace, in a folder that holds both."""
        if storage.is_url(old_workspace) or storage.is_url(self._workspace):
            return False
        original = os.path.normpath(os.path.join(old_workspace, os.path.relpath(self.path, self._workspace)))
        return os.path.exists(original) and not self.path.samefile(original)

    @cached_property
    def _is_in_workspace(self) -> bool:
        return self.path.is_relative_to(self._workspace)

    @cached_property
    def _owners(self) -> set[str]:
        """The folders of the runs and models that have files in this workspace."""
        models = storage.children(storage.join(self._artifacts, "models"))
        return {*storage.children(self._artifacts), *(f"models/{model}" for model in models)}

    def _claim(self, connection: sqlite3.Connection, name: str) -> None:
        location = artifact_uri(self._artifacts)
        query = "SELECT rowid, artifact_location FROM experiments WHERE name = ?"
        for row_id, old_location in connection.execute(query, (name,)).fetchall():
            if old_location != location and (old_location or "").endswith(f"/{ARTIFACTS}"):
                connection.execute("UPDATE experiments SET artifact_location = ? WHERE rowid = ?", (location, row_id))

    @contextmanager
    def _connection(self) -> Iterator[sqlite3.Connection]:
        """Yield a connection whose changes are committed in one transaction."""
        try:
            with closing(sqlite3.connect(self.path, timeout=_LOCK_TIMEOUT_SECONDS)) as connection, connection:
                yield connection
        except sqlite3.OperationalError as error:
            raise RecSparkError(f"MLflow's database {self.path} cannot be used: {error}.") from error
        except sqlite3.DatabaseError as error:
            raise self._damaged(str(error)) from error

    def _damaged(self, cause: str) -> RecSparkError:
        return RecSparkError(
            f"MLflow's database {self.path} is damaged: {cause}. Restore it from a backup, or move it away and run "
            "again with --force, which starts a new registry."
        )


def _empty_database() -> Path:
    """Return a database in the host's cache that has MLflow's tables. Its migrations take seconds, and run once."""
    empty = storage.host_cache() / f"mlflow-{mlflow.__version__}.db"
    if _is_intact(empty):
        return empty
    with tempfile.TemporaryDirectory() as folder:
        draft = Path(folder, "mlflow.db")
        try:
            mlflow.MlflowClient(database_uri(str(draft)))
        except (SQLAlchemyError, mlflow.MlflowException) as error:
            cause = str(error).splitlines()[0]
            raise RecSparkError(f"MLflow's database could not be made in {folder}: {cause}") from error
        with closing(sqlite3.connect(draft)) as connection, connection:
            # The default experiment names the current directory. MLflow adds it to a database that lacks it.
            connection.execute("DELETE FROM experiments")
        with storage.atomic_write(str(empty)) as file:
            file.write(draft.read_bytes())
    return empty


def _is_intact(database: Path) -> bool:
    try:
        with closing(sqlite3.connect(f"{database.absolute().as_uri()}?mode=ro", uri=True)) as connection:
            is_sound = connection.execute("PRAGMA quick_check(1)").fetchone() == ("ok",)
            return is_sound and bool(_columns(connection, "experiments"))
    except sqlite3.DatabaseError:
        return False


def _is_unused(connection: sqlite3.Connection) -> bool:
    """Return True if the database is new, or if MLflow was interrupted while it created the tables."""
    tables = [name for (name,) in connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'").fetchall()]
    # MLflow creates `experiments` first, so tables without it belong to something else.
    if tables and "experiments" not in tables:
        return False
    quoted = [name.replace('"', '""') for name in tables if name not in _SEEDED_TABLES]
    return not any(connection.execute(f'SELECT 1 FROM "{name}" LIMIT 1').fetchall() for name in quoted)


def _columns(connection: sqlite3.Connection, table: str) -> list[str]:
    return [name for (name,) in connection.execute("SELECT name FROM pragma_table_info(?)", (table,)).fetchall()]
