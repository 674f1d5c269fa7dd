"""The interface of a kind of media."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

from ..settings import DataSettings
from .files import MediaFile, MediaItem
from .media_encoder import MediaEncoder, ModalityName


class Modality(ABC):
    """Holds all that is particular to one kind of media. It has no state."""

    name: ModalityName
    marker: str
    """Stands for one item in a record's text."""
    noun: str
    """Names one item in messages, with its article."""
    extensions: tuple[str, ...]
    """The extensions of its files, in lower case and without the dot."""
    keys: tuple[str, ...]
    """The keys under which a record lists its files."""
    other_keys: tuple[str, ...]
    """Keys that are read in place of those, where a record has nothing under them."""
    part_types: tuple[str, ...]
    """The values of `type` that make a part of a turn one of its items."""
    probe_reads_file: bool
    """Whether `probe` looks inside a file, so that the index is out of date once the file is overwritten."""

    @abstractmethod
    def probe(self, file: MediaFile, encoders: Mapping[str, MediaEncoder], settings: DataSettings) -> list[int]:
        """Returns the size that each encoder's `count` takes, from at most the file's header.

        Raises DataError if that shows the file to be unusable.
        """

    @abstractmethod
    def decode(self, item: MediaItem, encoder: MediaEncoder, settings: DataSettings) -> Any:
        """Returns what the encoder's `prepare` takes. A damaged file raises whatever its decoder does."""

    @abstractmethod
    def blank(self, item: MediaItem) -> Any:
        """Returns an input for `prepare` that stands in for an item that cannot be decoded."""

    @abstractmethod
    def example_sizes(self, encoder: MediaEncoder) -> Sequence[int]:
        """Returns sizes whose placeholder counts tell this encoder's `count` from another's, for the index's key."""
