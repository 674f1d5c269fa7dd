"""Reads a source's files as entries: records and pieces of text, pickled for the workers that tokenize them."""

import pickle
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, groupby, pairwise
from pathlib import Path
from typing import NamedTuple

from ..chat.samples import text_pieces
from ..memory import naming_memory_errors, raise_if_out_of_memory
from ..readers.base import ReadOptions, RecordReader
from ..readers.csv_table import CsvReader
from ..readers.text_stream import PlainTextReader, read_chunks
from ..settings import DataError
from ..sources.data_files import DataFile, whole_of
from .sides import is_held_out, key_of, passages


class RawRecord(NamedTuple):
    """A record as its reader gave it."""

    name: str
    """Its file and position."""
    value: object
    media_root: str
    from_cells: bool
    """Whether its file holds numbers as text, as a CSV table does."""
    first_part: bytes | None = None
    """Under `data.valid_fraction`, the entry of the first record that `preprocess` has made of the same one."""


class TextPiece(NamedTuple):
    """A piece of a plain text file."""

    name: str
    text: str
    is_first: bool
    is_last: bool
    is_held_out: bool


def read_entries(files: Sequence[DataFile], options: ReadOptions, valid_fraction: float | None) -> Iterator[bytes]:
    """Yields each entry pickled, which measures it, and keeps it from a `preprocess` that reuses its objects."""
    for file in files:
        if isinstance(file.reader, RecordReader):
            yield from _record_entries(file, options, links_parts=bool(valid_fraction and file.preprocess))
        elif isinstance(file.reader, PlainTextReader) and any(map(str.strip, read_chunks(Path(file.name)))):
            yield from _text_entries(file.name, valid_fraction)


def _record_entries(file: DataFile, options: ReadOptions, links_parts: bool) -> Iterator[bytes]:
    first_parts: dict[str | None, bytes] = {}  # Only the latest record's, by its position.
    for position, value in file.records(options):
        whole = whole_of(position) if links_parts else None
        from_cells = isinstance(file.reader, CsvReader)
        record = RawRecord(f"{file.name}, {position}", value, file.media_root, from_cells, first_parts.get(whole))
        try:
            entry = pickle.dumps(record)
        except Exception as error:  # `preprocess` may return any object.
            with naming_memory_errors(record.name):
                raise_if_out_of_memory(error)
            entry = pickle.dumps(record._replace(value=DataError(f"it is not plain data: {error}")))
        if whole is not None and whole not in first_parts:
            first_parts = {whole: entry}
        yield entry


def _text_entries(path: str, valid_fraction: float | None) -> Iterator[bytes]:
    """Yields a text file as one document or, under `valid_fraction`, one for each run of passages on one side."""
    chunks = read_chunks(Path(path))
    if not valid_fraction:
        yield from _document_entries(path, chunks, held_out=False)
        return
    sides = groupby(passages(text_pieces(chunks)), lambda passage: is_held_out(key_of(passage[1]), valid_fraction))
    for held_out, run in sides:
        line, first = next(run)
        texts = chain([first], (text for _, text in run))
        yield from _document_entries(f"{path}, line {line}" if line > 1 else path, texts, held_out)


def _document_entries(name: str, chunks: Iterable[str], held_out: bool) -> Iterator[bytes]:
    for number, (text, following) in enumerate(pairwise(chain(text_pieces(chunks), [None]))):
        piece = TextPiece(name, text or "", is_first=not number, is_last=following is None, is_held_out=held_out)
        yield pickle.dumps(piece)
