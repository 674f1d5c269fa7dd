"""Reads an index back: the sizes from which every rank plans a step alike, and the samples, in sections of one kind."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from ..modalities.files import MediaFile, MediaItem, Span, TimeRange
from ..modalities.media_encoder import MediaSize
from ..readers.megatron import TokenFile
from ..sample import Sample
from .store import Store

type Section = _Records | _Windows
"""Consecutive samples of one kind, numbered from 0. The methods are those of `Corpus`."""


@dataclass(frozen=True)
class ItemValues[T]:
    """A value for each of one encoder's items, by sample id."""

    store: Store
    column: str
    dtype: type
    rows: NDArray[np.int64] | None = None
    """Each sample's row of the column, if that is not its id."""

    def __getitem__(self, sample_id: int) -> list[T]:
        row = sample_id if self.rows is None else int(self.rows[sample_id])
        return self.store.row(self.column, row, self.dtype).tolist()

    def count(self, sample_ids: Sequence[int]) -> int:
        """Returns the number of items that these samples have in all."""
        ends, ids = self.store.column(f"{self.column}.ends", np.int64), np.asarray(sample_ids, dtype=np.int64)
        if self.rows is not None:
            ids = self.rows[ids]
        return int((ends[ids] - np.where(ids > 0, ends[ids - 1], 0)).sum()) // np.dtype(self.dtype).itemsize


class _Causes(Mapping[int, str]):
    """Maps each bad record's sample id to its name and cause, read from the store on demand."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._ids = store.column("bad", np.int64)

    def __getitem__(self, sample_id: int) -> str:
        row = int(self._ids.searchsorted(sample_id))
        if row == len(self._ids) or self._ids[row] != sample_id:
            raise KeyError(sample_id)
        return self._store.json("causes", row)

    def __iter__(self) -> Iterator[int]:
        return map(int, self._ids)

    def __len__(self) -> int:
        return len(self._ids)


class Index:
    """Holds the sizes of all samples, as arrays by sample id. A bad record counts as 0 throughout."""

    def __init__(self, store: Store, encoders: Sequence[str], chosen: NDArray[np.int64] | None = None) -> None:
        """With `chosen`, it holds only these of the store's samples, and numbers them from 0."""

        def column(name: str, dtype: type) -> NDArray:
            return store.column(name, dtype) if chosen is None else store.column(name, dtype)[chosen]

        self._arguments, numbered = (store, encoders, chosen), list(enumerate(encoders))
        self.lengths: NDArray[np.int32] = column("lengths", np.int32)
        self.targets: NDArray[np.int32] = column("targets", np.int32)
        self.placeholders = {name: column(f"placeholders-{n}", np.int32) for n, name in numbered}
        """By encoder, each sample's total."""
        self.items = {name: ItemValues[int](store, f"items-{n}", np.int32, chosen) for n, name in numbered}
        """By encoder, each item's placeholders."""
        self.costs = {name: column(f"cost-{n}", np.float64) for n, name in numbered}
        """By encoder, the cost of all of each sample's items."""
        self.item_costs = {name: ItemValues[float](store, f"costs-{n}", np.float64, chosen) for n, name in numbered}
        """By encoder, each item's cost."""
        self.bad: Mapping[int, str] = _Causes(store)
        """Each bad record's name and cause, by sample id."""
        if chosen is not None:
            self.bad = {i: self.bad[int(chosen[i])] for i in np.flatnonzero(self.lengths == 0).tolist()}

    def __reduce__(self) -> tuple[type, tuple[object, ...]]:
        # A spawned worker maps the arrays itself, and is sent no copy.
        return Index, self._arguments


@dataclass
class _Records:
    """Samples that are stored one to a row, from row `first`."""

    store: Store
    first: int
    count: int

    def sample(self, number: int) -> Sample:
        store, row = self.store, self.first + number
        _, _, items, fork, _ = self._details(number)
        media = [
            MediaItem(name, self._file(row, *file), kind, MediaSize(*size), cost, at, (*map(tuple, runs),), (*margins,))
            for name, file, kind, size, cost, at, runs, margins in items
        ]
        tokens, targets = store.row("tokens", row, np.int32), store.row("flags", row, np.bool_)
        return Sample(tokens, targets, tuple(media), (fork[0], fork[1]) if fork else None)

    def name_of(self, number: int) -> str:
        return self._details(number)[0]

    def turns(self, number: int) -> tuple[str, str] | None:
        exchange = self._details(number)[1]
        return (exchange[0], exchange[1]) if exchange else None

    def kept(self, number: int) -> dict[str, object]:
        return self._details(number)[4] or {}

    def _details(self, number: int) -> tuple[str, list[str] | None, list[list], list[int] | None, dict | None]:
        """Returns a sample's name, first exchange, media items, fork and kept columns."""
        return self.store.json("details", self.first + number)

    def _file(self, row: int, path: str, stored: int | list | None, times: list | None, frames: list) -> MediaFile:
        content: memoryview | Span | None = Span(*stored) if isinstance(stored, list) else None
        if isinstance(stored, int):  # A row of `media`, counted from the first of the record's block.
            content = self.store.row("media", int(self.store.column("first-media", np.int64)[row]) + stored).data
        images = tuple(self._file(row, *frame) for frame in frames)
        return MediaFile(path, content, TimeRange(*times) if times else None, images)


@dataclass
class _Windows:
    """Windows of a long sequence of tokens, in which every token but the first is a target exactly once.

    The last window is short: packing makes that free.
    """

    store: Store
    seq_length: int
    tokens: int
    count: int
    first: int = 0
    file: TokenFile | None = None
    """Holds the tokens, if the store does not."""
    name: str = ""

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

    def kept(self, number: int) -> dict[str, object]:
        return {}


def read_sections(store: Store, seq_length: int) -> list[Section]:
    """Returns the store's sections, in the order of their sample ids."""
    sections: list[Section] = []
    for section in store.manifest["sections"]:
        if section["kind"] == "records":
            sections.append(_Records(store, section["first"], section["count"]))
        elif section["kind"] == "text":
            sections.append(_Windows(store, seq_length, section["tokens"], section["count"], first=section["first"]))
        else:
            file, name = TokenFile(section["path"], section["tokenizer_size"]), section["name"]
            sections.append(_Windows(store, seq_length, section["tokens"], section["count"], file=file, name=name))
    return sections
