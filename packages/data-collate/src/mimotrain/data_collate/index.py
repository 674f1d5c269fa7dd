"""The sizes of a corpus's samples, from which every rank plans a step alike."""

from array import array
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


class ItemLengths:
    """The placeholder count of each of one encoder's items, by sample id. Flat, because a list per sample is large."""

    def __init__(self) -> None:
        self._lengths = array("i")
        self._bounds = array("q", [0])

    def append(self, lengths: Iterable[int]) -> None:
        """Add the next sample's items."""
        self._lengths.extend(lengths)
        self._bounds.append(len(self._lengths))

    def __getitem__(self, sample_id: int) -> list[int]:
        return self._lengths[self._bounds[sample_id] : self._bounds[sample_id + 1]].tolist()


@dataclass(frozen=True)
class Index:
    """What every rank knows about every sample without decoding media. A bad record counts as 0 throughout."""

    lengths: NDArray[np.int32]
    targets: NDArray[np.int32]
    placeholders: dict[str, NDArray[np.int32]]
    """By encoder, each sample's total."""
    items: dict[str, ItemLengths]
    """By encoder."""
    bad: dict[int, str]
    """Each bad record's name and cause, by sample id."""
