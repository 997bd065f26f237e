"""Putting code of ours around the standard library's methods, since it has no hooks for what threads do."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

Method = Callable[..., Any]


def around(owner: object, *names: str) -> Callable[[Method], None]:
    """A decorator. The function takes the place of each named method, and is given the original as well."""

    def install(wrapper: Method) -> None:
        for name in names:
            setattr(owner, name, _wrapped(getattr(owner, name), wrapper))

    return install


def _wrapped(original: Method, wrapper: Method) -> Method:
    @functools.wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        return wrapper(original, *args, **kwargs)

    return method


def when_imported(name: str, action: Callable[[ModuleType], None]) -> None:
    """Call ``action`` on a module, now or once the program imports it. To import asyncio here would slow every rank."""
    if module := sys.modules.get(name):
        action(module)
    else:
        sys.meta_path.insert(0, _ImportHook(name, action))


class _ImportHook:
    """Finds one module as the other finders would, and has its loader call the action afterwards."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self._name = name
        self._action = action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name:
            return None
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            if hasattr(finder, "find_spec") and (spec := finder.find_spec(name, path, target)):
                if hasattr(spec.loader, "exec_module"):
                    around(spec.loader, "exec_module")(self._load)
                return spec
        return None

    def _load(self, exec_module: Method, module: ModuleType) -> None:
        exec_module(module)
        if module.__name__ == self._name:  # one loader may serve many modules
            self._action(module)
