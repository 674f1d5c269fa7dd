"""The record forms that become conversations."""

from ..settings import DataError
from .base import Conversation, RecordForm
from .conversations import conversation_of
from .record import Record, as_list, as_text, from_json
from .turns import message_list

_CONTEXT_KEYS = ("input", "context")


class MessagesForm(RecordForm):
    """A list of turns, as LLaVA's `conversations` or OpenAI's `messages`, with or without media and tools."""

    def matches(self, record: Record) -> bool:
        key = record.key_of("messages")
        # Beside a text, `conversation` is mostly the name of one.
        if key == "conversation" and "messages" not in record.options.columns and record.get("text") is not None:
            return False
        return key is not None and record.values[key] != ""

    def parse(self, record: Record) -> Conversation:
        return conversation_of(record, record.take("messages"))


class CauldronForm(RecordForm):
    """The conversations of the_cauldron and FineVision: `{"images": [...], "texts": [{user, assistant}, ...]}`."""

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


class CaptionForm(RecordForm):
    """`{"image": ..., "caption": ...}`, which becomes the answer to `data.caption_prompt`.

    A list of captions gives a sample for each. A clip's text may also have one of the names that speech corpora use.
    """

    columns = ("transcription", "transcript", "sentence")

    def matches(self, record: Record) -> bool:
        if record.get("text") is None:
            return bool(record.first_key(*self.columns) and record.media["audio"])
        return any(record.media.values())

    def split(self, record: Record) -> list[Record]:
        if (key := record.key_of("text")) is None:
            return [record]
        captions = from_json(record.values[key]) if key == "captions" else record.values[key]
        if not isinstance(captions, list) or not captions:
            return [record]
        return [Record(record.values | {key: each}, record.options, record.finder) for each in captions]

    def parse(self, record: Record) -> Conversation:
        caption = record.take_key(*self.columns) if record.get("text") is None else record.take("text")
        if not (text := as_text(caption, "the caption")).strip():
            raise DataError("its caption is empty.")
        turns = [{"role": "user", "content": record.options.caption_prompt}, {"role": "assistant", "content": text}]
        return conversation_of(record, turns, is_caption=True)


class InstructionForm(RecordForm):
    """Alpaca's `{instruction, input, output}`, `{prompt, completion}` and `{question, answer}`, with or without media.

    The prompt and the completion may each be a list of turns. Answers within the prompt are then context.
    """

    columns = ("context", "history")

    def matches(self, record: Record) -> bool:
        chosen = record.options.columns.keys() & {"prompt", "completion"}
        # A record that also has `text` holds its own formatting of the same, unless the settings say otherwise.
        if not chosen and record.first_key(*record.options.keys["text"]):
            return False
        return record.get("prompt") is not None and record.get("completion") is not None

    def parse(self, record: Record) -> Conversation:
        prompt = prompt_turns(record)
        _refuse_doubt(record, "completion")
        return conversation_of(record, [*prompt, *answer_turns(record.take("completion"))])


def prompt_turns(record: Record) -> list[dict[str, object]]:
    """Returns the turns of a record's prompt, with its history and context. Answers among them are not trained on."""
    _refuse_doubt(record, "prompt")
    if key := record.first_key("choices", "options", "passage"):
        raise DataError(f"its question needs its {key!r}. Write them into it with the source's preprocess.")
    if is_turns(prompt := record.take("prompt")):
        return [*_history(record), *({**turn, "loss": False} for turn in turns_in(prompt))]
    question = as_text(prompt, "its prompt")
    for key in _CONTEXT_KEYS:
        if key != record.key_of("prompt") and (context := record.take_key(key)) is not None:
            question += "\n\n" + as_text(context, f"its {key!r}")
    return [*_history(record), {"role": "user", "content": question}]


def answer_turns(value: object) -> list[dict[str, object]]:
    """Returns the turns of an answer that is given as a text, a turn or a list of turns."""
    return turns_in(value) if is_turns(value) else [{"role": "assistant", "content": value}]


def _refuse_doubt(record: Record, field: str) -> None:
    """Raises DataError unless it is clear which key holds the field."""
    keys = [key for key in record.options.keys[field] if key not in _CONTEXT_KEYS and record.first_key(key)]
    if len({str(record.values[key]) for key in keys}) > 1:
        raise DataError(
            f"either {keys[0]!r} or {keys[1]!r} could be its {field}. Choose one in data.columns, as in "
            f"{{{field}: {keys[0]}}}, or join them with the source's preprocess."
        )


def is_turns(value: object) -> bool:
    # A text that only looks like JSON is still a prompt or an answer.
    parsed = from_json(value)
    first = parsed[0] if isinstance(parsed, list) and parsed else parsed
    keys = set(first) if isinstance(first, dict) else set()
    is_turn = keys >= {"role", "content"} or keys >= {"from", "value"} or keys >= {"role", "tool_calls"}
    return is_turn or (isinstance(value, list) and "role" in keys)


def turns_in(value: object) -> list[dict[str, object]]:
    parsed = from_json(value)
    single = isinstance(parsed, dict) and isinstance(parsed.get("role") or parsed.get("from"), str)
    turns = message_list([parsed] if single else parsed)
    mappings = [turn for turn in turns if isinstance(turn, dict)]
    if len(mappings) < len(turns):
        raise DataError(f"{value!r:.80} is not a list of turns.")
    return mappings


def _history(record: Record) -> list[dict[str, object]]:
    """Returns the earlier exchanges, which LLaMA-Factory lists as [question, answer] pairs."""
    turns: list[dict[str, object]] = []
    for pair in as_list(record.take_key("history")):
        if not isinstance(pair, list) or len(pair) != 2:
            raise DataError(f"its 'history' holds {pair!r:.80}, not a question and an answer.")
        turns += [{"role": "user", "content": pair[0]}, {"role": "assistant", "content": pair[1]}]
    return turns
