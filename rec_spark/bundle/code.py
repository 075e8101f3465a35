"""A user's own model class, which travels with its weights to ranks, executors and servers."""

import importlib
import shutil
import sys
from functools import reduce
from pathlib import Path
from typing import Any

from rec_spark import storage
from rec_spark.bundle.isolation import importer_of
from rec_spark.config.model import network_class
from rec_spark.errors import RecSparkError

CODE = "code"


def source_files(model_type: str) -> dict[str, Path]:
    """The Python files of the module or top-level package that holds the class, by their relative paths."""
    if "." not in model_type and ":" not in model_type:
        return {}
    files = {}
    # The type may name a module that only imports the class from another.
    for name in {model_type.replace(":", "."), network_class(model_type).__module__}:
        top = sys.modules[name.partition(".")[0]]
        if not hasattr(top, "__path__"):
            files[f"{top.__name__}.py"] = Path(str(top.__file__))
        elif top.__name__ != "rec_spark":
            for root in map(Path, top.__path__):
                files |= {str(path.relative_to(root.parent)): path for path in root.rglob("*.py")}
    return dict(sorted(files.items()))


def pack_code(model_type: str, folder: str) -> None:
    for name, path in source_files(model_type).items():
        with path.open("rb") as source, storage.open_file(storage.join(folder, name), "wb") as target:
            shutil.copyfileobj(source, target)


def stored_class(model_type: str, folder: str | None) -> Any:
    """The class of a stored model, from the code that was packed into `folder` if it has any.

    Packed code neither reads nor hides the module of the same name that the user may have edited since.
    """
    if folder is None:
        return network_class(model_type)
    importer = importer_of(storage.local_copy(folder))
    if importer.isolated_name(model_type) == model_type:
        raise RecSparkError(
            f"The code of {model_type} is missing from {storage.without_secrets(folder)}. Train it again."
        )
    try:
        return _resolve(importer.isolated_name(model_type))
    except (ImportError, AttributeError) as error:
        cause = str(error).replace(f"{importer.root}.", "")
        raise RecSparkError(
            f"The stored code of {model_type} cannot be imported: {cause}. Only the class's own module or package "
            "is stored with a model, so install whatever else it imports."
        ) from error


def _resolve(path: str) -> Any:
    """Like `pkgutil.resolve_name`, which would hide a module's missing dependency behind an AttributeError."""
    module_name, _, attributes = path.partition(":")
    names = attributes.split(".") if attributes else []
    while True:
        try:
            return reduce(getattr, names, importlib.import_module(module_name))
        except ModuleNotFoundError as error:
            if not f"{module_name}.".startswith(f"{error.name}.") or "." not in module_name:
                raise
        module_name, _, last_name = module_name.rpartition(".")
        names.insert(0, last_name)
