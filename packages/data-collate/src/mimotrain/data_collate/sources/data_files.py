"""Resolves a source into the files or data set that it reads, its `preprocess`, and what identifies them."""

import hashlib
import importlib
import os
import re
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import TypeGuard

from ..memory import naming_memory_errors, raise_if_out_of_memory
from ..modalities.files import file_stamp
from ..readers.arrow_tables import DatasetReader, saved_folder
from ..readers.base import Reader, ReadOptions, RecordReader, Records
from ..readers.json_records import is_turn
from ..settings import DataError, DataSettings, Source
from .discovery import find_files


class Preprocess:
    """The user's function from a record to none, one or several, named as FILE.py:FUNCTION or MODULE:FUNCTION.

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

    def __call__(self, file: str, records: Records) -> Records:
        for position, record in records:
            where = position
            try:
                result = record if isinstance(record, DataError) else self._function(record)
                if not _is_several(result):
                    if result is not None:
                        yield position, result
                    continue
                # One at a time, because a generator may change the record that it has just yielded.
                for number, each in enumerate(result, start=1):
                    if each is not None:
                        yield f"{position}, part {number}", each
                    where = f"{position}, part {number + 1}"
            except Exception as error:
                with naming_memory_errors(f"{file}, {where}"):
                    raise_if_out_of_memory(error)
                yield where, DataError(f"preprocess {self._name} raised {type(error).__name__}: {error}")


def whole_of(position: str) -> str | None:
    """Returns the position of the record that `Preprocess` has made this one a part of, if it has."""
    found = re.fullmatch(r"(.*), part \d+", position)
    return found[1] if found else None


def _is_several(result: object) -> TypeGuard[Iterable[object]]:
    """Tells several records from one. A list of turns is one conversation."""
    if isinstance(result, list):
        return not any(map(is_turn, result))
    return isinstance(result, tuple | Iterator)


@dataclass(frozen=True)
class DataFile:
    """One file of a source, or one split of a Hugging Face data set, with the way to read it."""

    name: str
    """The file's path, or the data set's name and split."""
    reader: Reader
    media_root: str
    """The absolute folder that its media paths are relative to."""
    identity: object
    """JSON that changes whenever its records may have."""
    preprocess: Preprocess | None

    def records(self, options: ReadOptions) -> Records:
        """Yields the records, after `preprocess`."""
        assert isinstance(self.reader, RecordReader)
        if not self.preprocess:
            return self.reader.records(Path(self.name), options)
        return self.preprocess(self.name, self.reader.records(Path(self.name), replace(options, known_columns=())))


def find_data_files(source: Source, settings: DataSettings, warn: Callable[[str], None]) -> list[DataFile]:
    """Returns a source's files in the order of their samples. Synthetic data has none."""
    if source.synthetic:
        return []
    preprocess = Preprocess(source.preprocess) if source.preprocess else None

    def data_file(name: str, reader: Reader, folder: str | Path, version: str | None = None) -> DataFile:
        root = os.path.abspath(os.path.expanduser(source.media_root or settings.media_root or folder))
        files = filter(os.path.exists, reader.files_read(Path(name)))
        # The change time, because a copy that keeps modification times can leave the size alike too.
        stamps = [[os.path.abspath(file), *file_stamp(file), os.stat(file).st_ctime_ns] for file in files]
        identity = [name, type(reader).__name__, root, stamps, version, preprocess and preprocess.identity]
        return DataFile(name, reader, root, identity, preprocess)

    if source.dataset or saved_folder(source):
        if source.format:
            raise DataError(f"{source} is a saved data set, which takes no format. Remove it.")
        dataset = DatasetReader(source)
        return [data_file(f"{source} ({source.split or 'train'})", dataset, _folder_of(source), dataset.fingerprint)]
    if source.split:
        raise DataError(f"{source} has no splits, because `save_to_disk` did not write it. Remove split.")
    files = []
    for path, reader in find_files(str(source), source.format, warn):
        if not isinstance(reader, RecordReader) and (preprocess or source.columns):
            raise DataError(f"{path} holds no records, so it takes neither preprocess nor columns.")
        files.append(data_file(str(path), reader, path if reader.reads_folder else path.parent))
    return files


def _folder_of(source: Source) -> str:
    """Returns the data set's own folder, or else that of its first file."""
    if os.path.isdir(folder := os.path.expanduser(str(source))):
        return folder
    first = source.data_files if isinstance(source.data_files, str) else next(iter(source.data_files or ()), "")
    return os.path.dirname(first.partition("*")[0])


def _run_file(file: str) -> ModuleType:
    """Runs a Python file, and returns it as a module."""
    # Compiled from source, because bytecode is taken as current after an edit within the same second.
    module = sys.modules["_mimotrain_preprocess"] = ModuleType("_mimotrain_preprocess")
    module.__file__ = os.path.expanduser(file)
    exec(compile(Path(module.__file__).read_bytes(), module.__file__, "exec"), vars(module))
    return module
