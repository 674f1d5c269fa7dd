"""Tells which form a record has: a conversation, a caption pair or a text document."""

import re
from collections.abc import Collection
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

from ..modalities.encoder import MARKERS, Modality
from ..modalities.files import MediaFinder, modality_of
from ..readers.text import too_large
from ..settings import Columns, DataError
from .conversations import Conversation, Turn, as_text, from_json, parse_conversation

_NAMES = {
    "messages": ("conversations", "messages"),
    "text": ("caption", "text"),
    "image": ("image", "images"),
    "audio": ("audio", "audios"),
}
_HINT = "Other names go in data.columns, as in {image: photo, text: alt}."


@lru_cache(maxsize=1024)
def column_key(name: object) -> str:
    """Spell a column's name so that letter case and the marks between words do not matter."""
    return re.sub(r"[\s_-]+", "_", str(name).strip("\ufeff# \t\xa0").lower())


@dataclass
class RecordParser:
    columns: Columns
    modalities: Collection[Modality]
    caption_prompt: str
    limit: int

    def __post_init__(self) -> None:
        self._names = _NAMES | {role: (column_key(name),) for role, name in self.columns.items()}
        self.known = {name for names in self._names.values() for name in names}

    def parse(self, record: object, finder: MediaFinder) -> Conversation | str:
        """Return a conversation or a document's text. Raise DataError with the cause; the caller knows the name."""
        if isinstance(record, DataError):
            raise record
        if not isinstance(record, dict):
            raise DataError(f"the record is {record!r:.80}, not a JSON object.")
        fields = {column_key(key): value for key, value in record.items()}
        if fields.get("video") or fields.get("videos"):
            raise DataError("it has 'video', but images and audio are the only media that can be read.")
        files = {modality: _listed(self._get(fields, modality)) for modality in MARKERS}
        messages, text = self._get(fields, "messages"), self._get(fields, "text")
        if messages is None or messages == "":
            if text is None:
                names = self._names["messages"] + self._names["text"]
                if empty := [name for name in names if name in fields]:
                    raise DataError(f"its {empty[0]!r} has no value.")
                wanted = ", ".join(map(repr, names))
                raise DataError(f"it has none of {wanted} among its keys, {list(fields)!r:.200}. {_HINT}")
            if not any(files.values()):
                return self._document(text, fields)
            if not (caption := as_text(text, "the caption")).strip():
                raise DataError("its caption is empty.")
            messages = [{"from": "user", "value": self.caption_prompt}, {"from": "assistant", "value": caption}]
        conversation = parse_conversation(messages, files, finder, self.modalities)
        # An `image` that is null says that the record has none.
        if not any(conversation.files.values()) and not any(fields.keys() & self._names[each] for each in MARKERS):
            self._refuse_stray_media({key: value for key, value in fields.items() if key != "id"}, messages)
        if isinstance(system := fields.get("system"), str) and system and conversation.turns[0].role != "system":
            turns = (Turn("system", as_text(system, "its 'system'")), *conversation.turns)
            conversation = Conversation(turns, conversation.files)
        if sum(len(turn.text) for turn in conversation.turns) > self.limit:
            raise DataError(too_large(self.limit))
        return conversation

    def _get(self, fields: dict[str, object], role: str) -> object:
        values = [fields[name] for name in self._names[role] if fields.get(name) is not None]
        return next((value for value in values if value != "" and value != []), values[0] if values else None)

    def _document(self, text: object, fields: dict[str, object]) -> str:
        # A caption whose picture is not found must not pass for a document.
        for modality in MARKERS:
            if self._get(fields, modality) == "" or (
                modality in self.columns and self._names[modality][0] not in fields
            ):
                raise DataError(f"it has text, but no {modality} under {self._names[modality][0]!r}.")
        self._refuse_stray_media(fields, text)
        if "text" not in self.columns and fields.get("text") is None:
            raise DataError(
                f"it has a caption, but no 'image' or 'audio' among its keys, {list(fields)!r:.200}. {_HINT}"
            )
        document = as_text(text if "text" in self.columns else fields["text"], "its text")
        if len(document) > self.limit:
            raise DataError(too_large(self.limit))
        return document

    def _refuse_stray_media(self, fields: dict[str, object], text: object) -> None:
        for key, value in fields.items() if self.modalities else ():
            is_file = isinstance(value, str) and "://" not in value and modality_of(value[-8:]) in self.modalities
            if (is_file or isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)) and (
                value is not text
            ):
                raise DataError(f"it has no 'image' or 'audio', but {key!r} seems to hold one. {_HINT}")


def _listed(value: Any) -> list[object]:
    value = parsed if isinstance(parsed := from_json(value), list) else value
    return [] if value is None or value == "" else list(value) if type(value) in (list, tuple) else [value]
