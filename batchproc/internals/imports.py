"""Acting on a package's classes whether it is imported before or after we ask."""

import sys
from collections.abc import Callable, Sequence
from importlib import import_module
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def for_each_module(prefixes: tuple[str, ...], visit: Callable[[ModuleType], None]) -> None:
    """Visit each module whose name has one of the *prefixes*: now, or as soon as it has been imported."""
    sys.meta_path.insert(0, _Finder(prefixes, visit))
    for name, module in sys.modules.copy().items():
        if name.startswith(prefixes) and module:
            import_module(name)  # which waits if another thread is still running it
            visit(module)


class _Finder:
    """Lets the other finders do the finding. The import system calls it under its global lock."""

    def __init__(self, prefixes: tuple[str, ...], visit: Callable[[ModuleType], None]) -> None:
        self._prefixes, self._visit = prefixes, visit
        self._finding: set[str] = set()  # another hook of this kind calls us in turn

    def find_spec(self, name: str, path: Sequence[str] | None, target: Any = None) -> ModuleSpec | None:
        if not name.startswith(self._prefixes) or name in self._finding:
            return None
        self._finding.add(name)
        try:
            finders = [finder for finder in sys.meta_path if hasattr(finder, "find_spec")]
            spec: Any = next(filter(None, (one.find_spec(name, path, target) for one in finders)), None)
        finally:
            self._finding.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(spec.loader, self._visit)
        return spec  # type: ignore[no-any-return]


class _Loader:
    def __init__(self, loader: Any, visit: Callable[[ModuleType], None]) -> None:
        self._loader, self._visit = loader, visit

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: ModuleType) -> None:
        spec: Any = module.__spec__
        if spec and spec.loader is self:
            spec.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        self._visit(module)

    # `warnings` passes over frames with such a name, so a module's deprecation still points at its importer.
    exec_module.__code__ = exec_module.__code__.replace(co_filename="<batchproc importlib._bootstrap hook>")
