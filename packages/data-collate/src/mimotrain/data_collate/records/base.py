"""The interface of a record form, and the things that a record can become."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from ..modalities.files import MediaFile
from ..modalities.media_encoder import ModalityName
from ..modalities.registry import MARKERS, MODALITIES
from .record import Record

MEDIA_ROLES = ("user", "tool")
"""Those whose turns can hold media."""
REASONING = "reasoning_content"
"""The key under which chat templates look for an answer's reasoning."""


class Part(NamedTuple):
    """Some text, or the place of one media item."""

    modality: ModalityName | None
    text: str = ""


def joined_text(parts: Iterable[Part]) -> str:
    """Returns parts as one string. A media part is its marker and a newline, as in LLaVA's records and templates."""
    return "".join(MARKERS[part.modality] + "\n" if part.modality else part.text for part in parts)


class Turn(NamedTuple):
    """One message of a conversation."""

    role: str
    """`system`, `user`, `assistant` or `tool`."""
    text: str
    """The content as one string, in which a media part is its marker and a newline."""
    parts: tuple[Part, ...] | None
    """The content as the record has it, if that is a list of typed parts."""
    other_keys: Mapping[str, object]
    """What else the chat template gets, such as `tool_calls` and `reasoning_content`."""
    trained: bool
    """Whether it is an answer whose tokens are targets."""

    def rewritten(self, change: Callable[[str], str]) -> "Turn":
        """Returns the turn with each text of its content changed, from the first to the last."""
        if not self.parts:
            return self._replace(text=change(self.text))
        parts = tuple(part if part.modality else Part(None, change(part.text)) for part in self.parts)
        return self._replace(text=joined_text(parts), parts=parts)


class Box(NamedTuple):
    """A place in one of a conversation's images."""

    numbers: tuple[float, ...]
    """The x and y of a point, or of a box's top left and bottom right corners."""
    image: int


class Objects(NamedTuple):
    """What a conversation's `<ref-object>` and `<bbox>` tags stand for, in their order."""

    refs: tuple[str, ...]
    boxes: tuple[Box, ...]
    scale: int | None
    """What the boxes count a whole side as. None stands for the pixels of the upright picture."""
    in_json: bool
    """Whether the tags are values in JSON text, which a model's own markup would break."""


@dataclass(frozen=True, slots=True)
class Conversation:
    """Turns that go through the chat template, and become one sample."""

    turns: tuple[Turn, ...]
    files: dict[ModalityName, tuple[MediaFile, ...]]
    """For each modality that the model takes, one file for each marker that is not text, in order."""
    tools: list[dict[str, object]] | None = None
    template_kwargs: Mapping[str, object] = field(default_factory=dict)
    """The record's own variables for the chat template."""
    objects: Objects | None = None

    def markers_with_files(self, role: str) -> tuple[str, ...]:
        """Returns the markers that stand for files in the turns of a role. The others are text there."""
        if role == "user":
            return tuple(
                MARKERS[name]
                for name, files in self.files.items()
                if files or not MODALITIES[name].marker_alone_is_text
            )
        if role != "tool":
            return ()
        # A tool may return any text, so its markers count only if the user's leave files over.
        asked = "\n".join(turn.text for turn in self.turns if turn.role == "user")
        return tuple(MARKERS[name] for name, files in self.files.items() if len(files) > asked.count(MARKERS[name]))


class Pair(NamedTuple):
    """Two conversations with the same prompt, in which only the answers that follow it are trained on."""

    chosen: Conversation
    rejected: Conversation


@dataclass(frozen=True, slots=True)
class Document:
    """Text of which every token is a target, with any media in their places."""

    parts: tuple[Part, ...]
    files: dict[ModalityName, tuple[MediaFile, ...]] = field(default_factory=dict)
    """One file for each media part, in order. Empty for text alone."""


class RecordForm(ABC):
    """One way in which data sets lay out a record. It has no state."""

    columns: tuple[str, ...] = ()
    """The keys that it reads besides those of `ParseOptions.keys`, by which a table's header is found."""

    @abstractmethod
    def matches(self, record: Record) -> bool:
        """Tells from its keys whether the record is meant to have this form."""

    def split(self, record: Record) -> list[Record]:
        """Returns a record for each sample that this one holds."""
        return [record]

    @abstractmethod
    def parse(self, record: Record) -> Conversation | Pair | Document:
        """Returns what the record holds. Raises DataError with the cause; the caller knows the record's name.

        It reads values with `Record.take` and `Record.take_key`. The keys that it leaves are reported as ignored.
        """
