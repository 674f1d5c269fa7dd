"""Reads a source's files into parts: runs of samples of one kind."""

import logging
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Protocol

from transformers import PreTrainedTokenizerFast

from .chat import ChatEncoder, fit
from .conversations import Conversation, parse_conversation
from .files import find_files, holds_records, read_text
from .media import MediaEncoder
from .records import read_records
from .sample import Sample
from .settings import DataError, DataSettings
from .vocabulary import Vocabulary
from .windows import TextWindows, encode_document

logger = logging.getLogger(__name__)


class Part(Protocol):
    """Samples numbered from 0. A corpus asks nothing else of a file format."""

    def __len__(self) -> int: ...

    def sample(self, number: int) -> Sample | DataError: ...

    def name_of(self, number: int) -> str: ...

    def turns(self, number: int) -> tuple[str, str] | None: ...


@dataclass
class Conversations:
    """One sample for each record, bad ones too, so that mending a record moves no other's id."""

    names: list[str] = field(default_factory=list)
    samples: list[Sample | DataError] = field(default_factory=list)
    exchanges: dict[int, tuple[str, str]] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.samples)

    def sample(self, number: int) -> Sample | DataError:
        return self.samples[number]

    def name_of(self, number: int) -> str:
        return self.names[number]

    def turns(self, number: int) -> tuple[str, str] | None:
        return self.exchanges.get(number)


def read_parts(
    source: str,
    settings: DataSettings,
    tokenizer: PreTrainedTokenizerFast,
    vocabulary: Vocabulary,
    encoders: Mapping[str, MediaEncoder],
) -> list[Part]:
    """Give a part for each file of conversations, and then one for all the text."""
    chat = ChatEncoder(tokenizer, vocabulary, encoders)
    parts: list[Part] = []
    documents = []
    for path in find_files(source):
        text = read_text(path)
        if holds_records(path, text):
            parts.append(_read_conversations(path, text, settings, chat))
        elif text.strip():
            try:
                documents.append((str(path), encode_document(text, vocabulary)))
            except DataError as error:
                raise DataError(f"{path}: {error}") from error
    if documents:
        parts.append(TextWindows(documents, settings.seq_length))
    return parts


def _read_conversations(path: Path, text: str, settings: DataSettings, chat: ChatEncoder) -> Conversations:
    # Absolute, because media are opened later, perhaps from another working directory.
    media_root = Path(settings.media_root or path.parent).expanduser().absolute()
    part = Conversations()
    truncated = 0
    for number, (name, record) in enumerate(read_records(path, text)):
        part.names.append(name)
        try:
            if isinstance(record, DataError):
                raise record
            conversation = parse_conversation(record, media_root, chat.modalities)
            whole = chat.encode(conversation)
            part.samples.append(fit(whole, settings.seq_length, chat.encoders, truncate=settings.truncate))
        except DataError as error:
            # A new error, because the caught one's traceback keeps the whole file in memory.
            part.samples.append(DataError(str(error)))
        else:
            part.exchanges[number] = _first_exchange(conversation)
            truncated += len(whole) > settings.seq_length
    if truncated:
        logger.warning("%s: cut %d of %d conversations to %d tokens.", path, truncated, len(part), settings.seq_length)
    return part


def _first_exchange(conversation: Conversation) -> tuple[str, str]:
    first = {turn.role: turn.text for turn in reversed(conversation.turns)}
    return first.get("user", ""), first.get("assistant", "")
