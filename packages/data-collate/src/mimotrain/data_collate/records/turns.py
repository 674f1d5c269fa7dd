"""Checks a list of messages, and makes a conversation of it. Every form that gives a conversation ends here."""

from collections.abc import Collection, Mapping, Sequence

from ..modalities.media_encoder import ModalityName
from ..modalities.registry import MARKERS, MODALITIES
from ..readers.text_stream import too_large
from ..settings import DataError
from .base import Conversation, Turn
from .media_finder import MediaFinder
from .record import Record, as_text, from_json

_ROLES = {"human": "user", "user": "user", "gpt": "assistant", "assistant": "assistant", "system": "system"}
_TURN_FORM = '{"from": "human" or "gpt", "value": TEXT} or {"role": "user" or "assistant", "content": TEXT}'
_PART_TYPES = {kind: name for name, modality in MODALITIES.items() for kind in modality.part_types}

type _PartFiles = dict[ModalityName, list[object]]
"""What each typed part names as its file, or None."""


def conversation_of(record: Record, messages: object) -> Conversation:
    """Returns the conversation of these messages, with the record's media and system prompt."""
    options = record.options
    conversation = parse_conversation(messages, record.media, record.finder, options.modalities)
    # An `image` that is null says that the record has none.
    has_media_key = any(record.values.keys() & options.keys[modality] for modality in MODALITIES)
    if not any(conversation.files.values()) and not has_media_key:
        record.refuse_stray_media(messages, exempt=["id"])
    if isinstance(system := record.values.get("system"), str) and system and conversation.turns[0].role != "system":
        turns = (Turn("system", as_text(system, "its 'system'")), *conversation.turns)
        conversation = Conversation(turns, conversation.files)
    if sum(len(turn.text) for turn in conversation.turns) > options.max_characters:
        raise DataError(too_large(options.max_characters))
    return conversation


def parse_conversation(
    messages: object,
    named: Mapping[ModalityName, Sequence[object]],
    finder: MediaFinder,
    modalities: Collection[ModalityName],
) -> Conversation:
    """Returns the conversation of these messages and the `named` files. Raises DataError if it is unusable."""
    if isinstance(messages := from_json(messages), DataError):
        raise DataError(f"its conversation is {messages}")
    # `datasets` saves a Sequence of mappings as a mapping of lists.
    columns = list(messages.values()) if isinstance(messages, dict) else []
    if isinstance(messages, dict) and all(type(each) is list and len(each) == len(columns[0]) for each in columns):
        messages = [dict(zip(messages, row, strict=True)) for row in zip(*columns, strict=True)]
    if not isinstance(messages, list) or not messages:
        raise DataError(f"its conversation is {messages!r:.80}, not a list of {_TURN_FORM}.")
    part_files: _PartFiles = {modality: [] for modality in MARKERS}
    turns = [_turn(turn, number, part_files) for number, turn in enumerate(messages, start=1)]
    files = {}
    # Backwards, because each modality's missing markers go in front, and images come first.
    for modality in reversed(MARKERS):
        names = _merged(part_files[modality], named[modality])
        if modality in modalities:
            turns = _with_markers(turns, len(names), modality)
            files[modality] = tuple(finder.find(name, modality) for name in names)
        elif names or part_files[modality]:
            raise DataError(f"it has {MODALITIES[modality].noun}, but the model has no {modality} encoder.")
    return Conversation(tuple(turns), files)


def _fields(value: object, what: str) -> dict[str, object]:
    if not isinstance(fields := from_json(value), dict):
        raise DataError(f"{what} is {value!r:.80}, not a JSON object.")
    return {str(key).strip().lower(): field for key, field in fields.items()}


def _turn(value: object, number: int, part_files: _PartFiles) -> Turn:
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
        content = "".join(_part(part, f"turn {number}", role, part_files) for part in content)
    return Turn(role, as_text(content, f"the value of turn {number}"))


def _part(value: object, turn: str, role: str, part_files: _PartFiles) -> str:
    """Returns a typed part as text, and notes a media part's file in `part_files`."""
    fields = _fields(value, f"a part of {turn}")
    kind = str(fields.get("type")).strip().lower()
    if kind == "text":
        return as_text(fields.get("text"), f"a text part of {turn}")
    if (modality := _PART_TYPES.get(kind)) is None:
        raise DataError(f"{turn} has a part of type {fields.get('type')!r:.80}, which is not text, image or audio.")
    if role != "user":
        raise DataError(f"{turn} has {MODALITIES[modality].noun}, but only the user's turns can.")
    part_files[modality].append(fields.get(kind) or fields.get("path") or fields.get("url"))
    # As LLaVA's records and templates write it.
    return MARKERS[modality] + "\n"


def _merged(part_files: list[object], named: Sequence[object]) -> Sequence[object]:
    """Returns the files in the order of the turns. A part that names no file takes the record's next one."""
    if not any(part_files) or part_files == named:
        return named
    rest = iter(named)
    return [*filter(None, (file or next(rest, None) for file in part_files)), *rest]


def _with_markers(turns: list[Turn], files: int, modality: ModalityName) -> list[Turn]:
    """Returns turns with a marker for each file. Where there are none, they go before the first question."""
    marker = MARKERS[modality]
    asked = [number for number, turn in enumerate(turns) if turn.role == "user"]
    markers = sum(turns[number].text.count(marker) for number in asked)
    if markers == files:
        return turns
    if markers or not asked:
        raise DataError(f"it has {markers} {marker} marker(s) in user turns, but {files} {modality} file(s).")
    first = asked[0]
    return [*turns[:first], Turn("user", f"{marker}\n" * files + turns[first].text), *turns[first + 1 :]]
