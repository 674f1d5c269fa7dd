"""Checks a list of messages in any of the usual spellings, and gives its turns."""

import json
from collections.abc import Collection

from ..modalities.media_encoder import ModalityName
from ..modalities.registry import MODALITIES
from ..settings import DataError
from .base import MEDIA_ROLES, REASONING, Part, Turn, joined_text
from .frame_rates import RATE_KEYS
from .loss_keys import INVERTED, LABELS, SWITCHES, TURN_LOSS_KEYS, UNCLEAR, truth_of
from .markup import take_file_tags
from .media_finder import TIME_KEYS, TIMED, time_range_of
from .record import as_text, from_json, is_empty

_ROLES = {
    **dict.fromkeys(("human", "user", "prompter"), "user"),
    **dict.fromkeys(("gpt", "assistant", "model", "bot", "ai", "chatgpt", "bing", "bard"), "assistant"),
    **dict.fromkeys(("function_call", "tool_call"), "assistant"),
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "tool_response", "function_response"), "tool"),
}
_TURN_FORM = '{"from": "human" or "gpt", "value": TEXT} or {"role": "user" or "assistant", "content": TEXT}'
_PART_TYPES = {
    kind: name
    for name, modality in MODALITIES.items()
    for kind in (*modality.part_types, f"input_{name}", f"{name}_path", f"{name}_binary")
}
_TEXT_PART_TYPES = ("text", "input_text", "output_text")
_REASONING_PART_TYPES = ("reasoning", "thinking", "reasoning_text")
_CALL_PART_TYPES = ("tool_call", "function_call")
_MEDIA_KEYS = frozenset(key for modality in MODALITIES.values() for key in modality.keys + modality.other_keys)


class TurnParser:
    """Parses the messages of one record."""

    def __init__(self, ignored: dict[str, object], modalities: Collection[ModalityName]) -> None:
        self._ignored, self._modalities = ignored, modalities
        self.part_files: dict[ModalityName, list[object]] = {modality: [] for modality in MODALITIES}
        """What each media part or marker names as its file, or None."""
        self.video_rates: list[dict[str, object]] = []
        """For each video part or marker, its keys that name a frame rate."""

    def parse(self, value: object, turn: str) -> Turn:
        """Returns a message's turn, and adds keys without effect to `ignored`. A DataError calls it `turn`."""
        fields = _fields(value, turn)
        speaker = fields.get("from") or fields.get("role")
        if speaker is None or fields.keys().isdisjoint(("value", "content", "tool_calls", "function_call")):
            raise DataError(f"{turn} has the keys {list(fields)!r:.200}. A turn is {_TURN_FORM}.")
        if (role := _ROLES.get(spelling := str(speaker).strip().lower())) is None:
            raise DataError(
                f"{turn} is from {speaker!r:.80}, which is not user, assistant, system or tool. "
                "Rename it with the source's preprocess."
            )
        fields.pop("from" if fields.get("from") else "role")
        content = fields.pop("content" if fields.get("value") is None else "value", None)
        if spelling in ("function_call", "tool_call"):
            fields["function_call"], content = content, ""
        if role == "assistant" and isinstance(content, list):
            content = self._without_reasoning_and_calls(content, fields, turn)
        other_keys, trained = self._other_keys(fields, turn, role) if fields else ({}, role == "assistant")
        if content is None and "tool_calls" in other_keys:
            content = ""
        if role == "tool" and isinstance(content, dict | list) and not _is_typed_parts(content):
            content = json.dumps(content, ensure_ascii=False, default=str)
        if not isinstance(content, list):
            return Turn(role, self._text(content, f"the value of {turn}", role), None, other_keys, trained)
        parts = tuple(self._part(part, turn, role) for part in content)
        return Turn(role, joined_text(parts), parts or None, other_keys, trained)

    def _text(self, value: object, what: str, role: str) -> str:
        text = as_text(value, what)
        if role in MEDIA_ROLES and "<" in text:
            text, files = take_file_tags(text, role, self._modalities)
            for modality, file in files:
                self.part_files[modality].append(file)
                if modality == "video":
                    self.video_rates.append({})
        return text

    def _without_reasoning_and_calls(self, content: list[object], fields: dict[str, object], turn: str) -> list[object]:
        """Returns an answer's other parts. These move into its `fields`, where chat templates look for them."""
        rest: list[object] = []
        calls: list[object] = []
        reasoning = ""
        for value in content:
            kind, part = _typed_part(value, turn)
            if kind in _REASONING_PART_TYPES:
                if rest or calls:
                    raise DataError(f"{turn} has reasoning after other parts, but a template writes reasoning first.")
                reasoning += as_text(_pop_first(part, kind, "text", "value", "content"), f"the reasoning of {turn}")
                self._ignore_in_part(part)
            elif kind in _CALL_PART_TYPES:
                call = from_json(_pop_first(part, kind, "function", "value", "content") or part)
                calls.append({"type": "function", "function": call})
            else:
                rest.append(value)
        for key, moved in ((REASONING, reasoning), ("tool_calls", calls)):
            if moved and fields.get(key) and fields[key] != moved:
                raise DataError(f"{turn} has {key!r}, and another among its parts. Remove one with preprocess.")
            if moved:
                fields[key] = moved
        return rest

    def _other_keys(self, fields: dict[str, object], turn: str, role: str) -> tuple[dict[str, object], bool]:
        """Returns the keys that go to the chat template, and whether the turn is trained on."""
        other_keys: dict[str, object] = {}
        trained = role == "assistant"
        for key, value in fields.items():
            if value is None or (is_empty(value) and key not in ("reasoning_content", "thinking", "reasoning")):
                continue
            if key in TURN_LOSS_KEYS or (key in LABELS and role == "assistant" and truth_of(value) is not None):
                trained &= self._loss_flag(key, value, turn, role)
            elif key in _MEDIA_KEYS:
                raise DataError(f"{turn} has {key!r}. List media beside the turns, or as typed parts of the content.")
            elif key in ("tool_calls", "function_call"):
                if calls := _tool_calls(key, value, turn, role):
                    other_keys["tool_calls"] = calls
            elif key in ("from", "role", "value", "content"):
                self._ignored[f"messages[].{key}"] = value
            else:
                other_keys[key] = value
        return other_keys, trained

    def _loss_flag(self, key: str, value: object, turn: str, role: str) -> bool:
        flag = None if key in UNCLEAR else truth_of(value)
        if role == "assistant":
            if flag is None:
                raise DataError(
                    f"{turn} has {key}: {value!r:.40}, but an answer is trained on wholly or not at all. "
                    "Make it `loss: true` or `loss: false` with the source's preprocess."
                )
            return flag != (key in INVERTED)
        if flag and key in SWITCHES:
            raise DataError(f"{turn} has {key}: true, but only answers are trained on. Remove it with preprocess.")
        if flag != (key in INVERTED):  # Many files give every turn the default.
            self._ignored[f"messages[].{key} outside answers"] = value
        return False

    def _part(self, value: object, turn: str, role: str) -> Part:
        kind, fields = _typed_part(value, turn)
        if kind in _TEXT_PART_TYPES:
            text = _pop_first(fields, "text", "value", "content")
            part = Part(None, self._text(text, f"a text part of {turn}", role))
        elif (modality := _PART_TYPES.get(kind)) is None:
            raise DataError(
                f"{turn} has a part of type {kind!r:.80}, which is not text, image, video or audio. "
                "Convert it with the source's preprocess."
            )
        elif role not in MEDIA_ROLES:
            raise DataError(f"{turn} has {MODALITIES[modality].noun}, but only the user's and tools' turns can.")
        else:
            file = _pop_file(fields, kind, modality)
            if modality in TIMED and time_range_of(fields)[0]:
                if not file:
                    raise DataError(f"a part of {turn} has a time range, but names no file. Give it a 'path'.")
                times = {key: fields.pop(key) for key in TIME_KEYS if key in fields}
                file = (file if isinstance(file, dict) else {"path": file}) | times
            if modality == "video":
                self.video_rates.append({name: fields.pop(name) for name in RATE_KEYS if name in fields})
            self.part_files[modality].append(file)
            part = Part(modality)
        self._ignore_in_part(fields)
        return part

    def _ignore_in_part(self, fields: dict[str, object]) -> None:
        self._ignored |= {f"messages[].content[].{key}": each for key, each in fields.items() if not is_empty(each)}


def message_list(messages: object) -> list[object]:
    """Returns a record's messages as a list, however a table has stored them."""
    if isinstance(messages := from_json(messages), DataError):
        raise DataError(f"its conversation is {messages}")
    # `datasets` saves a Sequence of mappings as a mapping of lists.
    columns = list(messages.values()) if isinstance(messages, dict) else []
    if isinstance(messages, dict) and all(type(each) is list and len(each) == len(columns[0]) for each in columns):
        messages = [dict(zip(messages, row, strict=True)) for row in zip(*columns, strict=True)]
    if not isinstance(messages, list) or not messages:
        raise DataError(f"its conversation is {messages!r:.80}, not a list of {_TURN_FORM}.")
    return messages


def role_of(message: object) -> str | None:
    """Returns the role of a message that is not parsed yet, if it has one."""
    fields = _fields(message, "a turn")
    return _ROLES.get(str(fields.get("from") or fields.get("role")).strip().lower())


def _fields(value: object, what: str) -> dict[str, object]:
    if not isinstance(fields := from_json(value), dict):
        raise DataError(f"{what} is {value!r:.80}, not a JSON object.")
    return {str(key).strip().lower(): field for key, field in fields.items()}


def _typed_part(value: object, turn: str) -> tuple[str, dict[str, object]]:
    """Returns a part's type and its other keys. A part without a type may have it as its only key: {"text": ...}."""
    fields = {key: each for key, each in _fields(value, f"a part of {turn}").items() if each is not None}
    if masks := TURN_LOSS_KEYS.intersection(fields):
        raise DataError(f"a part of {turn} has {min(masks)!r}, but a turn is trained on wholly or not at all.")
    if "type" in fields:
        return str(fields.pop("type")).strip().lower(), fields
    return next(iter(fields)) if len(fields) == 1 else "", fields


def _pop_first(fields: dict[str, object], *keys: str) -> object:
    return next((fields.pop(key) for key in keys if key in fields), None)


def _pop_file(fields: dict[str, object], kind: str, modality: ModalityName) -> object:
    """Removes what a media part gives as its file from its keys, and returns it for `MediaFinder.find`."""
    keys = (kind, modality, "path", "url", "value", f"{modality}_url", "binary", "source", "content")
    key = next((key for key in keys if fields.get(key) and (key != "source" or isinstance(fields[key], dict))), "")
    file = fields.pop(key, None)
    # oumi's `binary`, and the `data` within OpenAI's and Anthropic's parts, are base64 without the URI around it.
    if key == "binary" and isinstance(file, str):
        return f"data:;base64,{file}"
    if isinstance(file, dict) and isinstance(file.get("data"), str):
        return f"data:;base64,{file['data']}"
    return file


def _is_typed_parts(content: object) -> bool:
    kinds = (*_TEXT_PART_TYPES, *_PART_TYPES)
    return isinstance(content, list) and any(isinstance(each, dict) and each.get("type") in kinds for each in content)


def _tool_calls(key: str, value: object, turn: str, role: str) -> list[object]:
    """Returns a turn's calls. Those in an older spelling get OpenAI's, with the name and arguments under `function`."""
    if role != "assistant":
        raise DataError(f"{turn} has {key}, but only the assistant's turns can.")
    parsed = from_json(value)
    calls = [from_json(call) for call in parsed] if isinstance(parsed, list) else [parsed]
    for call in calls:
        function = (call.get("function") or call) if isinstance(call, dict) else None
        if not isinstance(function, dict) or not isinstance(function.get("name"), str):
            raise DataError(f"{turn} has the tool call {call!r:.80}, not a mapping with a name and arguments.")
    return calls if key == "tool_calls" else [{"type": "function", "function": call} for call in calls]
