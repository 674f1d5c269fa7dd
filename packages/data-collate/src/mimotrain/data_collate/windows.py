"""Plain text as samples: documents joined by EOS, and cut into windows."""

import bisect
import re
from collections.abc import Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

from .sample import Sample
from .vocabulary import Vocabulary

_PIECE_CHARACTERS = 1 << 18
_LINE_START = re.compile(r"(?<=\n)\S")


class TextWindows:
    """Every token but the first is a target exactly once. The last window is short: packing makes that free."""

    def __init__(self, documents: Sequence[tuple[str, NDArray[np.int32]]], seq_length: int) -> None:
        self._names = [name for name, _ in documents]
        self._starts = np.cumsum([0, *(len(tokens) for _, tokens in documents)]).tolist()
        self._tokens = np.concatenate([tokens for _, tokens in documents])
        self._seq_length = seq_length

    def __len__(self) -> int:
        return len(range(0, len(self._tokens) - 1, self._seq_length))

    def sample(self, number: int) -> Sample:
        start = number * self._seq_length
        tokens = self._tokens[start : start + self._seq_length + 1]
        return Sample(tokens, np.ones(len(tokens) - 1, dtype=np.bool_))

    def name_of(self, number: int) -> str:
        start = number * self._seq_length
        document = bisect.bisect_right(self._starts, start) - 1
        return f"{self._names[document]}, from token {start - self._starts[document] + 1}"

    def turns(self, number: int) -> None:
        return None


def encode_document(text: str, vocabulary: Vocabulary) -> NDArray[np.int32]:
    pieces = [vocabulary.real_ids(vocabulary.encode(piece)) for piece in _pieces(text)]
    start, end = np.array(vocabulary.document_start, dtype=np.int32), np.array([vocabulary.eos_id], dtype=np.int32)
    return np.concatenate([start, *pieces, end])


def _pieces(text: str) -> Iterator[str]:
    # The tokenizer holds hundreds of bytes per token while it works, so a long file goes in between lines.
    start = 0
    while cut := _LINE_START.search(text, start + _PIECE_CHARACTERS):
        yield text[start : cut.start()]
        start = cut.start()
    yield text[start:]
