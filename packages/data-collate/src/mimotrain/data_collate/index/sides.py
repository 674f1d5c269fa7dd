"""Tells from its content alone whether `data.valid_fraction` holds a record out, or a passage of a text file.

Stored runs depend on these hashes: a change to any of them gives a resumed run other training samples.
"""

import hashlib
import io
import zlib
from collections.abc import Iterable, Iterator
from itertools import chain, takewhile

from ..modalities.files import MediaFile
from ..records.base import Conversation, Document
from ..settings import DataError

type Key = bytes
"""The hash of an image, a clip, a prompt or a text. Its first half orders keys, and its second half gives the side."""

WHOLE_FILE_CHARACTERS = 1 << 15
_MEAN_PASSAGE_CHARACTERS = 1 << 11
_LONGEST_PASSAGE = 1 << 18
_SPAN_BYTES = 1 << 14


def key_of(content: str | bytes) -> Key:
    data = content.strip().encode(errors="surrogatepass") if isinstance(content, str) else content
    return hashlib.blake2b(data, digest_size=16).digest()


def is_held_out(key: Key, fraction: float) -> bool:
    """Tells a key's side. What one fraction holds out, every larger one does too."""
    return int.from_bytes(key[8:]) < fraction * 2**64


def media_keys(content: Conversation | Document) -> list[Key]:
    """Returns a key for each of a record's images, clips and videos. Every part of one recording has the same."""
    try:
        return [_file_key(file) for files in content.files.values() for file in files]
    except OSError as error:
        raise DataError(f"{error.filename} cannot be read: {error.strerror}.") from error


def text_key(content: Conversation | Document) -> Key:
    """Returns the key of a document's text, or of a conversation's prompt, so that all answers to it share a side."""
    if isinstance(content, Document):
        return key_of("".join(part.text for part in content.parts))
    prompt = list(takewhile(lambda turn: not turn.trained, content.turns))
    has_question = any(turn.role == "user" and turn.text.strip() for turn in prompt)
    return key_of("\0".join(turn.text.strip() for turn in (prompt if has_question else content.turns)))


def _file_key(file: MediaFile) -> Key:
    """Hashes a file's size, start, middle and end. That tells files apart, and spares reading hours of video."""
    if file.frames:
        return key_of(b"".join(map(_file_key, file.frames)))
    with open(opened, "rb") if isinstance(opened := file.opened(), str) else opened as stream:
        size = stream.seek(0, io.SEEK_END)
        spans = [b"%d " % size]
        for start in (0, size // 2, max(0, size - _SPAN_BYTES)):
            stream.seek(start)
            spans.append(stream.read(_SPAN_BYTES))
    return key_of(b"".join(spans))


def passages(pieces: Iterator[str]) -> Iterator[tuple[int, str]]:
    """Cuts a text file, given as its `text_pieces`, into passages. Yields each with the number of its first line."""
    first = next(pieces)
    if len(first) <= WHOLE_FILE_CHARACTERS:  # Only the last piece can be so short.
        yield 1, first
    else:
        yield from _cut(line for piece in chain([first], pieces) for line in io.StringIO(piece, newline="\n"))


def _cut(lines: Iterable[str]) -> Iterator[tuple[int, str]]:
    """A line's own hash decides whether it opens a passage, so an edit moves no cut but those in the edited lines."""
    passage: list[str] = []
    first_line, size = 1, 0
    for line in lines:
        text = line.strip()
        opens = zlib.crc32(text.encode()) % _MEAN_PASSAGE_CHARACTERS < len(text) or size > _LONGEST_PASSAGE
        if opens and size and text:
            yield first_line, "".join(passage)
            passage, first_line, size = [], first_line + len(passage), 0
        passage.append(line)
        size += len(text)
    yield first_line, "".join(passage)
