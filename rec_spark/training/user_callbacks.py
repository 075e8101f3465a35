"""Importing the callbacks of `train.callbacks`, and finding the source that must travel with them to the ranks."""

import inspect
import site
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from rec_spark import storage
from rec_spark.bundle.code import import_object, module_files
from rec_spark.bundle.isolation import importer_of
from rec_spark.config.train import CallbackOptions
from rec_spark.errors import RecSparkError

CALLBACK_CODE = "callback_code"


def callback_files(callbacks: Iterable[CallbackOptions]) -> dict[str, Path]:
    """Return the Python files of the user's own callbacks. An installed library is expected on every host."""
    libraries = [Path(folder).resolve() for folder in (*site.getsitepackages(), site.getusersitepackages())]
    files: dict[str, Path] = {}
    for callback in callbacks:
        defining_file = Path(inspect.getfile(callback_class(callback))).resolve()
        if not any(map(defining_file.is_relative_to, libraries)):
            files |= module_files(callback.class_path, callback_class(callback))
    return files


def callback_class(callback: CallbackOptions, folder: str | None = None) -> Any:
    """Import a callback's class, from the code that was packed into `folder` if it is there, and check it."""
    from lightning.pytorch import Callback

    path = callback.class_path
    try:
        import_path = importer_of(storage.local_copy(folder)).isolated_name(path) if folder else path
        callback_type = import_object(import_path)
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
