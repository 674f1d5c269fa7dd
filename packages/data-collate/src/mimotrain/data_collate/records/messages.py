"""The conversation form: a list of turns, as LLaVA's `conversations` or OpenAI's `messages`."""

from .base import Conversation, RecordForm
from .record import Record
from .turns import conversation_of


class MessagesForm(RecordForm):
    """`{"messages": [{"role": ..., "content": ...}, ...]}`, with or without media."""

    def matches(self, record: Record) -> bool:
        return record.get("messages") not in (None, "")

    def parse(self, record: Record) -> Conversation:
        return conversation_of(record, record.get("messages"))
