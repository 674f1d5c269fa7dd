"""Finds the media items that occur more than once in a rank's step."""

import hashlib
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ..corpus import Corpus
from ..modalities.files import MediaFile, MediaItem


class Repeat(NamedTuple):
    """One occurrence of an item in a rank's step."""

    item: int
    """The same for all occurrences of the item, and for no other item of the step."""
    earlier: int
    """How many of its occurrences precede this one."""
    later: int


def find_repeats(corpus: Corpus, batches: Sequence[Sequence[tuple[int, MediaItem]]]) -> list[list[Repeat]]:
    """Returns a `Repeat` for each (sample id, item) pair, given in the order in which they are used."""
    numbers: dict[Hashable, int] = {}
    numbered = [[numbers.setdefault(_identity(corpus, *pair), len(numbers)) for pair in batch] for batch in batches]
    totals, seen = Counter(number for batch in numbered for number in batch), Counter[int]()
    found: list[list[Repeat]] = []
    for batch in numbered:
        found.append([])
        for number in batch:
            found[-1].append(Repeat(number, seen[number], totals[number] - seen[number] - 1))
            seen[number] += 1
    return found


def _identity(corpus: Corpus, sample_id: int, item: MediaItem) -> Hashable:
    if corpus.source_of(sample_id).synthetic:
        return object()  # Its few pictures stand for distinct ones. Sharing their work would flatter a benchmark.
    return item.encoder, item.modality, item.header, _file_identity(item.file)


def _file_identity(file: MediaFile) -> Hashable:
    if file.frames:
        return tuple(map(_file_identity, file.frames)), file.time_range
    if isinstance(file.content, bytes | memoryview):  # Records that embed the same picture name it differently.
        return hashlib.sha256(file.content).digest(), file.time_range
    return file.content or file.path, file.time_range
