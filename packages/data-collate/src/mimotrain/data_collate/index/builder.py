"""Reads every record once, has workers tokenize them, and writes the results to a store in order."""

import hashlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import batched
from pathlib import Path
from typing import NamedTuple

import numpy as np
from transformers import PreTrainedTokenizerFast

from ..chat.boxes import box_style
from ..chat.samples import SampleTokenizer
from ..fingerprint import hash_vocabulary
from ..memory import WorkNotes
from ..modalities.media_encoder import MediaEncoder
from ..modalities.registry import MODALITIES
from ..readers.base import ReadOptions
from ..readers.megatron import MegatronReader, TokenFile
from ..records.record import ParseOptions
from ..records.registry import known_columns
from ..settings import DataSettings, Source
from ..sources.data_files import DataFile
from .block import IndexBlock
from .block_builder import BlockBuilder
from .cache import ReportProgress
from .entries import read_entries
from .notes import Notes
from .store import Columns, StoreWriter
from .synthetic import synthetic_samples
from .workers import map_in_order

# Raise it whenever the same files would give another store, because a cached one is never rewritten.
_VERSION = 11
_SETTINGS = {"columns", "caption_prompt", "chat_template_kwargs", "trust_special_tokens", "seq_length", "truncate"}
_SETTINGS |= {"max_image_pixels", "max_video_pixels", "max_audio_seconds", "max_record_characters", "keep_columns"}
_RECORDS_PER_BLOCK = 1024
_BYTES_PER_BLOCK = 1 << 20
_WINDOWS_AT_ONCE = 1 << 20
_INDEXING = "Indexing records"

type SourceFiles = Sequence[tuple[Source, Sequence[DataFile]]]


def index_identity(
    sources: SourceFiles,
    settings: DataSettings,
    tokenizer: PreTrainedTokenizerFast,
    encoders: Mapping[str, MediaEncoder],
    pairs: bool,
) -> object:
    """Returns, as JSON, all that an index depends on, apart from media files."""

    def layouts(encoder: MediaEncoder) -> Iterator[object]:
        # A function has no identity that lasts between processes, so its answers stand for it.
        for modality in filter(encoder.takes, MODALITIES):
            for size in MODALITIES[modality].example_sizes(encoder):
                try:
                    layout = encoder.layout_of(size)
                    yield int(layout.count), float(layout.cost), layout.text, box_style([layout])
                except ValueError as error:
                    yield str(error)

    return [
        _VERSION,
        pairs,
        [
            [source.model_dump(exclude={"weight", "name"}), [each.identity for each in files]]
            for source, files in sources
        ],
        settings.model_dump(include=_SETTINGS),
        [tokenizer.backend_tokenizer.to_str(), tokenizer.chat_template, str(tokenizer.special_tokens_map)],
        [encoder.assumed_fps for encoder in encoders.values()],
        [[name, e.modality, e.sampling_rate, e.max_size, e.identity, *layouts(e)] for name, e in encoders.items()],
    ]


class _Task(NamedTuple):
    """The entries of one block, on their way to a worker."""

    source: int
    entries: list[bytes]
    ends_source: bool


class IndexBuilder:
    """Tokenizes every record into the index.

    A source's samples are its records, then windows of its documents without media. Bad records keep their ids, so
    that fixing one renumbers no other. Files are read, and `preprocess` is run, in this process alone.
    """

    def __init__(
        self,
        writer: StoreWriter,
        settings: DataSettings,
        tokenizer: PreTrainedTokenizerFast,
        encoders: Mapping[str, MediaEncoder],
        progress: ReportProgress,
    ) -> None:
        self._writer, self._settings, self._encoders, self._progress = writer, settings, encoders, progress
        self._tokenizer, self._tokenizer_size = SampleTokenizer(tokenizer, encoders, settings), len(tokenizer)
        self._sections: list[dict[str, object]] = []
        self._vocabulary_hash = hash_vocabulary(tokenizer.get_vocab())
        self._fingerprints: list[dict[str, object]] = []
        self._hashes = {"digests": hashlib.sha256(), "text": hashlib.sha256()}
        """Of the current source's part of these columns."""

    def run(self, sources: SourceFiles, pairs: bool) -> None:
        """Builds the index of these sources, which hold only `pairs` or none, and finishes the store."""
        settings = self._settings
        options, entries, at_work = [], [], WorkNotes()
        for source, files in sources:
            keys = settings.columns if source.columns is None else source.columns
            modalities = self._tokenizer.modalities
            options.append(ParseOptions(keys, modalities, settings.caption_prompt, pairs, settings.keep_columns))
            entries.append(read_entries(files, ReadOptions(known_columns(options[-1]), settings.max_record_characters)))

        def build(task: _Task) -> tuple[_Task, int, Columns, Notes]:
            builder = BlockBuilder(self._tokenizer, options[task.source], at_work)
            return task._replace(entries=[]), len(task.entries), *builder.build(task.entries)

        warnings: list[str] = []
        notes, first_record, first_token = Notes(), 0, 0
        sizes: list[int] = []
        list_columns: set[str] = set()
        conversations = videos = done = 0
        self._progress(_INDEXING, done, 0)
        with closing(map_in_order(build, _tasks(entries), settings.index_workers, at_work)) as results:
            for task, count, columns, block_notes in results:
                self._write(columns)
                notes.merge(block_notes)
                done += count
                self._progress(_INDEXING, done, 0)
                if task.ends_source:
                    source, files = sources[task.source]
                    self._finish_source(source, files, first_record, first_token)
                    warnings += notes.warnings(str(source), settings.seq_length)
                    conversations += notes.conversations
                    videos += notes.videos
                    list_columns |= notes.list_columns
                    sizes.append(self._count("lengths", 4) - sum(sizes))
                    notes, first_record, first_token = Notes(), self._count("tokens.ends", 8), self._count("text", 4)
        self._writer.finish(
            {
                "sections": self._sections,
                "sources": sizes,
                "warnings": warnings,
                "pad_id": self._tokenizer.vocabulary.pad_id,
                "conversations": conversations,
                "videos": videos,
                "pairs": pairs,
                "list_columns": sorted(list_columns),
                "vocabulary_hash": self._vocabulary_hash,
                "fingerprints": self._fingerprints,
            }
        )

    def _count(self, column: str, item_bytes: int) -> int:
        """Returns the number of values written to a column so far."""
        return self._writer.sizes[column] // item_bytes

    def _write(self, columns: Columns) -> None:
        shifts = {
            "bad": self._count("lengths", 4),
            "document-starts": self._count("text", 4),
            "first-media": self._count("media.ends", 8),
        }
        self._writer.extend(columns, shifts)
        for column, digest in self._hashes.items():
            digest.update(columns.data.get(column, b""))

    def _finish_source(self, source: Source, files: Sequence[DataFile], first_record: int, first_token: int) -> None:
        """Adds the samples that need no tokenizing, and the source's sections."""
        if source.synthetic:
            samples = synthetic_samples(source.synthetic, self._settings, self._tokenizer_size, self._encoders)
            for some in batched(enumerate(samples, start=1), _RECORDS_PER_BLOCK):
                block = IndexBlock(self._encoders)
                for number, sample in some:
                    block.add_sample(f"synthetic sample {number}", sample)
                self._write(block.columns)
                self._progress("Making synthetic samples", some[-1][0], source.synthetic.count)
        records = self._count("tokens.ends", 8) - first_record
        self._sections.append({"kind": "records", "first": first_record, "count": records})
        self._add_windows({"kind": "text", "first": first_token}, self._count("text", 4) - first_token)
        for file in files:
            if isinstance(file.reader, MegatronReader):
                self._progress(f"Checking {file.name}", 0, 0)
                path, size = str(Path(file.name).absolute()), self._tokenizer_size
                section = {"kind": "tokenized", "name": file.name, "path": path, "tokenizer_size": size}
                self._add_windows(section, (tokens := TokenFile(file.name, size)).check())
                self._hashes["text"].update(tokens.digest())
        hashes = {"records_hash": self._hashes["digests"].hexdigest(), "text_hash": self._hashes["text"].hexdigest()}
        self._fingerprints.append({"records": records, **hashes})
        self._hashes = {column: hashlib.sha256() for column in self._hashes}

    def _add_windows(self, section: dict[str, object], tokens: int) -> None:
        """Adds the sizes of the windows that a sequence of `tokens` tokens is cut into."""
        seq_length = self._settings.seq_length
        starts = range(0, tokens - 1, seq_length)
        for first in range(0, len(starts), _WINDOWS_AT_ONCE):
            some, block = starts[first : first + _WINDOWS_AT_ONCE], IndexBlock(self._encoders)
            lengths = np.minimum(tokens - 1 - np.arange(some.start, some.stop, some.step), seq_length)
            block.add_windows(lengths.astype(np.int32))
            self._write(block.columns)
        self._sections.append(section | {"tokens": tokens, "count": len(starts)})


def _tasks(sources: Iterable[Iterable[bytes]]) -> Iterator[_Task]:
    """Groups each source's entries into blocks. Where they end depends on the data alone."""
    for source, entries in enumerate(sources):
        group: list[bytes] = []
        size = 0
        for entry in entries:
            group.append(entry)
            size += len(entry)
            if len(group) == _RECORDS_PER_BLOCK or size >= _BYTES_PER_BLOCK:
                yield _Task(source, group, ends_source=False)
                group, size = [], 0
        yield _Task(source, group, ends_source=True)
