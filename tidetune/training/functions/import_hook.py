"""Runs a callback when a training function first imports a package."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType


@dataclass(eq=False)
class _CallbackFinder:
    package: str
    callback: Callable[[], None]

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path, target) if name == self.package else None
        if spec and (loader := spec.loader):
            exec_module = loader.exec_module

            def exec_module_with_callback(module: ModuleType) -> None:
                del loader.exec_module  # restores the method of the loader's class
                exec_module(module)
                self.callback()

            vars(loader)["exec_module"] = exec_module_with_callback
        return spec


@contextmanager
def call_after_import(package: str, callback: Callable[[], None]) -> Iterator[None]:
    """Call `callback` if the top-level `package` is first imported inside this context."""
    finder = _CallbackFinder(package, callback)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        sys.meta_path.remove(finder)
