"""Checks a conversation, in LLaVA's form or as `messages`, and gives its turns and media files."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..modalities.encoder import ITEM_NAMES, MARKERS, Modality
from ..modalities.files import MediaFile, MediaFinder
from ..readers.json_records import parse_json
from ..settings import DataError

_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}
_TURN_FORM = '{"from": "human" or "gpt", "value": TEXT} or {"role": "user" or "assistant", "content": TEXT}'
_PART_TYPES: dict[str, Modality] = {"image": "image", "image_url": "image", "audio": "audio", "audio_url": "audio"}

type _Inline = dict[Modality, list[object]]
"""What each typed part names as its file, or None."""


class Turn(NamedTuple):
    role: str
    text: str


@dataclass(frozen=True, slots=True)
class Conversation:
    turns: tuple[Turn, ...]
    files: dict[Modality, tuple[MediaFile, ...]]
    """For each modality that the model takes, one file for each marker in the user's turns, in order."""


def parse_conversation(
    messages: object, named: Mapping[Modality, Sequence[object]], finder: MediaFinder, modalities: Collection[Modality]
) -> Conversation:
    """Raise DataError with the cause if the record is unusable; the caller knows its name."""
    if isinstance(messages := from_json(messages), DataError):
        raise DataError(f"its conversation is {messages}")
    # `datasets` saves a Sequence of mappings as a mapping of lists.
    columns = list(messages.values()) if isinstance(messages, dict) else []
    if isinstance(messages, dict) and all(type(each) is list and len(each) == len(columns[0]) for each in columns):
        messages = [dict(zip(messages, row, strict=True)) for row in zip(*columns, strict=True)]
    if not isinstance(messages, list) or not messages:
        raise DataError(f"its conversation is {messages!r:.80}, not a list of {_TURN_FORM}.")
    inline: _Inline = {modality: [] for modality in MARKERS}
    turns = [_turn(turn, number, inline) for number, turn in enumerate(messages, start=1)]
    files = {}
    # Backwards, because each modality's missing markers go in front, and images come first.
    for modality in reversed(MARKERS):
        names = _merged(inline[modality], named[modality])
        if modality in modalities:
            turns = _with_markers(turns, len(names), modality)
            files[modality] = tuple(finder.find(name, modality) for name in names)
        elif names or inline[modality]:
            raise DataError(f"it has {ITEM_NAMES[modality]}, but the model has no {modality} encoder.")
    return Conversation(tuple(turns), files)


def from_json(value: object) -> object:
    """A table's cell holds a list or a mapping as JSON text."""
    return parse_json(value) if isinstance(value, str) and value.startswith(("[", "{")) else value


def as_text(value: object, what: str) -> str:
    # Class labels are often saved as numbers. Only a whole number has one spelling.
    if type(value) is int:
        return str(value)
    if not isinstance(value, str):
        raise DataError(f"{what} is {value!r:.80}, not a string.")
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"{what} holds {value[error.start]!r}, which is half of a character.") from error
    return value


def _fields(value: object, what: str) -> dict[str, object]:
    if not isinstance(fields := from_json(value), dict):
        raise DataError(f"{what} is {value!r:.80}, not a JSON object.")
    return {str(key).strip().lower(): field for key, field in fields.items()}


def _turn(value: object, number: int, inline: _Inline) -> Turn:
    fields = _fields(value, f"turn {number}")
    speaker = fields.get("from") or fields.get("role")
    if speaker is None or not ("value" in fields or "content" in fields):
        raise DataError(f"turn {number} has the keys {list(fields)!r:.200}. A turn is {_TURN_FORM}.")
    if (role := _ROLES.get(str(speaker).strip().lower())) is None:
        raise DataError(f"turn {number} is from {speaker!r:.80}, which is not one of {', '.join(_ROLES)}.")
    if fields.get("tool_calls"):
        raise DataError(f"turn {number} has tool_calls, which cannot be trained on. Write them out as text.")
    if role == "assistant" and fields.get("weight") == 0:
        raise DataError(f"turn {number} has weight 0, but every answer is a target. Remove the weight or the turn.")
    content = fields.get("content") if fields.get("value") is None else fields["value"]
    if isinstance(content, list):
        content = "".join(_part(part, f"turn {number}", role, inline) for part in content)
    return Turn(role, as_text(content, f"the value of turn {number}"))


def _part(value: object, turn: str, role: str, inline: _Inline) -> str:
    fields = _fields(value, f"a part of {turn}")
    kind = str(fields.get("type")).strip().lower()
    if kind == "text":
        return as_text(fields.get("text"), f"a text part of {turn}")
    if (modality := _PART_TYPES.get(kind)) is None:
        raise DataError(f"{turn} has a part of type {fields.get('type')!r:.80}, which is not text, image or audio.")
    if role != "user":
        raise DataError(f"{turn} has {ITEM_NAMES[modality]}, but only the user's turns can.")
    inline[modality].append(fields.get(kind) or fields.get("path") or fields.get("url"))
    # As LLaVA's records and templates write it.
    return MARKERS[modality] + "\n"


def _merged(inline: list[object], named: Sequence[object]) -> Sequence[object]:
    """A part that names no file takes the record's next one."""
    if not any(inline) or inline == named:
        return named
    rest = iter(named)
    return [*filter(None, (file or next(rest, None) for file in inline)), *rest]


def _with_markers(turns: list[Turn], files: int, modality: Modality) -> list[Turn]:
    marker = MARKERS[modality]
    asked = [number for number, turn in enumerate(turns) if turn.role == "user"]
    markers = sum(turns[number].text.count(marker) for number in asked)
    if markers == files:
        return turns
    if markers or not asked:
        raise DataError(f"it has {markers} {marker} marker(s) in user turns, but {files} {modality} file(s).")
    first = asked[0]
    return [*turns[:first], Turn("user", f"{marker}\n" * files + turns[first].text), *turns[first + 1 :]]
