"""Change other modules without importing them, and without letting a failure of ours reach the program."""

from __future__ import annotations

import sys
from functools import update_wrapper, wraps

TYPE_CHECKING = False  # `typing` takes longer to import than the whole probe
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

_patches: dict[str, list[Callable[[Any], None]]] = {}


def never_fails(function: Callable[..., Any]) -> Callable[..., Any]:
    """Make a function return None where it would have raised."""

    @wraps(function)
    def guarded(*args: Any) -> Any:
        try:
            return function(*args)
        except Exception:
            return None

    return guarded


def replacing(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """A decorator that puts a function in the place of `owner.name`, with the name and signature of the old one."""
    return lambda function: setattr(owner, name, wraps(getattr(owner, name))(function))


class Plain:
    """Stands in for a function that is written in C. Like that, it does not become a method if a class holds it."""

    def __init__(self, original: Any, function: Callable[..., Any]) -> None:
        update_wrapper(self, original)
        self._function = function

    def __call__(self, /, *args: Any, **options: Any) -> Any:
        return self._function(*args, **options)

    def __reduce__(self) -> Any:
        return vars(self)["__name__"]  # it is copied and pickled by name


def when_imported(name: str, patch: Callable[[Any], None]) -> None:
    """Call `patch` with a module as soon as the program has imported it."""
    if _Finder not in sys.meta_path:
        sys.meta_path.insert(0, _Finder)
    _patches.setdefault(name, []).append(never_fails(patch))
    if name in sys.modules:
        _patches[name][-1](sys.modules[name])


def when_loop_is_imported(patch: Callable[[Any], None]) -> None:
    """Call `patch` with the class of each kind of event loop."""
    when_imported("asyncio.base_events", lambda module: patch(module.BaseEventLoop))
    when_imported("uvloop", lambda module: patch(module.Loop))


class _Finder:
    """Lets the other finders find a module, and gives it a `_Loader` if it is to be patched."""

    _finding: set[str] = set()  # another finder may do just as this one does, and ask it in turn

    @classmethod
    def find_spec(cls, name: str, path: Any = None, target: Any = None) -> Any:
        if name not in _patches or name in cls._finding:
            return None
        cls._finding.add(name)
        try:
            specs = (finder.find_spec(name, path, target) for finder in sys.meta_path if hasattr(finder, "find_spec"))
            spec: Any = next(filter(None, specs), None)
        finally:
            cls._finding.discard(name)
        if spec and hasattr(spec.loader, "exec_module"):
            spec.loader = _Loader(name, spec.loader)
        return spec


class _Loader:
    """Stands in for a module's real loader until the module runs."""

    def __init__(self, name: str, loader: Any) -> None:
        self._name, self._loader = name, loader

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__spec__.loader = module.__loader__ = self._loader
        self._loader.exec_module(module)
        for patch in _patches[self._name]:
            patch(module)
