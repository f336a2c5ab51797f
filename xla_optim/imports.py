"""Calls back when a module has been imported, without importing it early."""

import importlib.abc
import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


def after_import(name: str, callback: Callable[[ModuleType], object]) -> Callable[[], None]:
    """Calls back at once if the module is already imported. Returns a function that cancels."""
    finder, module = _Finder(name, callback), sys.modules.get(name)
    if module is None:
        sys.meta_path.insert(0, finder)
    elif getattr(module.__spec__, "_initializing", False):
        _when_finished(module, callback)
    else:
        callback(module)
    return finder.cancel


def _when_finished(module: ModuleType, callback: Callable[[ModuleType], object]) -> None:
    """For a module that is half imported, as one is that imports torch. Python ends an import by
    clearing a flag on the module's spec.
    """
    spec: Any = module.__spec__
    base: Any = type(spec)

    class Watched(base):  # type: ignore[misc]
        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            if name == "_initializing" and not value:
                object.__setattr__(self, "__class__", base)
                if module.__name__ in sys.modules:  # The import has not failed.
                    callback(module)

    spec.__class__ = Watched


class _Finder(importlib.abc.MetaPathFinder):
    def __init__(self, name: str, callback: Callable[[ModuleType], object]) -> None:
        self._name, self._callback, self._is_asking = name, callback, False

    def cancel(self) -> None:
        # A new list, as another import may be walking the old one.
        sys.meta_path = [finder for finder in sys.meta_path if finder is not self]

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if fullname != self._name or self._is_asking:
            return None
        self._is_asking = True
        try:
            spec = importlib.util.find_spec(fullname)
        finally:
            self._is_asking = False
        # Libraries look for a module without importing it, so the wait ends only here.
        if spec is not None and spec.loader is not None:
            loader: Any = spec.loader
            execute = loader.exec_module

            def execute_then_call_back(module: ModuleType) -> None:
                loader.exec_module = execute
                execute(module)
                self.cancel()
                self._callback(module)

            loader.exec_module = execute_then_call_back
        return spec
