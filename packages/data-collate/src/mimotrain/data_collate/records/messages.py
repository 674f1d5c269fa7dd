"""The conversation form: a list of turns, as LLaVA's `conversations` or OpenAI's `messages`."""

from .base import Conversation, RecordForm
from .conversations import conversation_of
from .record import Record


class MessagesForm(RecordForm):
    """`{"messages": [{"role": ..., "content": ...}, ...]}`, with or without media and tools."""

    def matches(self, record: Record) -> bool:
        key = record.key_of("messages")
        # Beside a text, `conversation` is mostly the name of one.
        if key == "conversation" and "messages" not in record.options.columns and record.get("text") is not None:
            return False
        return key is not None and record.values[key] != ""

    def parse(self, record: Record) -> Conversation:
        return conversation_of(record, record.take("messages"))
