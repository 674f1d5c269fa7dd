"""Knows a forward step by its name and its content, so that a checkpoint can tell it from another."""

import functools
import hashlib
import inspect
import sys
from collections.abc import Iterator
from pathlib import Path
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Self

from pydantic import BaseModel

_PLAIN = (bool, int, float, complex, str, bytes, type(None))


class ObjectiveIdentity(BaseModel, frozen=True):
    """What a checkpoint keeps of what its run minimises."""

    name: str
    """The config's `objective.type`, or a forward step as FILE.py:NAME, without its folder."""
    code: str | None = None
    """A hash of a forward step's compiled code, and of the user's code that it refers to."""
    values: str | None = None
    """A hash of the numbers and strings that this code is given: by a partial, a closure, an object or a global."""
    python: str | None = None
    """The version that compiled the code."""

    @classmethod
    def of_step(cls, step: object) -> Self:
        named = _named_part(step)
        content = _Content(package=str(named.__module__).partition(".")[0])  # Code from `exec` may have no module.
        content.add(step)
        # By its file, because a script is __main__ when it is run, and has another name when it is imported.
        file = getattr(sys.modules.get(named.__module__), "__file__", None)
        return cls(
            name=f"{Path(file).name if file else named.__module__}:{named.__qualname__}",
            code=_digest(content.code),
            values=_digest(content.values),
            python=f"{sys.version_info.major}.{sys.version_info.minor}",
        )

    def __str__(self) -> str:
        return f"the forward step {self.name}" if self.code else f"the objective {self.name}"


def _named_part(step: object) -> FunctionType | type:
    """Returns the function inside any partials and decorators, or else a callable object's class."""
    if isinstance(step, functools.partial):
        return _named_part(step.func)
    if isinstance(step, MethodType):
        return _named_part(step.__func__)
    if wrapped := getattr(step, "__wrapped__", None):
        return _named_part(wrapped)
    return step if isinstance(step, FunctionType) else type(step)


class _Content:
    """Collects the code and the plain values that can be reached from a step, up to the installed libraries.

    Lists and dicts are left out, because steps keep their state in those.
    """

    def __init__(self, package: str) -> None:
        self.code: list[object] = []
        self.values: list[object] = []
        self._package = package
        self._seen_ids: set[int] = set()

    def add(self, value: object) -> None:
        if isinstance(value, _PLAIN):
            self.values.append(value)
        elif isinstance(value, tuple):
            for each in value:
                self.add(each)
        elif isinstance(value, MethodType):
            self.add((value.__func__, value.__self__))
        elif id(value) not in self._seen_ids:
            self._seen_ids.add(id(value))
            self.add(tuple(self._parts(value)))

    def _parts(self, value: object) -> Iterator[object]:
        if isinstance(value, functools.partial):
            yield from (value.func, value.args, tuple(sorted(value.keywords.items())))
        elif isinstance(value, FunctionType | type) and not self._is_users(_home(value)):
            self.code.append(value.__qualname__)
        elif isinstance(value, FunctionType):
            self.code.append(_instructions(value.__code__))
            yield from self._referred_to(value)
        elif isinstance(value, type):
            yield from (each for name, each in vars(value).items() if callable(each) or not name.startswith("__"))
            yield value.__bases__
        elif self._is_users(type(value).__module__):
            yield type(value)
            yield from getattr(value, "__dict__", {}).values()
        elif isinstance(value, staticmethod | classmethod):
            yield value.__func__
        # Statically, because a lazy module or a proxy would act on any name that it is asked for.
        if callable(wrapped := inspect.getattr_static(value, "__wrapped__", None)):
            yield wrapped

    def _referred_to(self, function: FunctionType) -> Iterator[object]:
        yield from function.__defaults__ or ()
        yield from (function.__kwdefaults__ or {}).values()
        for cell in function.__closure__ or ():
            try:
                yield cell.cell_contents
            except ValueError:  # Its variable has not been assigned yet.
                continue
        names = [name for name in _names(function.__code__) if not name.startswith("__")]
        for found in (function.__globals__[name] for name in names if name in function.__globals__):
            if not isinstance(found, ModuleType):
                yield found
            elif self._is_users(found.__name__):
                yield from (vars(found)[name] for name in names if name in vars(found))

    def _is_users(self, module: str | None) -> bool:
        """Tells whether a module belongs to the step's own package, or else to none that is installed."""
        package = str(module).partition(".")[0]
        if package == "mimotrain" or package in sys.stdlib_module_names:
            return False
        folders = Path(getattr(sys.modules.get(package), "__file__", None) or "").parts
        return package == self._package or {"site-packages", "dist-packages"}.isdisjoint(folders)


def _home(value: FunctionType | type) -> str | None:
    """Returns the module with the code. A decorator's wrapper has the `__module__` of what it wraps."""
    return value.__module__ if isinstance(value, type) else value.__globals__.get("__name__")


def _instructions(constant: object) -> object:
    """Returns what code does, without its name, its file or its line numbers."""
    if isinstance(constant, CodeType):
        return constant.co_code, constant.co_names, [_instructions(each) for each in constant.co_consts]
    # The order of a set differs between processes.
    return sorted(map(repr, constant)) if isinstance(constant, frozenset) else constant


def _names(code: CodeType) -> list[str]:
    return [*code.co_names, *(name for each in code.co_consts if isinstance(each, CodeType) for name in _names(each))]


def _digest(parts: list[object]) -> str:
    return hashlib.sha256(repr(parts).encode()).hexdigest()[:16]
