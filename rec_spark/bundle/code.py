"""A user's own model class, which travels with its weights to ranks, executors and servers."""

import importlib
import shutil
import sys
from pathlib import Path

from rec_spark import storage
from rec_spark.config.model import network_class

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


def use_code(folder: str) -> None:
    """Make the code that was packed into a folder importable."""
    local = str(storage.local_copy(folder))
    if local not in sys.path:
        sys.path.insert(0, local)
        importlib.invalidate_caches()
