"""Writes blocks of samples to one store, source by source, and keeps what its manifest says of them."""

import hashlib
from collections.abc import Collection, Sequence
from pathlib import Path

import numpy as np

from ..readers.megatron import MegatronReader, TokenFile
from ..sources.data_files import DataFile
from .block import IndexBlock
from .cache import ReportProgress
from .notes import Notes
from .store import Columns, StoreWriter

_WINDOWS_AT_ONCE = 1 << 20


class SideWriter:
    """Fills the store of all samples or, under `data.valid_fraction`, that of the training or the held-out ones."""

    def __init__(self, writer: StoreWriter, encoders: Collection[str], seq_length: int, tokenizer_size: int) -> None:
        self._writer, self._encoders = writer, encoders
        self._seq_length, self._tokenizer_size = seq_length, tokenizer_size
        self.sizes: list[int] = []
        """Each finished source's samples."""
        self.warnings: list[str] = []
        self.keys = bytearray()
        """Eight bytes for each image, clip, prompt or text by which `data.valid_fraction` knows the records."""
        self._sections: list[dict[str, object]] = []
        self._fingerprints: list[dict[str, object]] = []
        self._all_notes = Notes()
        self._start_source()

    def write(self, columns: Columns, notes: Notes | None = None) -> None:
        """Appends a block to the current source."""
        self.keys += columns.data.pop("keys", b"")
        shifts = {
            "bad": self._count("lengths", 4),
            "document-starts": self._count("text", 4),
            "first-media": self._count("media.ends", 8),
        }
        self._writer.extend(columns, shifts)
        for column, digest in self._hashes.items():
            digest.update(columns.data.get(column, b""))
        if notes:
            self._notes.merge(notes)

    def finish_source(self, name: str, files: Sequence[DataFile], progress: ReportProgress) -> None:
        """Adds the windows of the source's text and of its .bin/.idx pairs, and its sections."""
        records = self._count("tokens.ends", 8) - self._first_record
        self._sections.append({"kind": "records", "first": self._first_record, "count": records})
        self._add_windows({"kind": "text", "first": self._first_token}, self._count("text", 4) - self._first_token)
        for file in files:
            if isinstance(file.reader, MegatronReader):
                progress(f"Checking {file.name}", 0, 0)
                path, size = str(Path(file.name).absolute()), self._tokenizer_size
                section = {"kind": "tokenized", "name": file.name, "path": path, "tokenizer_size": size}
                self._add_windows(section, (tokens := TokenFile(file.name, size)).check())
                self._hashes["text"].update(tokens.digest())
        hashes = {"records_hash": self._hashes["digests"].hexdigest(), "text_hash": self._hashes["text"].hexdigest()}
        self._fingerprints.append({"records": records, **hashes})
        self.sizes.append(self._count("lengths", 4) - sum(self.sizes))
        self.warnings += self._notes.warnings(name, self._seq_length)
        self._all_notes.merge(self._notes)
        self._start_source()

    def finish(self, manifest: dict[str, object]) -> None:
        """Completes the store. `manifest` has what is the same for both sides."""
        own = {
            "sections": self._sections,
            "sources": self.sizes,
            "warnings": self.warnings,
            "conversations": self._all_notes.conversations,
            "videos": self._all_notes.videos,
            "fingerprints": self._fingerprints,
        }
        self._writer.finish(own | manifest)

    @property
    def list_columns(self) -> set[str]:
        """The kept columns in which some finished source has a value that is no number."""
        return self._all_notes.list_columns

    def _start_source(self) -> None:
        self._notes = Notes()
        self._first_record, self._first_token = self._count("tokens.ends", 8), self._count("text", 4)
        self._hashes = {"digests": hashlib.sha256(), "text": hashlib.sha256()}
        """Of the current source's part of these columns."""

    def _count(self, column: str, item_bytes: int) -> int:
        """Returns the number of values written to a column so far."""
        return self._writer.sizes[column] // item_bytes

    def _add_windows(self, section: dict[str, object], tokens: int) -> None:
        """Adds the sizes of the windows that a sequence of `tokens` tokens is cut into."""
        starts = range(0, tokens - 1, self._seq_length)
        for first in range(0, len(starts), _WINDOWS_AT_ONCE):
            some, block = starts[first : first + _WINDOWS_AT_ONCE], IndexBlock(self._encoders)
            lengths = np.minimum(tokens - 1 - np.arange(some.start, some.stop, some.step), self._seq_length)
            block.add_windows(lengths.astype(np.int32))
            self.write(block.columns)
        self._sections.append(section | {"tokens": tokens, "count": len(starts)})
