"""The interface of a record form, and the two things that a record can become."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from ..modalities.files import MediaFile
from ..modalities.media_encoder import ModalityName
from .record import Record


class Turn(NamedTuple):
    """One message of a conversation."""

    role: str
    text: str


@dataclass(frozen=True, slots=True)
class Conversation:
    """Turns that go through the chat template, and become one sample."""

    turns: tuple[Turn, ...]
    files: dict[ModalityName, tuple[MediaFile, ...]]
    """For each modality that the model takes, one file for each marker in the user's turns, in order."""


@dataclass(frozen=True, slots=True)
class Document:
    """Text of which every token is a target."""

    text: str


class RecordForm(ABC):
    """One way in which data sets lay out a record. It has no state."""

    @abstractmethod
    def matches(self, record: Record) -> bool:
        """Tells from its keys whether the record is meant to have this form."""

    @abstractmethod
    def parse(self, record: Record) -> Conversation | Document:
        """Returns what the record holds. Raises DataError with the cause; the caller knows the record's name."""
