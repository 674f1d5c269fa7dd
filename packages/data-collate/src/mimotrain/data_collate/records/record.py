"""Gives record forms access to a raw record's keys, and keeps track of those that nothing reads."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from functools import cached_property

from ..modalities.files import MediaFile
from ..modalities.media_encoder import ModalityName
from ..modalities.registry import MODALITIES, modality_of
from ..readers.base import column_key
from ..readers.json_records import parse_json
from ..settings import Columns, DataError
from .frame_rates import with_frame_rate
from .media_finder import TIMED, MediaFinder, is_image, time_range_of, with_time_range

COLUMNS_HINT = "Other names go in data.columns, as in {image: photo, text: alt}."

_DEFAULT_KEYS: dict[str, tuple[str, ...]] = {
    "messages": ("conversations", "messages", "conversation"),
    "text": ("caption", "text", "captions"),
    "prompt": ("instruction", "prompt", "question", "query", "problem", "input"),
    "completion": ("output", "completion", "response", "answer", "solution"),
    "chosen": ("chosen", "chosen_messages", "chosen_response"),
    "rejected": ("rejected", "rejected_messages", "rejected_response"),
    **{name: modality.keys for name, modality in MODALITIES.items()},
}
# Those of Hugging Face's image and audio folders, where the extension tells the modality.
FILE_KEYS = ("file_name", "file_names")


@dataclass(frozen=True)
class ParseOptions:
    """What is the same for every record of a source."""

    columns: Columns
    modalities: Collection[ModalityName]
    """Those that the model has an encoder for."""
    caption_prompt: str
    pairs: bool = False
    """Whether every record must be a pair of answers. Otherwise none may be."""
    keep_columns: Sequence[str] = ()

    @cached_property
    def keys(self) -> dict[str, tuple[str, ...]]:
        """The keys under which each field (a key of `Columns`) is looked for."""
        return _DEFAULT_KEYS | {field: (column_key(name),) for field, name in self.columns.items()}


class Record:
    """A raw record, with its keys spelt by `column_key`. A *field* is a meaning, such as `text`, with several keys."""

    def __init__(self, raw: dict[str, object], options: ParseOptions, finder: MediaFinder) -> None:
        self.values = {column_key(key): value for key, value in raw.items()}
        self.options, self.finder = options, finder
        self.ignored_inside: dict[str, object] = {}
        """An example of each key of a turn or a part that has no effect."""
        self._read = {"id"}  # It is part of the record's name.
        if len(self.values) < len(raw):
            self.ignored_inside = {str(k): v for k, v in raw.items() if self.values[column_key(k)] is not v}

    def key_of(self, field: str) -> str | None:
        """Returns the key that holds a field, preferring one whose value is not empty."""
        keys = [key for key in self.options.keys[field] if self.values.get(key) is not None]
        if len(keys) > 1:
            return self.first_key(*keys) or keys[0]
        return keys[0] if keys else None

    def first_key(self, *keys: str) -> str | None:
        """Returns the first of these keys that has a value that is not empty."""
        for key in keys:
            if key in self.values and not is_empty(self.values[key]):
                return key
        return None

    def get(self, field: str) -> object:
        """Returns the value of a field, or None, without counting it as read."""
        return self.values[key] if (key := self.key_of(field)) is not None else None

    def take(self, field: str) -> object:
        """Returns the value of a field, or None, and counts it as read."""
        return self._take(self.key_of(field))

    def take_key(self, *keys: str) -> object:
        """Returns the first value under these keys that is not empty, or None, and counts it as read."""
        return self._take(self.first_key(*keys))

    def _take(self, key: str | None) -> object:
        if key is None:
            return None
        self._read.add(key)
        return self.values[key]

    def has_read(self, key: str) -> bool:
        """Tells whether a key has been taken, as the answer is by `data.columns: {completion: label}`."""
        return key in self._read

    def ignored(self) -> dict[str, object]:
        """Returns the keys that have a value, and that nothing has read."""
        unread = {key: value for key, value in self.values.items() if key not in self._read and not is_empty(value)}
        # `caption` and `text` are often the same text twice.
        if unread and isinstance(text := self.get("text"), str) and self._read.intersection(self.options.keys["text"]):
            unread = {key: value for key, value in unread.items() if not (isinstance(value, str) and value == text)}
        return unread | self.ignored_inside

    @cached_property
    def media(self) -> dict[ModalityName, list[object]]:
        """What the record gives as its files of each modality, for `MediaFinder.find`."""
        options = self.options
        media: dict[ModalityName, list[object]] = {}
        for name, modality in MODALITIES.items():
            items = as_list(self.take(name))
            look_further = not items and name not in options.columns and self.first_key(*modality.other_keys)
            # To a text model, a document that only mentions where its picture is stays a document.
            if look_further and (name in options.modalities or self.get("text") is None):
                items = as_list(self.take_key(*modality.other_keys))
            # Where a video is meant, a list of images is the frames of one.
            media[name] = [items] if name == "video" and items and all(map(is_image, items)) else items
        if (key := self.first_key(*FILE_KEYS)) and not any(media.values()) and not self.has_media_key:
            for file in as_list(self.values[key]):
                if (kind := modality_of(str(file).strip())) and kind in options.modalities:
                    media[kind].append(file)
                    self._read.add(key)
        return media

    @property
    def has_media_key(self) -> bool:
        """Whether it has a key such as `image`. One that is null says that the record has no media."""
        return any(key in self.values for modality in MODALITIES for key in self.options.keys[modality])

    def cut_to_time_range(self, files: dict[ModalityName, tuple[MediaFile, ...]]) -> None:
        """Gives the record's clip or video, among its `files`, the time range that the record's own keys name."""
        for modality, plural in TIMED.items():
            if not (clips := files.get(modality)):
                continue
            time_range, keys = time_range_of(self.values)
            if time_range and len(clips) == 1:
                files[modality] = (with_time_range(clips[0], time_range),)
                self._read.update(keys)
            elif time_range and time_range.start is not None:
                raise DataError(f"it has {len(clips)} {plural}, so it is unclear which its {keys[0]!r} belongs to.")

    def set_frame_rates(
        self,
        files: dict[ModalityName, tuple[MediaFile, ...]],
        parts: Sequence[dict[str, object]] = (),
        template_kwargs: dict[str, object] | None = None,
    ) -> None:
        """Gives each list of frames among `files` the rate in its part, or else in the record or its template's
        variables, where ms-swift has it. A variable that is read is removed from `template_kwargs`."""
        videos, variables = [], dict(template_kwargs or {})
        for number, video in enumerate(files.get("video", ())):
            part = parts[number] if number < len(parts) else {}
            video, part_key = with_frame_rate(video, part)
            video, own_key = with_frame_rate(video, self.values, number)
            video, variable = with_frame_rate(video, variables, number)
            videos.append(video)
            self.ignored_inside |= {f"messages[].content[].{key}": part[key] for key in part if key != part_key}
            self._take(own_key)
            if template_kwargs and variable:
                template_kwargs.pop(variable, None)
        if videos:
            files["video"] = tuple(videos)

    def refuse_stray_media(self) -> None:
        """Raises DataError if a key that is not read seems to hold media that the model could take."""
        if not self.options.modalities:
            return
        for key, value in self.values.items():
            if key not in self._read and any(map(self._seems_media, as_list(value)[:8])):
                raise DataError(f"it has no 'image', 'video' or 'audio', but {key!r} seems to hold one. {COLUMNS_HINT}")

    def _seems_media(self, value: object) -> bool:
        if isinstance(value, dict):
            return "bytes" in value or "array" in value or self._seems_media(value.get("path"))
        if isinstance(value, str):
            name = value.partition("?")[0] if "://" in value[:16] else value
            return modality_of(name[-8:]) in self.options.modalities or value.startswith(("data:image", "data:audio"))
        return isinstance(value, bytes)


def is_empty(value: object) -> bool:
    """Tells whether a value says nothing, as a table's cell does in a row that lacks the key."""
    return value is None or (isinstance(value, (str, list, dict)) and not value)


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


def as_list(value: object) -> list[object]:
    """Returns a list, one in JSON text, a single value or nothing as a list."""
    if is_empty(value):
        return []
    items = parsed if isinstance(parsed := from_json(value), list) else value
    # Not subclasses, because a `MediaFile` is a named tuple.
    return list(items) if type(items) is list or type(items) is tuple else [items]
