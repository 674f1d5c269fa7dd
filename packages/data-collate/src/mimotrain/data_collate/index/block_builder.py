"""Tokenizes consecutive entries into a block of the index. This is what a worker does."""

import pickle
import re
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import cache
from itertools import batched

import numpy as np

from ..chat.conversations import WrittenConversation
from ..chat.pairs import join_pair
from ..chat.samples import SampleTokenizer, cut_document, fit_to_length, text_pieces
from ..memory import WorkNotes, raise_if_out_of_memory
from ..modalities.media_encoder import ModalityName
from ..modalities.registry import MARKERS
from ..readers.text_stream import too_large
from ..records.base import Conversation, Document, Pair
from ..records.kept_columns import has_decimal_comma, is_number, take_kept
from ..records.markup import find_markup
from ..records.media_finder import MediaFinder
from ..records.record import ParseOptions
from ..records.registry import match_form
from ..sample import Sample
from ..settings import DataError
from .block import IndexBlock
from .cache import MediaWatch
from .entries import RawRecord, TextPiece
from .notes import Notes
from .sides import Key, is_held_out, media_keys, text_key
from .store import Columns

_EXCHANGE_CHARACTERS = 1000
_RECORDS_AT_ONCE = 128


@dataclass(slots=True)
class _Parsed:
    """A record, or one of the samples that it holds, on its way into a block."""

    name: str
    record_name: str | None
    """Under which its ignored keys are counted. Only a record's first sample has it."""
    media_root: str
    content: Conversation | Document | str
    """A text is the cause for which it is bad."""
    looked_at: list[tuple[str, ModalityName]]
    ignored: dict[str, object]
    rejected: Conversation | None = None
    """Of a pair, whose chosen conversation is the `content`."""
    kept: dict[str, object] = field(default_factory=dict)
    from_cells: bool = False
    keys: list[Key] = field(default_factory=list)
    """Under `data.valid_fraction`, those of its media, or else that of its text."""
    is_held_out: bool = False
    # `_tokenize` sets these, for a conversation.
    filled: Conversation = field(init=False)
    turned_image: str | None = None
    written: WrittenConversation = field(init=False)
    sample: Sample = field(init=False)
    is_cut: bool = False


class BlockBuilder:
    """Makes one block for each side. It depends on nothing but its records, so any process builds the same."""

    def __init__(self, tokenizer: SampleTokenizer, options: ParseOptions, at_work: WorkNotes) -> None:
        self._tokenizer, self._settings, self._options = tokenizer, tokenizer.settings, options
        self._watch = MediaWatch(tokenizer.encoders)
        self._sides = [_BlockFiller(tokenizer, self._watch) for _ in range(2 if self._settings.valid_fraction else 1)]
        self._finder_for = cache(MediaFinder)
        self._keys_of_first = cache(self._keys_of_entry)
        self._reading = at_work.reading

    def build(self, entries: Sequence[bytes]) -> list[tuple[Columns, Notes]]:
        """Returns the columns and the notes of these pickled `RawRecord`s and `TextPiece`s.

        Under `data.valid_fraction`, those of the held-out samples follow those of the others.
        """
        for some in batched(entries, _RECORDS_AT_ONCE):
            items: list[_Parsed | TextPiece] = []
            for entry in [pickle.loads(each) for each in some]:
                with self._reading(entry.name):
                    items += self._parse(entry) if isinstance(entry, RawRecord) else [entry]
            # Each stage runs on all of them before the next starts, so that its code stays in the processor's caches.
            waiting = [(item.name, self._tokenize(item)) for item in items if isinstance(item, _Parsed)]
            while waiting:
                waiting = [each for each in waiting if self._run_stage(*each)]
            for item in items:
                with self._reading(item.name):
                    self._sides[item.is_held_out].add(item)
        self._watch.write(self._sides[0].columns)
        return [(side.columns, side.notes) for side in self._sides]

    def _run_stage(self, name: str, stages: Iterator[None]) -> bool:
        """Runs the next of a record's stages, and tells whether another follows."""
        with self._reading(name):
            return next(stages, False) is None

    def _parse(self, raw: RawRecord) -> list[_Parsed]:
        finder = self._finder_for(raw.media_root)
        record_id = raw.value.get("id") if isinstance(raw.value, dict) else None
        name = raw.name + ("" if record_id in (None, "") else f" (id {record_id!r:.80})")
        try:
            form, whole = match_form(raw.value, self._options, finder)
        except DataError as error:
            return [_Parsed(name, None, finder.root, str(error), [], {})]
        records, items = form.split(whole), []
        for number, record in enumerate(records, start=1):
            own_name = name if len(records) == 1 else f"{name}, sample {number}"
            finder.looked_at.clear()
            item = _Parsed(own_name, name if number == 1 else None, finder.root, "", [], {}, from_cells=raw.from_cells)
            try:
                item.kept = take_kept(record, from_cells=raw.from_cells)
                parsed = form.parse(record)
                for content in parsed if isinstance(parsed, Pair) else [parsed]:
                    self._check_size(content)
                item.content, item.rejected = parsed if isinstance(parsed, Pair) else (parsed, None)
                item.ignored = record.ignored()
                if fraction := self._settings.valid_fraction:
                    self._choose_side(item, raw.first_part, fraction)
            except DataError as error:
                raise_if_out_of_memory(error)
                item.content = str(error)
            item.looked_at = finder.looked_at.copy()
            items.append(item)
        return items

    def _choose_side(self, item: _Parsed, first_part: bytes | None, fraction: float) -> None:
        """Goes by the record's media. Without any, it follows the `first_part`, if it has one, or goes by its text."""
        assert not isinstance(item.content, str)
        media = media_keys(item.content)
        item.keys = deciding = media or [text_key(item.content)]
        if first_part and not media:
            deciding = self._keys_of_first(first_part) or deciding
        # The least key, because that does not depend on the order of a record's files.
        item.is_held_out = is_held_out(min(deciding), fraction)

    def _keys_of_entry(self, entry: bytes) -> list[Key]:
        return self._parse(pickle.loads(entry))[0].keys

    def _check_size(self, content: Conversation | Document) -> None:
        texts = content.turns if isinstance(content, Conversation) else content.parts
        if sum(len(each.text) for each in texts) > (limit := self._settings.max_record_characters):
            raise DataError(too_large(limit))

    def _tokenize(self, item: _Parsed) -> Iterator[None]:
        """Makes a conversation's sample, or marks it as bad. It pauses after each stage."""
        if not isinstance(item.content, Conversation):
            return
        try:
            item.filled = self._tokenizer.boxes.fill(item.content)
            item.turned_image = self._tokenizer.boxes.turned_image(item.content)
            item.written = self._tokenizer.writer.write(item.filled)
            item.ignored |= item.written.ignored
            yield
            expanded = self._tokenizer.expand(item.written, item.content)
            yield
            encoded = self._tokenizer.vocabulary.encode_in_pieces(expanded.text)
            yield
            whole = self._tokenizer.sample(expanded, encoded)
            item.sample = fit_to_length(whole, self._settings.seq_length, truncate=self._settings.truncate)
            item.is_cut = len(whole) > len(item.sample)
            if item.rejected:
                self._join_rejected(item, item.rejected)
        except DataError as error:
            raise_if_out_of_memory(error)
            item.content = str(error)

    def _join_rejected(self, item: _Parsed, rejected: Conversation) -> None:
        """Makes a pair's sample of that of its chosen conversation."""
        tokenizer = self._tokenizer
        written = tokenizer.writer.write(tokenizer.boxes.fill(rejected))
        expanded = tokenizer.expand(written, rejected)
        whole = tokenizer.sample(expanded, tokenizer.vocabulary.encode_in_pieces(expanded.text))
        fitted = fit_to_length(whole, self._settings.seq_length, truncate=self._settings.truncate)
        item.sample = join_pair(item.sample, fitted, tokenizer.vocabulary.pad_id)
        item.is_cut |= len(whole) > len(fitted)
        item.ignored |= written.ignored
        item.written.spelt_token = item.written.spelt_token or written.spelt_token


class _BlockFiller:
    """Adds tokenized records and text to one block, and takes notes on them."""

    def __init__(self, tokenizer: SampleTokenizer, watch: MediaWatch) -> None:
        self._tokenizer, self._settings, self._watch = tokenizer, tokenizer.settings, watch
        self._block = IndexBlock(tokenizer.encoders)
        self.columns, self.notes = self._block.columns, Notes()

    def add(self, item: _Parsed | TextPiece) -> None:
        if isinstance(item, _Parsed):
            self._add_parsed(item)
            return
        try:
            self._add_text(item.name, [item.text], item.is_first, item.is_last)
        except DataError as error:
            raise DataError(f"{item.name}: {error}") from error

    def _add_parsed(self, item: _Parsed) -> None:
        if isinstance(item.content, Conversation):
            self._add_conversation(item, item.content)
        elif isinstance(item.content, Document):
            try:
                self._add_document(item, item.content)
            except DataError as error:  # It has added nothing.
                raise_if_out_of_memory(error)
                item.content = str(error)
        has_boxes = isinstance(item.content, Conversation) and item.content.objects is not None
        was_read = has_boxes or bool(item.keys)
        self._watch.add(item.looked_at, usable=not isinstance(item.content, str), measured=was_read)
        if item.keys:
            self.columns.append("keys", b"".join(key[:8] for key in item.keys))
        if isinstance(item.content, str):
            self._block.add_bad_record(item.name, item.content, self._tokenizer.vocabulary.pad_id)
        elif item.record_name:
            for key, value in item.ignored.items():
                self.notes.add("ignored", item.record_name, value, subject=key)

    def _add_conversation(self, item: _Parsed, conversation: Conversation) -> None:
        name, written = item.name, item.written
        question, answer = _first_exchange(item.filled)
        if conversation.objects:  # Their markup is aliases, which differ from one process to the next.
            aliases = re.compile(self._tokenizer.vocabulary.alias_pattern)
            question, answer = aliases.sub("", question), aliases.sub("", answer)
        exchange = question[:_EXCHANGE_CHARACTERS], answer[:_EXCHANGE_CHARACTERS]
        self._add_sample(name, item.sample, item, exchange, "\0".join([turn.text for turn in conversation.turns]))
        self.notes.conversations += 1
        if item.is_cut:
            self.notes.add("truncated", name)
        if marker := _lone_marker(conversation):
            self.notes.add("lone marker", name, marker)
        if markup := find_markup("\n".join([f"{turn.text}{turn.other_keys or ''}" for turn in item.filled.turns])):
            self.notes.add("markup", name, markup)
        if box := self._tokenizer.boxes.unscaled_box(conversation, item.sample.media):
            self.notes.add("unscaled box", name, box)
        if item.turned_image:
            self.notes.add("turned boxes", name, item.turned_image)
        if written.spelt_token:
            self.notes.add("spelt token", name, written.spelt_token)
        if any(
            turn.trained and not turn.text.strip() and "tool_calls" not in turn.other_keys
            for turn in conversation.turns + (item.rejected.turns if item.rejected else ())
        ):
            self.notes.add("empty answer", name)

    def _add_document(self, item: _Parsed, document: Document) -> None:
        name, text = item.name, "".join(part.text for part in document.parts)
        if document.files:
            samples = cut_document(self._tokenizer.document(document), self._settings.seq_length)
            for number, sample in enumerate(samples, start=1):
                self._add_sample(name if len(samples) == 1 else f"{name}, window {number}", sample, item)
            if token := self._tokenizer.spelt_token(text):
                self.notes.add("spelt token", name, token)
        elif item.kept:
            raise DataError("it is plain text, whose windows span records, so data.keep_columns cannot apply to it.")
        elif text.strip():
            self._add_text(name, list(text_pieces([text])), is_first=True, is_last=True)
        else:
            self.notes.add("blank", name)
        if markup := find_markup(text):
            self.notes.add("markup", name, markup)

    def _add_sample(
        self, name: str, sample: Sample, record: _Parsed, exchange: tuple[str, str] | None = None, text: str = ""
    ) -> None:
        self._block.add_sample(name, sample, record.media_root, exchange, record.kept, text)
        for column, value in record.kept.items():
            is_usable = is_number(value, from_cells=record.from_cells)
            if is_usable or has_decimal_comma(value):
                self.notes.number_columns.add(column)
            if not is_usable:
                self.notes.list_columns.add(column)
                self.notes.add("no number", name, value, subject=column)
        if not np.count_nonzero(sample.targets):
            self.notes.add("no targets", name)
        for item in sample.media:
            self.notes.videos += item.modality == "video"
            if item.file.frames and not item.file.fps and (fps := self._tokenizer.encoders[item.encoder].assumed_fps):
                self.notes.add("no rate", f"{name}: {fps:g} fps")

    def _add_text(self, name: str, pieces: Sequence[str], is_first: bool, is_last: bool) -> None:
        """Adds some of a document without media to the text that is cut into windows."""
        vocabulary, columns = self._tokenizer.vocabulary, self._block.columns
        tokens = [self._tokenizer.text(piece) for piece in pieces]
        if is_first:
            self._block.start_document(name)
            columns.append("text", array("i", vocabulary.document_start))
        for each in tokens:
            columns.append("text", each.tobytes())
        if is_last:
            columns.append("text", array("i", [vocabulary.eos_id]))
        if token := next(filter(None, map(self._tokenizer.spelt_token, pieces)), None):
            self.notes.add("spelt token", name, token)


def _lone_marker(conversation: Conversation) -> str | None:
    """Returns a marker that stays text, though it may have been meant for a file."""
    for turn in conversation.turns:
        for modality, marker in MARKERS.items():
            if marker not in turn.text or marker in conversation.markers_with_files(turn.role):
                continue
            # The other markers are also tags of HTML, which a text model may well be asked about.
            is_expected = modality in conversation.files or modality == "image"
            if conversation.files.get(modality) or (is_expected and turn.role != "assistant"):
                return marker
    return None


def _first_exchange(conversation: Conversation) -> tuple[str, str]:
    """Returns the question before the first answer that is trained on, and that answer."""
    question = ""
    for turn in conversation.turns:
        if turn.trained:
            return question, turn.text
        if turn.role == "user":
            question = turn.text
    return question, ""
