"""Reads samples back from a store, in parts: runs of samples of one kind."""

from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np

from ..modalities.files import Span
from ..readers.megatron import TokenFile
from ..sample import MediaItem, Sample
from .store import Store


class Part(Protocol):
    """Samples numbered from 0."""

    count: int

    def sample(self, number: int) -> Sample: ...

    def name_of(self, number: int) -> str: ...

    def turns(self, number: int) -> tuple[str, str] | None: ...


@dataclass
class _Records:
    store: Store
    first: int
    count: int

    def sample(self, number: int) -> Sample:
        store, row = self.store, self.first + number
        media = (
            MediaItem(*item)._replace(content=self._content(content)) for *item, content in self._details(number)[2]
        )
        return Sample(store.row("tokens", row, np.int32), store.row("flags", row, np.bool_), tuple(media))

    def name_of(self, number: int) -> str:
        return self._details(number)[0]

    def turns(self, number: int) -> tuple[str, str] | None:
        exchange = self._details(number)[1]
        return (exchange[0], exchange[1]) if exchange else None

    def _details(self, number: int) -> Any:
        return self.store.json("details", self.first + number)

    def _content(self, kept: int | list | None) -> memoryview | Span | None:
        return self.store.row("media", kept).data if isinstance(kept, int) else Span(*kept) if kept else None


@dataclass
class _Windows:
    """Every token but the first is a target exactly once. The last window is short: packing makes that free."""

    store: Store
    first: int
    tokens: int
    count: int
    seq_length: int
    file: TokenFile | None
    """Holds the tokens, if the store does not."""
    name: str

    def sample(self, number: int) -> Sample:
        start = number * self.seq_length
        span = slice(self.first + start, self.first + min(start + self.seq_length + 1, self.tokens))
        tokens = self.file[span] if self.file else self.store.column("text", np.int32)[span]
        return Sample(tokens, np.ones(len(tokens) - 1, dtype=np.bool_))

    def name_of(self, number: int) -> str:
        start = self.first + number * self.seq_length
        if self.file:
            return f"{self.name}, from token {start + 1}"
        starts = self.store.column("document-starts", np.int64)
        document = int(np.searchsorted(starts, start, side="right")) - 1
        return f"{self.store.json('documents', document)}, from token {start - starts[document] + 1}"

    def turns(self, number: int) -> None:
        return None


def read_parts(store: Store, seq_length: int) -> list[Part]:
    parts: list[Part] = []
    for part in store.manifest["parts"]:
        if part["kind"] == "records":
            parts.append(_Records(store, part["first"], part["count"]))
        else:
            file = TokenFile(part["path"]) if part["kind"] == "tokenized" else None
            parts.append(
                _Windows(
                    store, part.get("first", 0), part["tokens"], part["count"], seq_length, file, part.get("name", "")
                )
            )
    return parts
