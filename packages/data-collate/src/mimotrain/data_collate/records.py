"""Splits JSON or JSON Lines into records, whichever the file's name says it is."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from .settings import DataError

# Not strict: a tab typed inside a string has only one meaning.
_DECODER = json.JSONDecoder(strict=False)
_NOT_SPACE = re.compile(r"\S")


def read_records(path: Path, text: str) -> Iterator[tuple[str, object]]:
    """Yield each record's name and value. A broken line of JSON Lines spoils only itself: its value is a DataError."""
    try:
        for position, value in _lines(text) if _is_json_lines(text) else _documents(text):
            record_id = value.get("id") if isinstance(value, dict) else None
            yield f"{path}, {position}" + ("" if record_id is None else f" (id {record_id!r:.80})"), value
    except json.JSONDecodeError as error:
        raise DataError(f"{path}, line {error.lineno}: {_describe(error)}") from error


def _is_json_lines(text: str) -> bool:
    if re.match(r"\s*\[", text):
        return False
    # Two lines are tried, because the first may be the broken one.
    return any(isinstance(value, dict) for _, value in islice(_lines(text), 2))


def _lines(text: str) -> Iterator[tuple[str, object]]:
    # Not splitlines(), which also breaks at separators that JSON allows inside strings.
    for number, line in enumerate(text.split("\n"), start=1):
        if line.strip():
            try:
                yield f"line {number}", _DECODER.decode(line)
            except json.JSONDecodeError as error:
                yield f"line {number}", DataError(_describe(error))


def _documents(text: str) -> Iterator[tuple[str, object]]:
    """Read one array, or several arrays or indented objects in a row."""
    number = end = 0
    while start := _NOT_SPACE.search(text, end):
        document, end = _DECODER.raw_decode(text, start.start())
        for value in document if isinstance(document, list) else [document]:
            number += 1
            yield f"record {number}", value


def _describe(error: json.JSONDecodeError) -> str:
    near = error.doc[max(error.pos - 20, 0) : error.pos + 20]
    return f"invalid JSON at column {error.colno}, near {near!r}: {error.msg.removesuffix(' at')}."
