"""Pack and import the source of a user's own network, which ranks, executors and servers need."""

import ast
import importlib
import posixpath
import re
import shutil
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import reduce
from importlib.util import resolve_name
from pathlib import Path
from typing import Any

from rec_spark import storage
from rec_spark.bundle.isolation import importer_of
from rec_spark.config.model import network_class
from rec_spark.errors import RecSparkError

CODE = "code"
_IMPORTER = re.compile(r"(import_module|__import__)$")


def source_files(model_type: str) -> dict[str, Path]:
    """Return the Python files of a user's network, by relative path. A built-in network has none."""
    if "." not in model_type and ":" not in model_type:
        return {}
    return module_files(model_type, network_class(model_type))


def module_files(import_path: str, imported_class: type) -> dict[str, Path]:
    """Return the file of a class, and those that it imports from its own top-level package, by relative path.

    The package's other files stay behind, since they may hold secrets.
    """
    # The import path may name a module that only imports the class from another.
    pending = [import_path.replace(":", "."), imported_class.__module__]
    own_packages = {name.partition(".")[0] for name in pending} - {"rec_spark"}
    files: dict[str, Path] = {}
    seen = set()
    while pending:
        name = pending.pop()
        if name in seen or name.partition(".")[0] not in own_packages:
            continue
        seen.add(name)
        # Importing a module runs the `__init__.py` of each package above it.
        pending.append(name.rpartition(".")[0])
        if found := _module_file(name):
            relative_path, path = found
            files[relative_path] = path
            pending += _imported_names(path, package=posixpath.dirname(relative_path).replace("/", "."))
    return dict(sorted(files.items()))


def _module_file(name: str) -> tuple[str, Path] | None:
    """Find a module's file without importing it. Return its relative path and its path, or None if it has no file."""
    top_level = sys.modules[name.partition(".")[0]]
    if not hasattr(top_level, "__path__"):
        return None if "." in name else (f"{name}.py", Path(str(top_level.__file__)))
    stem = name.replace(".", "/")
    for root in top_level.__path__:
        for relative_path in (f"{stem}/__init__.py", f"{stem}.py"):
            if (path := Path(root).parent / relative_path).is_file():
                return relative_path, path
    return None


def _imported_names(path: Path, *, package: str) -> Iterator[str]:
    """Yield the names that a file imports anywhere, by a statement or by a call with a literal name."""
    for node in ast.walk(ast.parse(path.read_bytes())):
        # A relative import that cannot be resolved is in code that never runs.
        with suppress(ImportError):
            match node:
                case ast.Import():
                    yield from (alias.name for alias in node.names)
                case ast.ImportFrom():
                    module = resolve_name("." * node.level + (node.module or ""), package)
                    yield from (f"{module}.{alias.name}" for alias in node.names)
                case ast.Call(args=[ast.Constant(value=str(name)), *_]) if _IMPORTER.search(ast.unparse(node.func)):
                    yield resolve_name(name, package)


def pack_code(files: Mapping[str, Path], folder: str) -> None:
    for name, path in files.items():
        with path.open("rb") as source, storage.open_file(storage.join(folder, name), "wb") as target:
            shutil.copyfileobj(source, target)


def stored_class(model_type: str, folder: str | None) -> Any:
    """Import the class of a stored model, from the code that was packed into `folder` if it has any.

    Packed code neither imports nor shadows the module of the same name, which the user may have edited since.
    """
    if folder is None:
        return network_class(model_type)
    importer = importer_of(storage.local_copy(folder))
    if importer.isolated_name(model_type) == model_type:
        raise RecSparkError(
            f"The code of {model_type} is missing from {storage.without_secrets(folder)}. Train it again."
        )
    try:
        return import_object(importer.isolated_name(model_type))
    except (ImportError, AttributeError) as error:
        cause = str(error).replace(f"{importer.root}.", "")
        raise RecSparkError(
            f"The stored code of {model_type} cannot be imported: {cause}. A model is stored with the modules "
            "that it imports from its own package, by a name that is not computed. Install whatever else it imports."
        ) from error


def import_object(path: str) -> Any:
    """Import the object at a path. `pkgutil.resolve_name` would hide a missing dependency behind an AttributeError."""
    module_name, _, attributes = path.partition(":")
    names = attributes.split(".") if attributes else []
    while True:
        try:
            return reduce(getattr, names, importlib.import_module(module_name))
        except ModuleNotFoundError as error:
            is_missing_dependency = not f"{module_name}.".startswith(f"{error.name}.")
            if is_missing_dependency or "." not in module_name:
                raise
        # There is no such module, so the last name in the path may be an attribute.
        module_name, _, last_name = module_name.rpartition(".")
        names.insert(0, last_name)
