"""Pack and import the source of a user's own network and callbacks, which ranks, executors and servers need."""

import importlib
import inspect
import shutil
import site
import sys
from collections.abc import Iterable, Mapping
from functools import reduce
from pathlib import Path
from typing import Any

from rec_spark import storage
from rec_spark.bundle.isolation import importer_of
from rec_spark.config.model import network_class
from rec_spark.config.train import CallbackOptions
from rec_spark.errors import RecSparkError

CODE = "code"
CALLBACK_CODE = "callback_code"


def source_files(model_type: str) -> dict[str, Path]:
    """Return the Python files of the module or top-level package that holds a model's class, by relative path."""
    if "." not in model_type and ":" not in model_type:
        return {}
    return _module_files(model_type, network_class(model_type))


def _module_files(import_path: str, imported_class: type) -> dict[str, Path]:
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


def callback_files(callbacks: Iterable[CallbackOptions]) -> dict[str, Path]:
    """Return the Python files of the user's own callbacks. An installed library is expected on every host."""
    libraries = [Path(folder).resolve() for folder in (*site.getsitepackages(), site.getusersitepackages())]
    files: dict[str, Path] = {}
    for callback in callbacks:
        defining_file = Path(inspect.getfile(callback_class(callback))).resolve()
        if not any(map(defining_file.is_relative_to, libraries)):
            files |= _module_files(callback.class_path, callback_class(callback))
    return files


def callback_class(callback: CallbackOptions, folder: str | None = None) -> Any:
    """Import a callback's class, from the code that was packed into `folder` if it is there, and check it."""
    from lightning.pytorch import Callback

    path = callback.class_path
    try:
        import_path = importer_of(storage.local_copy(folder)).isolated_name(path) if folder else path
        callback_type = _resolve(import_path)
    except (ImportError, AttributeError, ValueError) as error:
        raise RecSparkError(f"train.callbacks cannot import {path!r}: {error}. Is it on PYTHONPATH?") from error
    if not isinstance(callback_type, type) or not issubclass(callback_type, Callback):
        raise RecSparkError(f"train.callbacks names {path!r}, which is not a subclass of lightning.pytorch.Callback.")
    if callback_type.__module__ == "__main__":
        raise RecSparkError(f"The callback {path!r} must be in a module of its own, so that ranks can import it.")
    try:
        inspect.signature(callback_type).bind(**callback.init_args)
    except TypeError as error:
        raise RecSparkError(f"train.callbacks gives {path} the wrong init_args: {error}.") from None
    return callback_type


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
        return _resolve(importer.isolated_name(model_type))
    except (ImportError, AttributeError) as error:
        cause = str(error).replace(f"{importer.root}.", "")
        raise RecSparkError(
            f"The stored code of {model_type} cannot be imported: {cause}. Only the class's own module or package "
            "is stored with a model, so install whatever else it imports."
        ) from error


def _resolve(path: str) -> Any:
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
