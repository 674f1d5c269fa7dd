"""The caption form: media with a text that describes or transcribes them."""

from ..settings import DataError
from .base import Conversation, RecordForm
from .conversations import conversation_of
from .record import Record, as_text, from_json


class CaptionForm(RecordForm):
    """`{"image": ..., "caption": ...}`, which becomes the answer to `data.caption_prompt`.

    A list of captions gives a sample for each.
    """

    def matches(self, record: Record) -> bool:
        return record.get("text") is not None and any(record.media.values())

    def split(self, record: Record) -> list[Record]:
        key = record.key_of("text") or ""
        captions = from_json(record.values[key]) if key == "captions" else record.values[key]
        if not isinstance(captions, list) or not captions:
            return [record]
        return [Record(record.values | {key: each}, record.options, record.finder) for each in captions]

    def parse(self, record: Record) -> Conversation:
        return captioned(record, record.take("text"))


def captioned(record: Record, caption: object) -> Conversation:
    """Returns the conversation in which the record's media are shown, and `caption` is the answer."""
    if not (text := as_text(caption, "the caption")).strip():
        raise DataError("its caption is empty.")
    turns = [{"role": "user", "content": record.options.caption_prompt}, {"role": "assistant", "content": text}]
    return conversation_of(record, turns)
