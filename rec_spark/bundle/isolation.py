"""Import a folder of Python files under a unique package name, so that several versions can share one process."""

import builtins
import hashlib
import importlib
import sys
from collections.abc import Mapping, Sequence
from importlib.abc import MetaPathFinder, SourceLoader
from importlib.machinery import ModuleSpec
from importlib.util import spec_from_loader
from pathlib import Path
from types import ModuleType
from typing import Any

_importers: dict[str, "IsolatedImporter"] = {}


class IsolatedImporter(MetaPathFinder, SourceLoader):  # type: ignore[misc]
    """Finds and loads the modules of one folder as submodules of `root`, which is named for a hash of their source.

    The modules get an `__import__` of their own, so their absolute imports of each other reach these copies, whenever
    they run. The source is held in memory, since a function may import a module after the folder has been cleaned away.
    """

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._sources = {str(path): path.read_bytes() for path in sorted(folder.rglob("*.py"))}
        files = {Path(path).relative_to(folder): source for path, source in self._sources.items()}
        digest = hashlib.sha256(repr([(path.as_posix(), source) for path, source in files.items()]).encode())
        self.root = f"_rec_spark_code_{digest.hexdigest()[:16]}"
        self._packages = {".".join((self.root, *parent.parts)) for path in files for parent in path.parents}
        self._top_level_names = {path.parts[0].removesuffix(".py") for path in files}

        self._builtins = vars(builtins) | {"__import__": self._import}
        # `importlib.import_module` does not go through `__import__`, so the modules get a stand-in for importlib.
        self._importlib = ModuleType("importlib")
        vars(self._importlib).update(
            import_module=self._import_module, __getattr__=lambda name: getattr(importlib, name)
        )

    def isolated_name(self, name: str) -> str:
        """Prefix a module's name, or a `module:attribute` path, with `root` if the module is in this folder."""
        top_level_name = name.replace(":", ".").partition(".")[0]
        return f"{self.root}.{name}" if top_level_name in self._top_level_names else name

    def find_spec(
        self, fullname: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname.partition(".")[0] != self.root:
            return None
        if self.get_filename(fullname) in self._sources:
            return spec_from_loader(fullname, self)
        return ModuleSpec(fullname, None, is_package=True) if fullname in self._packages else None

    def get_filename(self, fullname: str) -> str:
        path = self._folder.joinpath(*fullname.split(".")[1:])
        initializer = str(path / "__init__.py")
        return initializer if initializer in self._sources else f"{path}.py"

    def get_data(self, path: str) -> bytes:
        if path not in self._sources:
            raise FileNotFoundError(path)
        return self._sources[path]

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__builtins__"] = self._builtins
        super().exec_module(module)

    def _import(
        self,
        name: str,
        globals: Mapping[str, Any] | None = None,
        locals: Mapping[str, Any] | None = None,
        fromlist: Sequence[str] | None = (),
        level: int = 0,
    ) -> ModuleType:
        isolated_name = name if level else self.isolated_name(name)
        module = builtins.__import__(isolated_name, globals, locals, fromlist or (), level)
        if isolated_name != name and not fromlist:
            # `import a.b` binds `a`, and not the root above it.
            return sys.modules[self.isolated_name(name.partition(".")[0])]
        return self._importlib if module is importlib else module

    def _import_module(self, name: str, package: str | None = None) -> ModuleType:
        if package:
            package = self.isolated_name(package)
        return importlib.import_module(self.isolated_name(name), package)


def importer_of(folder: Path) -> IsolatedImporter:
    """Install and return the importer of a folder's code. Folders with the same source share it, and its modules."""
    importer = IsolatedImporter(folder)
    installed = _importers.setdefault(importer.root, importer)
    if installed not in sys.meta_path:
        sys.meta_path.insert(0, installed)
    return installed
