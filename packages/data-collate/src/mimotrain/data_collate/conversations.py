"""Checks a LLaVA record, and gives its turns and media files."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from .media import ITEM_NAMES, MARKERS, Modality
from .settings import DataError

_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}
_TURN_FORM = '{"from": "human" or "gpt", "value": TEXT}'


class Turn(NamedTuple):
    role: str
    text: str


@dataclass(frozen=True, slots=True)
class Conversation:
    turns: tuple[Turn, ...]
    files: dict[Modality, tuple[str, ...]]
    """For each modality that the model takes, one path for each marker in the user's turns, in order."""


def parse_conversation(record: object, media_root: Path, modalities: Collection[Modality]) -> Conversation:
    """Raise DataError with the cause if the record is unusable; the caller knows its name."""
    fields = _fields(record, "the record")
    if "conversations" not in fields:
        raise DataError(f"no 'conversations' among its keys, {list(fields)!r:.200}. It is a list of {_TURN_FORM}.")
    if not isinstance(fields["conversations"], list) or not fields["conversations"]:
        raise DataError(f"'conversations' is {fields['conversations']!r:.80}, not a list of {_TURN_FORM}.")
    turns = [_turn(turn, number) for number, turn in enumerate(fields["conversations"], start=1)]

    for key in ("video", "videos"):
        if fields.get(key):
            raise DataError(f"it has {key!r}, but images and audio are the only media that can be read.")
    files = {}
    # Backwards, because each modality's missing markers go in front, and images come first.
    for modality in reversed(MARKERS):
        names = _file_names(fields.get(modality) or fields.get(f"{modality}s") or [], modality)
        if modality in modalities:
            turns = _with_markers(turns, len(names), modality)
            files[modality] = tuple(_locate(name, media_root, modality) for name in names)
        elif names:
            raise DataError(f"it has {ITEM_NAMES[modality]}, but the model has no {modality} encoder.")
    return Conversation(tuple(turns), files)


def _fields(value: object, what: str) -> dict[str, object]:
    if not isinstance(value, dict):
        raise DataError(f"{what} is {value!r:.80}, not a JSON object.")
    return {key.strip().lower(): field for key, field in value.items()}


def _turn(value: object, number: int) -> Turn:
    fields = _fields(value, f"turn {number}")
    if "from" not in fields or "value" not in fields:
        raise DataError(f"turn {number} has the keys {list(fields)!r:.200}. A turn is {_TURN_FORM}.")
    role, text = _ROLES.get(str(fields["from"]).strip().lower()), fields["value"]
    if role is None:
        raise DataError(f"turn {number} is from {fields['from']!r:.80}, which is not one of {', '.join(_ROLES)}.")
    # Class labels are often saved as numbers. Only a whole number has one spelling.
    if type(text) is int:
        text = str(text)
    if not isinstance(text, str):
        raise DataError(f"the value of turn {number} is {text!r:.80}, not a string.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise DataError(f"turn {number} holds {text[error.start]!r}, which is half of a character.") from error
    return Turn(role, text)


def _file_names(value: object, modality: Modality) -> list[str]:
    names: list = value if isinstance(value, list) else [value]
    if not all(isinstance(name, str) and name.isprintable() for name in names):
        raise DataError(f"{modality!r} is {value!r:.80}, not a path or a list of paths.")
    return names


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


def _locate(name: str, media_root: Path, modality: Modality) -> str:
    # Checked now because it is cheap, and a wrong media_root should not wait for step 1 to show.
    for spelling in (name, name.strip().replace("\\", "/")):
        path = os.path.join(media_root, spelling)
        if os.path.isfile(path):
            if not os.path.getsize(path):
                raise DataError(f"{modality} {path} is an empty file.")
            return path
    raise DataError(f"{modality} {path} does not exist. Paths are relative to the data file, or to data.media_root.")
