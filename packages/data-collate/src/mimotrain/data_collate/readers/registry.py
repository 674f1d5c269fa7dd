"""Lists the file formats, and chooses one for a file."""

import os
import re
from pathlib import Path

from .base import Reader
from .csv_table import CsvReader
from .json_records import JsonReader
from .megatron import MegatronReader
from .parquet import ParquetReader
from .plain_text import PlainTextReader
from .text_stream import read_chunks
from .webdataset import WebDatasetReader

READERS: dict[str, Reader] = {
    "json": JsonReader(),
    "csv": CsvReader(),
    "parquet": ParquetReader(),
    "webdataset": WebDatasetReader(),
    "megatron": MegatronReader(),
    "text": PlainTextReader(),
}

BY_SUFFIX = {suffix: reader for reader in READERS.values() for suffix in reader.suffixes}

_RECORD_START = re.compile(r'\s*(\[\s*)?\{\s*".*\b(conversations|messages|caption|text)"\s*:', re.DOTALL)
_TABLE_START = re.compile(r'(?=.*\b(image|audio)s?\b)(?=.*\b(caption|text)\b)"?\w+"?([,;|\t] ?"?\w+"?)+$', re.I | re.M)


def reader_for(path: Path) -> Reader:
    """Returns the reader for a file's extension, except that records in a text file are not taken for prose."""
    reader = BY_SUFFIX.get(suffix_of(path), READERS["text"])
    if reader is not READERS["text"]:
        return reader
    start = next(read_chunks(path), "")[:4096]
    return READERS["json" if _RECORD_START.match(start) else "csv" if _TABLE_START.match(start) else "text"]


def suffix_of(path: Path) -> str:
    """Returns a file's extension in lower case, looking past that of a compression."""
    return os.path.splitext(path.name.lower().removesuffix(".gz"))[1]
