"""Tokenizes a text document piece by piece."""

import re
from collections.abc import Iterable, Iterator

import numpy as np
from numpy.typing import NDArray

from .vocabulary import Vocabulary

_PIECE_CHARACTERS = 1 << 18
_LONGEST_PIECE = 1 << 22
_LINE_START = re.compile(r"(?<=\n)\S")
_WORD_END = re.compile(r"(?<=\S) |\Z")


def encode_document(chunks: Iterable[str], vocabulary: Vocabulary) -> Iterator[NDArray[np.int32]]:
    """Yields a document's ids in pieces: BOS if the tokenizer adds one, the text, and EOS."""
    yield np.array(vocabulary.document_start, dtype=np.int32)
    for piece in _pieces(chunks):
        yield vocabulary.real_ids(vocabulary.encode(piece))
    yield np.array([vocabulary.eos_id], dtype=np.int32)


def _pieces(chunks: Iterable[str]) -> Iterator[str]:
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
