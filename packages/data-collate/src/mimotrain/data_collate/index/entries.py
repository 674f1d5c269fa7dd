"""Reads a source's files as entries: records and pieces of text, pickled for the workers that tokenize them."""

import pickle
from collections.abc import Iterator, Sequence
from itertools import chain, pairwise
from pathlib import Path
from typing import NamedTuple

from ..chat.samples import text_pieces
from ..memory import naming_memory_errors, raise_if_out_of_memory
from ..readers.base import ReadOptions, RecordReader
from ..readers.csv_table import CsvReader
from ..readers.text_stream import PlainTextReader, read_chunks
from ..settings import DataError
from ..sources.data_files import DataFile


class RawRecord(NamedTuple):
    """A record as its reader gave it."""

    name: str
    """Its file and position."""
    value: object
    media_root: str
    from_cells: bool
    """Whether its file holds numbers as text, as a CSV table does."""


class TextPiece(NamedTuple):
    """A piece of a plain text file."""

    name: str
    text: str
    is_first: bool
    is_last: bool


def read_entries(files: Sequence[DataFile], options: ReadOptions) -> Iterator[bytes]:
    """Yields each entry pickled, which measures it, and keeps it from a `preprocess` that reuses its objects."""
    for file in files:
        if isinstance(file.reader, RecordReader):
            for position, value in file.records(options):
                record = RawRecord(
                    f"{file.name}, {position}", value, file.media_root, isinstance(file.reader, CsvReader)
                )
                try:
                    entry = pickle.dumps(record)
                except Exception as error:  # `preprocess` may return any object.
                    with naming_memory_errors(record.name):
                        raise_if_out_of_memory(error)
                    entry = pickle.dumps(record._replace(value=DataError(f"it is not plain data: {error}")))
                yield entry
        elif isinstance(file.reader, PlainTextReader) and any(map(str.strip, read_chunks(Path(file.name)))):
            pieces = pairwise(chain(text_pieces(read_chunks(Path(file.name))), [None]))
            for number, (text, following) in enumerate(pieces):
                yield pickle.dumps(TextPiece(file.name, text or "", is_first=not number, is_last=following is None))
