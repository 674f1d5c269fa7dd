"""Cuts long documents into pieces for the tokenizer, and documents with media into samples."""

import re
from collections.abc import Iterable, Iterator

from ..sample import Sample
from ..settings import DataError

_PIECE_CHARACTERS = 1 << 18
_LONGEST_PIECE = 1 << 22
_LINE_START = re.compile(r"(?<=\n)\S")
_WORD_END = re.compile(r"(?<=\S) |\Z")


def text_pieces(chunks: Iterable[str]) -> Iterator[str]:
    """Yields a document's text in pieces that are tokenized apart. There is at least one."""
    # The tokenizer holds hundreds of bytes per token while it works, so a long text goes in between lines, or words.
    text = ""
    for chunk in chunks:
        text += chunk
        while cut := _LINE_START.search(text, _PIECE_CHARACTERS, _LONGEST_PIECE) or (
            len(text) > _LONGEST_PIECE and _WORD_END.search(text, _PIECE_CHARACTERS, _LONGEST_PIECE)
        ):
            yield text[: cut.start()]
            text = text[cut.start() :]
    yield text


def cut_document(document: Sample, seq_length: int) -> list[Sample]:
    """Returns consecutive samples of at most `seq_length` tokens, cut anywhere but inside a media item."""
    samples, start = [], 0
    while start < len(document):
        end = min(start + seq_length, len(document))
        for item in document.media:
            if (size := len(item.tokens)) > seq_length:
                raise DataError(f"{item.path} needs {size} tokens, but data.seq_length is {seq_length}. Raise it.")
            if item.tokens.start < end < item.tokens.stop:
                end = item.tokens.start
        media = tuple(item._replace(start=item.start - start) for item in document.media if start <= item.start < end)
        samples.append(Sample(document.tokens[start : end + 1], document.targets[start:end], media))
        start = end
    return samples
