"""Stores named columns as files in a folder: appended to while an index is built, and then memory-mapped."""

import json
import mmap
import os
import sys
import zlib
from array import array
from collections import Counter, defaultdict
from collections.abc import Buffer, Mapping
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

_MANIFEST = "manifest.json"
_HELD_OUT = "held-out"
_JSON = json.JSONEncoder(check_circular=False)


class Columns:
    """A block of a store's columns, in memory. A column of rows has their ends, in bytes, in `NAME.ends`."""

    def __init__(self) -> None:
        self.data: defaultdict[str, bytearray] = defaultdict(bytearray)

    def append(self, column: str, values: Buffer) -> None:
        self.data[column] += memoryview(values)

    def add_row(self, column: str, values: Buffer) -> None:
        """Appends a row of any length, for `Store.row`."""
        rows = self.data[column]
        rows += memoryview(values)
        self.data[f"{column}.ends"] += len(rows).to_bytes(8, sys.byteorder)

    def add_empty_rows(self, column: str, count: int) -> None:
        self.append(f"{column}.ends", array("q", [len(self.data[column])]) * count)

    def add_json(self, column: str, value: object) -> None:
        self.add_row(column, _JSON.encode(value).encode())


class StoreWriter(ExitStack):
    """Writes a new store, block by block. Its files stay open until `finish`, or the end of its `with` block."""

    def __init__(self, folder: Path) -> None:
        super().__init__()
        self._folder = folder
        self._files: dict[str, BinaryIO] = {}
        self.sizes = Counter[str]()
        """Each column's bytes so far."""
        self._checksums = Counter[str]()

    def extend(self, columns: Columns, shifts: Mapping[str, int]) -> None:
        """Appends a block. `shifts` are added to the int64 columns whose values count from the block's start."""
        shifts = {f"{name}.ends": self.sizes[name] for name in columns.data} | dict(shifts)
        for name, data in columns.data.items():
            if name not in self._files:
                self._files[name] = self.enter_context((self._folder / name).open("wb"))
            shifted = (np.frombuffer(data, np.int64) + shifts[name]).tobytes() if name in shifts else data
            self.sizes[name] += self._files[name].write(shifted)
            self._checksums[name] = zlib.crc32(shifted, self._checksums[name])

    def held_out(self) -> "StoreWriter":
        """Starts a second store within this one, for `Store.held_out`. Finish it first."""
        (folder := self._folder / _HELD_OUT).mkdir()
        return self.enter_context(StoreWriter(folder))

    def finish(self, manifest: dict[str, object]) -> None:
        """Closes the columns and writes the manifest, which makes the store complete."""
        for file in self._files.values():
            file.flush()
            os.fsync(file.fileno())  # Or a crash of the machine could leave zeros behind a whole manifest.
        self.close()
        checks = {name: [_written_at(self._folder / name), self._checksums[name]] for name in self._files}
        (self._folder / _MANIFEST).write_text(json.dumps(manifest | {"sizes": self.sizes, "checks": checks}))


class Store:
    """Reads a finished store. It pickles as its path, and all processes on a machine share one copy of its pages."""

    def __init__(self, folder: Path) -> None:
        """Raises OSError or ValueError if the folder is incomplete."""
        self.folder = folder
        self.manifest = json.loads((folder / _MANIFEST).read_text())
        # Mapped at once, so that a run keeps its index if a later start replaces it.
        self._columns = {}
        for column, size in self.manifest["sizes"].items():
            with open(folder / column, "rb") as file:
                self._columns[column] = mmap.mmap(file.fileno(), size, access=mmap.ACCESS_READ) if size else b""
        self._held_out = Store(folder / _HELD_OUT) if self.manifest.get("held_out_sizes") else None

    def held_out(self) -> "Store":
        """Returns the store of the samples that `data.valid_fraction` has kept out of this one."""
        assert self._held_out
        return self._held_out

    def is_damaged(self) -> bool:
        """Tells whether a column has changed. Only those whose files have been touched since the build are read."""
        if self._held_out and self._held_out.is_damaged():
            return True
        return any(
            _written_at(self.folder / name) != written and zlib.crc32(self._columns[name]) != checksum
            for name, (written, checksum) in self.manifest["checks"].items()
        )

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Store, (self.folder,)

    def column(self, name: str, dtype: type) -> NDArray:
        """Returns a whole column as a read-only array. One that was never written is empty."""
        return np.frombuffer(self._columns.get(name, b""), dtype)

    def rows(self, name: str) -> int:
        """Returns the number of a column's rows."""
        return len(self.column(f"{name}.ends", np.int64))

    def row(self, name: str, number: int, dtype: type = np.uint8) -> NDArray:
        ends = self.column(f"{name}.ends", np.int64)
        return self.column(name, np.uint8)[ends[number - 1] if number else 0 : ends[number]].view(dtype)

    def json(self, name: str, number: int) -> Any:
        return json.loads(self.row(name, number).tobytes())


def _written_at(path: Path) -> int:
    return path.stat().st_ctime_ns  # Unlike the time of modification, no program can set it back.
