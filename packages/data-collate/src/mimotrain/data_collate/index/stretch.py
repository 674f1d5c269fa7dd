"""Tokenizes a stretch of consecutive records into columns of the index. This is what a worker does."""

import hashlib
import os
import pickle
import zlib
from array import array
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from itertools import batched
from typing import NamedTuple

import numpy as np

from ..chat.conversations import WrittenConversation
from ..chat.documents import cut_document, text_pieces
from ..chat.markers import Expanded
from ..chat.pieces import EncodedText
from ..chat.samples import SampleTokenizer, fit_to_length
from ..modalities.files import MediaFile, Span
from ..modalities.media_encoder import MediaEncoder, ModalityName
from ..modalities.registry import MARKERS
from ..records.base import Conversation, Document
from ..records.media_finder import MediaFinder
from ..records.record import ParseOptions
from ..records.registry import match_form
from ..sample import Sample, padding_sample
from ..settings import DataError, DataSettings
from .media_watch import MediaWatch
from .notes import Notes
from .store import Columns

_EXCHANGE_CHARACTERS = 1000
_RECORDS_AT_ONCE = 128


class RawRecord(NamedTuple):
    """A record as its reader gave it."""

    name: str
    """Its file and position."""
    value: object
    media_root: str


class TextPiece(NamedTuple):
    """A piece of a plain text file."""

    name: str
    text: str
    is_first: bool
    is_last: bool


@dataclass(slots=True)
class _Parsed:
    """A record, or one of the samples that it holds, on its way into a stretch."""

    name: str
    record_name: str | None
    """Under which its ignored keys are counted. Only a record's first sample has it."""
    media_root: str
    content: Conversation | Document | str
    """A text is the cause for which it is bad."""
    looked_at: list[tuple[str, ModalityName]]
    ignored: dict[str, object]
    # The later stages set these, for a conversation.
    written: WrittenConversation = field(init=False)
    expanded: Expanded = field(init=False)
    encoded: EncodedText = field(init=False)
    sample: Sample = field(init=False)
    is_cut: bool = False


class Stretch:
    """The columns and notes of some consecutive samples. Sample ids and token positions count from its start."""

    def __init__(self, encoders: Collection[str]) -> None:
        self.columns, self.notes = Columns(), Notes()
        self._encoders = list(encoders)
        self._samples = 0
        self.media_root = ""
        """That of the record whose samples are being added."""

    def add_sample(self, name: str, sample: Sample, media_rows: dict[bytes, int], exchange: object = None) -> None:
        """Adds a sample. `media_rows` holds the media that this stretch has copied, so that none is copied twice."""
        columns = self.columns
        columns.add_row("tokens", sample.tokens.tobytes())
        columns.add_row("flags", sample.targets.tobytes())
        media = [[item.encoder, self._stored(item.file, media_rows), *item[2:]] for item in sample.media]
        columns.add_json("details", [name, exchange, media])
        columns.append("digests", self._digest(sample) if len(sample) else bytes(8))
        columns.append("first-media", array("q", [0]))
        columns.append("lengths", array("i", [len(sample)]))
        columns.append("targets", array("i", [int(np.count_nonzero(sample.targets))]))
        for number, encoder in enumerate(self._encoders):
            items = sample.media_for(encoder)
            counts, costs = [item.length for item in items], [item.cost for item in items]
            columns.add_row(f"costs-{number}", array("d", costs))
            columns.append(f"cost-{number}", array("d", [sum(costs)]))
            columns.add_row(f"items-{number}", array("i", counts))
            columns.append(f"placeholders-{number}", array("i", [sum(counts)]))
        self._samples += 1

    def add_bad_record(self, name: str, cause: str, pad_id: int) -> None:
        self.columns.append("bad", array("q", [self._samples]))
        self.columns.add_json("causes", f"{name}: {cause}")
        self.add_sample(name, padding_sample(pad_id, 0), {})

    def start_document(self, name: str) -> None:
        self.columns.append("document-starts", array("q", [len(self.columns.data["text"]) // 4]))
        self.columns.add_json("documents", name)

    def add_windows(self, lengths: np.ndarray) -> None:
        """Adds the sizes of windows of text, int32 [windows], whose tokens are stored elsewhere."""
        self.columns.append("lengths", lengths.tobytes())
        self.columns.append("targets", lengths.tobytes())
        for number in range(len(self._encoders)):
            self.columns.append(f"placeholders-{number}", bytes(lengths.nbytes))
            self.columns.append(f"cost-{number}", bytes(8 * len(lengths)))
            self.columns.add_empty_rows(f"items-{number}", len(lengths))
            self.columns.add_empty_rows(f"costs-{number}", len(lengths))

    def _digest(self, sample: Sample) -> bytes:
        names = repr([self._name(item.file) for item in sample.media]).encode()
        return hashlib.blake2b(sample.tokens.tobytes() + sample.targets.tobytes() + names, digest_size=8).digest()

    def _name(self, file: MediaFile) -> object:
        """Returns what tells a file from the others, and stays the same if the data is moved."""
        if file.frames:
            return [self._name(frame) for frame in file.frames]
        if isinstance(file.content, bytes | memoryview):
            name = str(zlib.crc32(file.content))
        elif file.content is None and file.path.startswith(root := _as_folder(self.media_root)):
            name = file.path.removeprefix(root)
        else:
            name = os.path.basename(file.path)
        return name, *(file.time_range or ())

    def _stored(self, file: MediaFile, rows: dict[bytes, int]) -> list[object]:
        frames = [self._stored(frame, rows) for frame in file.frames]
        return [file.path, self._store(file.content, rows), file.time_range, frames]

    def _store(self, content: bytes | memoryview | Span | None, rows: dict[bytes, int]) -> int | Span | None:
        """Copies media that cannot be reached in place, and returns their row."""
        if content is None or isinstance(content, Span):
            return content
        if (content := bytes(content)) not in rows:
            self.columns.add_row("media", content)
            rows[content] = len(rows)
        return rows[content]


class StretchBuilder:
    """Fills one stretch. It depends on nothing but its records, so the index is the same whoever builds it."""

    def __init__(
        self,
        tokenizer: SampleTokenizer,
        encoders: Mapping[str, MediaEncoder],
        settings: DataSettings,
        options: ParseOptions,
    ) -> None:
        self._tokenizer, self._settings, self._options = tokenizer, settings, options
        self._stretch, self._watch = Stretch(encoders), MediaWatch(encoders)
        self._notes = self._stretch.notes
        self._media_rows: dict[bytes, int] = {}
        self._finders: dict[str, MediaFinder] = {}

    def build(self, entries: Sequence[bytes]) -> Stretch:
        """Returns the stretch of these pickled `RawRecord`s and `TextPiece`s."""
        for some in batched(entries, _RECORDS_AT_ONCE):
            self._add_entries([pickle.loads(entry) for entry in some])
        self._watch.write(self._stretch.columns)
        return self._stretch

    def _add_entries(self, entries: Sequence[RawRecord | TextPiece]) -> None:
        # Each stage runs on all of them before the next starts, so that its code stays in the processor's caches.
        items: list[_Parsed | TextPiece] = []
        for entry in entries:
            items += self._parse(entry) if isinstance(entry, RawRecord) else [entry]
        for stage in (self._write, self._expand, self._encode, self._make_sample):
            for item in items:
                if isinstance(item, _Parsed) and isinstance(item.content, Conversation):
                    try:
                        stage(item, item.content)
                    except DataError as error:
                        item.content = str(error)
        for item in items:
            if isinstance(item, _Parsed):
                self._add_parsed(item)
                continue
            try:
                self._add_text(item.name, [item.text], item.is_first, item.is_last)
            except DataError as error:
                raise DataError(f"{item.name}: {error}") from error

    def _parse(self, raw: RawRecord) -> list[_Parsed]:
        if raw.media_root not in self._finders:
            self._finders[raw.media_root] = MediaFinder(raw.media_root)
        finder = self._finders[raw.media_root]
        record_id = raw.value.get("id") if isinstance(raw.value, dict) else None
        name = raw.name + ("" if record_id in (None, "") else f" (id {record_id!r:.80})")
        try:
            form, whole = match_form(raw.value, self._options, finder)
        except DataError as error:
            return [_Parsed(name, None, raw.media_root, str(error), [], {})]
        records, items = form.split(whole), []
        for number, record in enumerate(records, start=1):
            own_name = name if len(records) == 1 else f"{name}, sample {number}"
            finder.looked_at.clear()
            content: Conversation | Document | str
            try:
                content, ignored = form.parse(record), record.ignored()
            except DataError as error:
                content, ignored = str(error), {}
            record_name = name if number == 1 else None
            items.append(_Parsed(own_name, record_name, raw.media_root, content, finder.looked_at.copy(), ignored))
        return items

    def _write(self, item: _Parsed, conversation: Conversation) -> None:
        item.written = self._tokenizer.writer.write(conversation)
        item.ignored |= item.written.ignored

    def _expand(self, item: _Parsed, conversation: Conversation) -> None:
        item.expanded = self._tokenizer.expand(item.written, conversation)

    def _encode(self, item: _Parsed, conversation: Conversation) -> None:
        item.encoded = self._tokenizer.pieces.encode(item.expanded.text)

    def _make_sample(self, item: _Parsed, conversation: Conversation) -> None:
        whole = self._tokenizer.sample(item.expanded, item.encoded)
        item.sample = fit_to_length(whole, self._settings.seq_length, truncate=self._settings.truncate)
        item.is_cut = len(whole) > len(item.sample)

    def _add_parsed(self, item: _Parsed) -> None:
        self._stretch.media_root = item.media_root
        if isinstance(item.content, Conversation):
            self._add_conversation(item, item.content)
        elif isinstance(item.content, Document):
            try:
                self._add_document(item.name, item.content)
            except DataError as error:  # It has added nothing.
                item.content = str(error)
        self._watch.add(item.looked_at, usable=not isinstance(item.content, str))
        if isinstance(item.content, str):
            self._stretch.add_bad_record(item.name, item.content, self._tokenizer.vocabulary.pad_id)
        elif item.record_name:
            for key, value in item.ignored.items():
                self._notes.add("ignored", item.record_name, value, subject=key)

    def _add_conversation(self, item: _Parsed, conversation: Conversation) -> None:
        name, written = item.name, item.written
        self._add_sample(name, item.sample, _first_exchange(conversation))
        self._notes.conversations += 1
        if item.is_cut:
            self._notes.add("truncated", name)
        for modality, files in conversation.files.items():
            questions = (turn.text for turn in conversation.turns if turn.role == "user")
            if not files and any(MARKERS[modality] in question for question in questions):
                self._notes.add("lone marker", name, MARKERS[modality])
        if written.spelt_token:
            self._notes.add("spelt token", name, written.spelt_token)
        if any(
            turn.trained and not turn.text.strip() and "tool_calls" not in turn.other_keys
            for turn in conversation.turns
        ):
            self._notes.add("empty answer", name)

    def _add_document(self, name: str, document: Document) -> None:
        text = "".join(part.text for part in document.parts)
        if document.files:
            samples = cut_document(self._tokenizer.document(document), self._settings.seq_length)
            for number, sample in enumerate(samples, start=1):
                self._add_sample(name if len(samples) == 1 else f"{name}, window {number}", sample)
            if token := self._tokenizer.spelt_token(text):
                self._notes.add("spelt token", name, token)
        elif text.strip():
            self._add_text(name, list(text_pieces([text])), is_first=True, is_last=True)
        else:
            self._notes.add("blank", name)

    def _add_sample(self, name: str, sample: Sample, exchange: tuple[str, str] | None = None) -> None:
        self._stretch.add_sample(name, sample, self._media_rows, exchange)
        if not np.count_nonzero(sample.targets):
            self._notes.add("no targets", name)

    def _add_text(self, name: str, pieces: Sequence[str], is_first: bool, is_last: bool) -> None:
        """Adds some of a document without media to the text that is cut into windows."""
        vocabulary, columns = self._tokenizer.vocabulary, self._stretch.columns
        tokens = [self._tokenizer.text(piece) for piece in pieces]
        if is_first:
            self._stretch.start_document(name)
            columns.append("text", array("i", vocabulary.document_start))
        for each in tokens:
            columns.append("text", each.tobytes())
        if is_last:
            columns.append("text", array("i", [vocabulary.eos_id]))
        if token := next(filter(None, map(self._tokenizer.spelt_token, pieces)), None):
            self._notes.add("spelt token", name, token)


@lru_cache
def _as_folder(path: str) -> str:
    return os.path.join(path, "")


def _first_exchange(conversation: Conversation) -> tuple[str, str]:
    """Returns the start of the first answer that is trained on, and of the question before it."""
    question = ""
    for turn in conversation.turns:
        if turn.trained:
            return question, turn.text[:_EXCHANGE_CHARACTERS]
        if turn.role == "user":
            question = turn.text[:_EXCHANGE_CHARACTERS]
    return question, ""
