"""The record form of preference data: a prompt, with a chosen and a rejected answer."""

from dataclasses import replace

from ..settings import DataError
from .base import Conversation, Pair, RecordForm
from .conversation_forms import answer_turns, is_turns, prompt_turns, turns_in
from .conversations import conversation_of
from .record import Record, is_empty
from .turns import role_of

type Messages = list[dict[str, object]]

_OTHER_MEDIA_KEYS = {"rejected_images": "image", "rejected_videos": "video", "rejected_audios": "audio"}


class PairForm(RecordForm):
    """`chosen` and `rejected`, each of which is a whole conversation, or an answer to the record's prompt.

    Without `chosen`, the chosen answer is the record's own: the end of its `messages`, or its completion.
    """

    def matches(self, record: Record) -> bool:
        if (rejected := record.get("rejected")) == "":  # An empty answer, or an empty cell in a row that is no pair.
            return _has(record, "chosen")
        return not is_empty(rejected) and not isinstance(rejected, bool)

    def parse(self, record: Record) -> Pair:
        for key, field in _OTHER_MEDIA_KEYS.items():
            if record.take_key(key) not in (None, record.get(field)):
                raise DataError(f"its prompts differ: it has {key!r}. Both answers must be to the same media.")
        chosen, rejected = _chosen(record), answer_turns(record.take("rejected"))
        if _is_whole(chosen) and _is_whole(rejected) and _goes_on_from_prompt(record, chosen):
            chosen, rejected = _prompt(record) + chosen, _prompt(record) + rejected
        if _is_whole(chosen):
            prompt = chosen[: _last_answer(chosen)]
        elif _is_whole(rejected) and not _has(record, "messages") and not _has(record, "prompt"):
            prompt = rejected[: _last_answer(rejected)]
        else:
            prompt = _prompt(record)
        first, second = (conversation_of(record, x if _is_whole(x) else prompt + x) for x in (chosen, rejected))
        if _is_whole(chosen) or _is_whole(rejected):
            length = _shared_turns(first, second)
            _take_repetitions(record, chosen, first)
        else:
            length = len(first.turns) - len(chosen)
        _check(first, second, length)
        return Pair(_with_prompt(first, length), _with_prompt(second, length))


def _has(record: Record, field: str) -> bool:
    return not is_empty(record.get(field))


def _chosen(record: Record) -> Messages:
    if _has(record, "chosen"):
        return answer_turns(record.take("chosen"))
    if _has(record, "messages") and role_of((messages := turns_in(record.take("messages")))[-1]) == "assistant":
        return messages
    if _has(record, "completion"):
        return answer_turns(record.take("completion"))
    if record.get("chosen") == "":
        return answer_turns(record.take("chosen"))
    raise DataError("it has a rejected answer, but no chosen one. Name its key in data.columns, as in {chosen: good}.")


def _prompt(record: Record) -> Messages:
    if _has(record, "messages"):
        prompt = turns_in(record.take("messages"))
    elif _has(record, "prompt") or any(record.media.values()):
        asked = record.get("prompt") is not None
        prompt = prompt_turns(record) if asked else [{"role": "user", "content": record.options.caption_prompt}]
    else:
        raise DataError(
            "it has two answers, but no 'prompt'. Name its key in data.columns, as in {prompt: q}, or split the "
            "prompt off with the source's preprocess."
        )
    if role_of(prompt[-1]) == "assistant":
        raise DataError("its prompt ends with an answer, which 'chosen' and 'rejected' would follow. Remove one.")
    return prompt


def _is_whole(messages: Messages) -> bool:
    """Tells a conversation that holds its prompt from an answer, which may call tools."""
    return any(role_of(message) in ("system", "user") for message in messages)


def _goes_on_from_prompt(record: Record, messages: Messages) -> bool:
    """Tells whether turns that hold a question are still not whole: they open with the answer to the `prompt`."""
    prompt = record.get("prompt")
    return role_of(messages[0]) == "assistant" and is_turns(prompt) and role_of(turns_in(prompt)[0]) != "assistant"


def _last_answer(messages: Messages) -> int:
    """Returns where the assistant's turns at the end begin."""
    return max(number + 1 for number, message in enumerate(messages) if role_of(message) != "assistant")


def _shared_turns(first: Conversation, second: Conversation) -> int:
    """Returns how many turns both begin with, in whichever spelling."""
    for number, (one, other) in enumerate(zip(first.turns, second.turns, strict=False)):
        if (one.role, one.text, one.other_keys) != (other.role, other.text, other.other_keys):
            return number
    if len(first.turns) == len(second.turns):
        raise DataError("its chosen and rejected answers are equal.")
    return min(len(first.turns), len(second.turns))


def _take_repetitions(record: Record, chosen: Messages, conversation: Conversation) -> None:
    """Counts as read the keys that only repeat the chosen conversation or its prompt, as in UltraFeedback."""
    for field in ("messages", "prompt"):
        if is_turns(value := record.get(field)):
            if (turns := turns_in(value)) == chosen[: len(turns)]:
                record.take(field)
        elif isinstance(value, str) and any(turn.text.endswith(value) for turn in conversation.turns):
            record.take(field)


def _check(first: Conversation, second: Conversation, length: int) -> None:
    """Raises DataError unless both have the same media, and an answer after the first `length` turns."""
    for name, conversation in (("chosen", first), ("rejected", second)):
        roles = [turn.role for turn in conversation.turns[length:]]
        if "user" in roles or "system" in roles or roles[:1] == ["tool"]:
            raise DataError(
                f"its prompts differ: the chosen and rejected conversations part at turn {length + 1}, but may "
                "differ only after their last question."
            )
        if not any(turn.trained for turn in conversation.turns[length:]):
            raise DataError(f"its {name} conversation has no answer to learn from after the prompt.")
    if first.files != second.files:
        raise DataError("its prompts differ: the chosen and rejected conversations have other media.")


def _with_prompt(conversation: Conversation, length: int) -> Conversation:
    """Returns the conversation with the answers among its first `length` turns as context."""
    prompt = (turn._replace(trained=False) for turn in conversation.turns[:length])
    return replace(conversation, turns=(*prompt, *conversation.turns[length:]))
