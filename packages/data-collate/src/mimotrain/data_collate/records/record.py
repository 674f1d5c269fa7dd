"""Gives record forms access to a raw record's keys, under the names that the settings give them."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from ..modalities.media_encoder import ModalityName
from ..modalities.registry import MODALITIES, modality_of
from ..readers.base import column_key
from ..readers.json_records import parse_json
from ..settings import Columns, DataError
from .media_finder import MediaFinder

COLUMNS_HINT = "Other names go in data.columns, as in {image: photo, text: alt}."

_DEFAULT_KEYS: dict[str, tuple[str, ...]] = {
    "messages": ("conversations", "messages"),
    "text": ("caption", "text"),
    **{name: modality.keys for name, modality in MODALITIES.items()},
}


@dataclass(frozen=True)
class ParseOptions:
    """What is the same for every record of a source."""

    columns: Columns
    modalities: Collection[ModalityName]
    """Those that the model has an encoder for."""
    caption_prompt: str
    max_characters: int

    @cached_property
    def keys(self) -> dict[str, tuple[str, ...]]:
        """The keys under which each field (`messages`, `text` or a modality) is looked for."""
        return _DEFAULT_KEYS | {field: (column_key(name),) for field, name in self.columns.items()}

    @property
    def known_columns(self) -> set[str]:
        return {key for keys in self.keys.values() for key in keys}


class Record:
    """A raw record, with its keys spelt by `column_key`."""

    def __init__(self, raw: dict[Any, object], options: ParseOptions, finder: MediaFinder) -> None:
        self.values = {column_key(key): value for key, value in raw.items()}
        self.options, self.finder = options, finder

    def get(self, field: str) -> object:
        """Returns the value of a field, preferring one that is not empty; or None."""
        values = [self.values[key] for key in self.options.keys[field] if self.values.get(key) is not None]
        return next((value for value in values if value != "" and value != []), values[0] if values else None)

    @cached_property
    def media(self) -> dict[ModalityName, list[object]]:
        """What the record gives as its files of each modality, for `MediaFinder.find`."""
        return {modality: _as_list(self.get(modality)) for modality in MODALITIES}

    def refuse_stray_media(self, text: object, exempt: Collection[str] = ()) -> None:
        """Raises DataError if a key that is not read seems to hold media. The record's own `text` may look so."""
        modalities = self.options.modalities
        for key, value in self.values.items() if modalities else ():
            is_file = isinstance(value, str) and "://" not in value and modality_of(value[-8:]) in modalities
            is_embedded = isinstance(value, bytes) or (isinstance(value, dict) and "bytes" in value)
            if (is_file or is_embedded) and value is not text and key not in exempt:
                raise DataError(f"it has no 'image' or 'audio', but {key!r} seems to hold one. {COLUMNS_HINT}")


def from_json(value: object) -> object:
    """Parses a list or a mapping that a table's cell holds as JSON text. Returns any other value as it is."""
    return parse_json(value) if isinstance(value, str) and value.startswith(("[", "{")) else value


def as_text(value: object, what: str) -> str:
    """Returns a value as text, or raises DataError that calls it `what`."""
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


def _as_list(value: Any) -> list[object]:
    value = parsed if isinstance(parsed := from_json(value), list) else value
    return [] if value is None or value == "" else list(value) if type(value) in (list, tuple) else [value]
