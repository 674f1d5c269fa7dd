"""Loads a source's `preprocess` function, and applies it to the records."""

import hashlib
import importlib
import os
import sys
from pathlib import Path
from types import ModuleType

from ..readers.base import Records
from ..settings import DataError


class Preprocess:
    """The user's function from a record to a record, named as FILE.py:FUNCTION or MODULE:FUNCTION.

    Its `identity` is JSON that changes with the function's file. A record for which it raises becomes a bad record.
    """

    def __init__(self, name: str) -> None:
        self._name = name
        where, _, function = name.rpartition(":")
        if not where:
            raise DataError(f"preprocess is {name!r}. Write FILE.py:FUNCTION or MODULE:FUNCTION.")
        try:
            module = _run_file(where) if where.endswith(".py") else importlib.import_module(where)
            self._function = getattr(module, function)
        except Exception as error:  # It is the user's code.
            raise DataError(f"preprocess {name} cannot be loaded: {type(error).__name__}: {error}") from error
        file = getattr(module, "__file__", None)
        self.identity = [function, hashlib.sha256(Path(file).read_bytes()).hexdigest() if file else where]

    def __call__(self, records: Records) -> Records:
        for position, record in records:
            try:
                result = record if isinstance(record, DataError) else self._function(record)
            except Exception as error:
                result = DataError(f"preprocess {self._name} raised {type(error).__name__}: {error}")
            if result is not None:
                yield position, result


def _run_file(file: str) -> ModuleType:
    """Runs a Python file, and returns it as a module."""
    # Compiled from source, because bytecode is taken as current after an edit within the same second.
    module = sys.modules["_mimotrain_preprocess"] = ModuleType("_mimotrain_preprocess")
    module.__file__ = os.path.expanduser(file)
    exec(compile(Path(module.__file__).read_bytes(), module.__file__, "exec"), vars(module))
    return module
