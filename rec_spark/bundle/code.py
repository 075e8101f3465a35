"""Pack and import the source of a user's own network, which ranks, executors and servers need."""

import importlib
import shutil
import sys
from collections.abc import Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from rec_spark import storage
from rec_spark.bundle.isolation import importer_of
from rec_spark.config.model import network_class
from rec_spark.errors import RecSparkError

CODE = "code"


def source_files(model_type: str) -> dict[str, Path]:
    """Return the Python files of a user's network, by relative path. A built-in network has none."""
    if "." not in model_type and ":" not in model_type:
        return {}
    return module_files(model_type, network_class(model_type))


def module_files(import_path: str, imported_class: type) -> dict[str, Path]:
    """Return the Python files of the module or top-level package that holds a class, by relative path."""
    files = {}
    # The import path may name a module that only imports the class from another.
    for name in {import_path.replace(":", "."), imported_class.__module__}:
        top_level = sys.modules[name.partition(".")[0]]
        if not hasattr(top_level, "__path__"):
            files[f"{top_level.__name__}.py"] = Path(str(top_level.__file__))
        elif top_level.__name__ != "rec_spark":
            for root in map(Path, top_level.__path__):
                files |= {str(path.relative_to(root.parent)): path for path in root.rglob("*.py")}
    return dict(sorted(files.items()))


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
            f"The stored code of {model_type} cannot be imported: {cause}. Only the class's own module or package "
            "is stored with a model, so install whatever else it imports."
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
