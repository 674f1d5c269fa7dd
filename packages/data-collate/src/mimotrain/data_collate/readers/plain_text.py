"""Reads a text file as one document."""

from collections.abc import Iterator
from pathlib import Path

from .base import Reader
from .text_stream import read_chunks


class PlainTextReader(Reader):
    """Prose of any size, with its spaces and blank lines as they are."""

    title = "text"
    suffixes = (".txt", ".text", ".md", ".rst")

    def chunks(self, path: Path) -> Iterator[str]:
        """Yields the document's text, about a megabyte at a time."""
        return read_chunks(path)
