"""Reads every record once, and writes its tokens and sizes to a store."""

import sys
from array import array
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from transformers import PreTrainedTokenizerFast

from ..chat.conversations import ConversationTokenizer, fit_to_length
from ..chat.documents import encode_document
from ..chat.vocabulary import Vocabulary
from ..modalities.files import Span
from ..modalities.media_encoder import MediaEncoder
from ..modalities.registry import MODALITIES
from ..readers.base import ReadOptions, RecordReader
from ..readers.megatron import MegatronReader, TokenFile
from ..readers.plain_text import PlainTextReader
from ..records.base import Conversation, Document
from ..records.media_finder import MediaFinder
from ..records.record import ParseOptions
from ..records.registry import parse_record
from ..sample import Sample, padding_sample
from ..settings import DataError, DataSettings, Source
from ..sources.data_files import DataFile
from .media_watch import MediaWatch
from .store import StoreWriter
from .synthetic import synthetic_samples

# Raise it whenever the same files would give another store, because a cached one is never rewritten.
_VERSION = 2
_SETTINGS = {"columns", "caption_prompt", "seq_length", "truncate", "max_audio_seconds", "max_record_characters"}
_EXCHANGE_CHARACTERS = 1000
_WINDOWS_AT_ONCE = 1 << 20
_RECENT_MEDIA = 32

type SourceFiles = Sequence[tuple[Source, Sequence[DataFile]]]


def index_identity(
    sources: SourceFiles,
    settings: DataSettings,
    tokenizer: PreTrainedTokenizerFast,
    encoders: Mapping[str, MediaEncoder],
) -> object:
    """Return, as JSON, all that an index depends on, apart from media files."""

    def counts(encoder: MediaEncoder) -> list[int]:
        # A function has no identity that lasts between processes, so its answers stand for it.
        return [int(encoder.count(size)) for size in MODALITIES[encoder.modality].example_sizes(encoder)]

    return [
        _VERSION,
        [[source.model_dump(exclude={"weight"}), [each.identity for each in files]] for source, files in sources],
        settings.model_dump(include=_SETTINGS),
        [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, str(tokenizer.special_tokens_map)],
        [[name, each.modality, each.sampling_rate, each.max_size, counts(each)] for name, each in encoders.items()],
    ]


class IndexBuilder:
    """Tokenizes every record into the index.

    A source's samples are its conversations, then windows of its documents. Bad records keep their ids, so that fixing
    one renumbers no other.
    """

    def __init__(
        self,
        writer: StoreWriter,
        settings: DataSettings,
        tokenizer: PreTrainedTokenizerFast,
        encoders: Mapping[str, MediaEncoder],
    ) -> None:
        self._writer, self._settings, self._encoders = writer, settings, encoders
        self._tokenizer_size = len(tokenizer)
        self._vocabulary = Vocabulary(tokenizer)
        self._chat = ConversationTokenizer(tokenizer, self._vocabulary, encoders, settings)
        self._watch = MediaWatch(writer)
        self._samples = self._records = self._media = 0
        self._recent_media: dict[bytes, int] = {}
        self._sections: list[dict[str, Any]] = []
        self._warnings: list[str] = []
        columns = "Indexing", BarColumn(), TextColumn("{task.completed:,} read"), TimeElapsedColumn()
        self._progress = Progress(
            *columns, console=Console(stderr=True), transient=True, disable=not sys.stderr.isatty()
        )
        self._task = self._progress.add_task("", total=None)

    def run(self, sources: SourceFiles) -> None:
        sizes = []
        with self._progress:
            for source, files in sources:
                before = self._samples
                self._add_source(source, files)
                sizes.append(self._samples - before)
        self._watch.flush()
        manifest = {"parts": self._sections, "sources": sizes, "warnings": self._warnings}
        self._writer.finish(manifest | {"pad_id": self._vocabulary.pad_id})

    def _with_progress[T](self, items: Iterable[T]) -> Iterator[T]:
        for item in items:
            self._progress.advance(self._task)
            yield item

    def _add_source(self, source: Source, files: Sequence[DataFile]) -> None:
        settings = self._settings
        first_record, first_token = self._records, self._text_tokens
        if source.synthetic:
            samples = synthetic_samples(source.synthetic, settings, self._tokenizer_size, self._encoders)
            for number, sample in enumerate(self._with_progress(samples), start=1):
                self._add_record(f"synthetic sample {number}", sample)
        columns = settings.columns if source.columns is None else source.columns
        options = ParseOptions(columns, self._chat.modalities, settings.caption_prompt, settings.max_record_characters)
        for file in files:
            if isinstance(file.reader, PlainTextReader):
                self._add_text_file(Path(file.name), file.reader)
            elif isinstance(file.reader, RecordReader):
                self._add_records(file, options)
        self._sections.append({"kind": "records", "first": first_record, "count": self._records - first_record})
        self._add_windows({"kind": "text", "first": first_token}, self._text_tokens - first_token)
        for file in files:
            if isinstance(file.reader, MegatronReader):
                section = {"kind": "tokenized", "name": file.name, "path": str(Path(file.name).absolute())}
                self._add_windows(section, TokenFile(file.name).check(self._tokenizer_size))

    def _add_records(self, file: DataFile, options: ParseOptions) -> None:
        finder, seq_length = MediaFinder(file.media_root), self._settings.seq_length
        before, truncated = self._records, 0
        records = file.records(ReadOptions(options.known_columns, options.max_characters))
        for position, record in self._with_progress(records):
            record_id = record.get("id") if isinstance(record, dict) else None
            name = f"{file.name}, {position}" + ("" if record_id in (None, "") else f" (id {record_id!r:.80})")
            finder.looked_at.clear()
            try:
                parsed = parse_record(record, options, finder)
                if isinstance(parsed, Document):
                    if parsed.text.strip():
                        self._add_document(name, list(encode_document([parsed.text], self._vocabulary)))
                    continue
                whole = self._chat.encode(parsed)
                sample = fit_to_length(whole, seq_length, self._encoders, truncate=self._settings.truncate)
            except DataError as error:
                self._writer.append("bad", array("q", [self._samples]))
                self._writer.add_json("causes", f"{name}: {error}")
                self._add_record(name, padding_sample(self._vocabulary.pad_id, 0))
                self._watch.add(finder.looked_at, usable=False)
            else:
                self._add_record(name, sample, _first_exchange(parsed))
                self._watch.add(finder.looked_at, usable=True)
                truncated += len(whole) > seq_length
        if truncated:
            count = self._records - before
            self._warnings.append(f"{file.name}: cut {truncated} of {count} conversations to {seq_length} tokens.")

    def _add_record(self, name: str, sample: Sample, exchange: tuple[str, str] | None = None) -> None:
        writer = self._writer
        writer.add_row("tokens", sample.tokens.tobytes())
        writer.add_row("flags", sample.targets.tobytes())
        media = [[*item[:-1], self._store_media(item.content)] for item in sample.media]
        writer.add_json("details", [name, exchange, media])
        writer.append("lengths", array("i", [len(sample)]))
        writer.append("targets", array("i", [int(np.count_nonzero(sample.targets))]))
        for number, encoder in enumerate(self._encoders):
            counts = [item.length for item in sample.media_for(encoder)]
            writer.add_row(f"items-{number}", array("i", counts))
            writer.append(f"placeholders-{number}", array("i", [sum(counts)]))
        self._records += 1
        self._samples += 1

    def _store_media(self, content: bytes | memoryview | Span | None) -> int | Span | None:
        """Copies media that cannot be reached in place, and returns their row."""
        if content is None or isinstance(content, Span):
            return content
        if (content := bytes(content)) not in self._recent_media:
            if len(self._recent_media) == _RECENT_MEDIA:
                self._recent_media.clear()
            self._writer.add_row("media", content)
            self._recent_media[content] = self._media
            self._media += 1
        return self._recent_media[content]

    @property
    def _text_tokens(self) -> int:
        return self._writer.sizes["text"] // np.dtype(np.int32).itemsize

    def _add_text_file(self, path: Path, reader: PlainTextReader) -> None:
        if any(chunk.strip() for chunk in reader.chunks(path)):
            try:
                self._add_document(
                    str(path), self._with_progress(encode_document(reader.chunks(path), self._vocabulary))
                )
            except DataError as error:
                raise DataError(f"{path}: {error}" if str(path) not in str(error) else str(error)) from error

    def _add_document(self, name: str, pieces: Iterable[np.ndarray]) -> None:
        self._writer.append("document-starts", array("q", [self._text_tokens]))
        self._writer.add_json("documents", name)
        for piece in pieces:
            self._writer.append("text", piece.tobytes())

    def _add_windows(self, section: dict[str, Any], tokens: int) -> None:
        """Adds the sizes of the windows that a sequence of `tokens` tokens is cut into."""
        seq_length = self._settings.seq_length
        starts = range(0, tokens - 1, seq_length)
        for first in range(0, len(starts), _WINDOWS_AT_ONCE):
            some = starts[first : first + _WINDOWS_AT_ONCE]
            lengths = np.minimum(tokens - 1 - np.arange(some.start, some.stop, some.step), seq_length).astype(np.int32)
            self._writer.append("lengths", lengths.tobytes())
            self._writer.append("targets", lengths.tobytes())
            for number in range(len(self._encoders)):
                self._writer.append(f"placeholders-{number}", bytes(lengths.nbytes))
                self._writer.add_empty_rows(f"items-{number}", len(lengths))
        self._sections.append(section | {"tokens": tokens, "count": len(starts)})
        self._samples += len(starts)


def _first_exchange(conversation: Conversation) -> tuple[str, str]:
    """Returns the start of the first question and of the first answer."""
    first = {turn.role: turn.text[:_EXCHANGE_CHARACTERS] for turn in reversed(conversation.turns)}
    return first.get("user", ""), first.get("assistant", "")
