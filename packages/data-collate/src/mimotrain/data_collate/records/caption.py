"""The caption form: media with a text that describes them."""

from ..settings import DataError
from .base import Conversation, RecordForm
from .record import Record, as_text
from .turns import conversation_of


class CaptionForm(RecordForm):
    """`{"image": ..., "caption": ...}`, which becomes the answer to `data.caption_prompt`."""

    def matches(self, record: Record) -> bool:
        return record.get("text") is not None and any(record.media.values())

    def parse(self, record: Record) -> Conversation:
        if not (caption := as_text(record.get("text"), "the caption")).strip():
            raise DataError("its caption is empty.")
        turns = [{"from": "user", "value": record.options.caption_prompt}, {"from": "assistant", "value": caption}]
        return conversation_of(record, turns)
