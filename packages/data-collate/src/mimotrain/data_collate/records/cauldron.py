"""The form of the_cauldron and FineVision: images, and a list of questions with their answers."""

from ..settings import DataError
from .base import Conversation, RecordForm
from .conversations import conversation_of
from .record import Record, as_list
from .turns import message_list


class CauldronForm(RecordForm):
    """`{"images": [...], "texts": [{"user": ..., "assistant": ...}, ...]}`, which is one conversation."""

    columns = ("texts",)

    def matches(self, record: Record) -> bool:
        texts = as_list(record.values.get("texts"))
        return bool(texts) and isinstance(texts[0], dict) and record.get("text") is None

    def parse(self, record: Record) -> Conversation:
        turns = []
        for number, exchange in enumerate(message_list(record.take_key("texts")), start=1):
            if not isinstance(exchange, dict) or not exchange.keys() >= {"user", "assistant"}:
                raise DataError(f"entry {number} of its 'texts' is {exchange!r:.80}, without 'user' and 'assistant'.")
            other_keys = {key: each for key, each in exchange.items() if key not in ("user", "assistant")}
            turns.append({"role": "user", "content": exchange["user"]})
            turns.append(other_keys | {"role": "assistant", "content": exchange["assistant"]})
        return conversation_of(record, turns)
