"""Reads every record once, has workers tokenize them, and writes the results to a store in order."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from itertools import batched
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
from ..records.record import ParseOptions
from ..records.registry import known_columns
from ..settings import DataSettings, Source, Synthetic
from ..sources.data_files import DataFile
from .block import IndexBlock
from .block_builder import BlockBuilder
from .cache import ReportProgress
from .entries import read_entries
from .notes import Notes
from .side_writer import SideWriter
from .sides import is_held_out, key_of
from .store import Columns, StoreWriter
from .synthetic import synthetic_samples
from .workers import map_in_order

# Raise it whenever the same files would give another store, because a cached one is never rewritten.
_VERSION = 12
_SETTINGS = {"columns", "caption_prompt", "chat_template_kwargs", "trust_special_tokens", "seq_length", "truncate"}
_SETTINGS |= {"max_image_pixels", "max_video_pixels", "max_audio_seconds", "max_record_characters", "keep_columns"}
_SETTINGS |= {"valid_fraction"}
_RECORDS_PER_BLOCK = 1024
_BYTES_PER_BLOCK = 1 << 20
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
    What `data.valid_fraction` holds out goes to a second store, in the same pass.
    """

    def __init__(
        self,
        writer: StoreWriter,
        settings: DataSettings,
        tokenizer: PreTrainedTokenizerFast,
        encoders: Mapping[str, MediaEncoder],
        progress: ReportProgress,
    ) -> None:
        self._settings, self._encoders, self._progress = settings, encoders, progress
        self._tokenizer, self._tokenizer_size = SampleTokenizer(tokenizer, encoders, settings), len(tokenizer)
        self._vocabulary_hash = hash_vocabulary(tokenizer.get_vocab())
        writers = [writer, writer.held_out()] if settings.valid_fraction else [writer]
        self._sides = [SideWriter(each, encoders, settings.seq_length, len(tokenizer)) for each in writers]

    def run(self, sources: SourceFiles, pairs: bool) -> None:
        """Builds the index of these sources, which hold only `pairs` or none, and finishes the store."""
        settings = self._settings
        options, entries, at_work = [], [], WorkNotes()
        for source, files in sources:
            keys = settings.columns if source.columns is None else source.columns
            modalities = self._tokenizer.modalities
            options.append(ParseOptions(keys, modalities, settings.caption_prompt, pairs, settings.keep_columns))
            read_options = ReadOptions(known_columns(options[-1]), settings.max_record_characters)
            entries.append(read_entries(files, read_options, settings.valid_fraction))

        def build(task: _Task) -> tuple[_Task, int, list[tuple[Columns, Notes]]]:
            builder = BlockBuilder(self._tokenizer, options[task.source], at_work)
            return task._replace(entries=[]), len(task.entries), builder.build(task.entries)

        done = 0
        self._progress(_INDEXING, done, 0)
        with closing(map_in_order(build, _tasks(entries), settings.index_workers, at_work)) as results:
            for task, count, blocks in results:
                for side, block in zip(self._sides, blocks, strict=True):
                    side.write(*block)
                done += count
                self._progress(_INDEXING, done, 0)
                if task.ends_source:
                    self._finish_source(*sources[task.source])
        self._finish(pairs)

    def _finish_source(self, source: Source, files: Sequence[DataFile]) -> None:
        if source.synthetic:
            self._add_synthetic(source.synthetic)
        for side, name in zip(self._sides, (str(source), f"{source} (held out)"), strict=False):
            side.finish_source(name, files, self._progress)

    def _add_synthetic(self, synthetic: Synthetic) -> None:
        samples = synthetic_samples(synthetic, self._settings, self._tokenizer_size, self._encoders)
        fraction = self._settings.valid_fraction
        for some in batched(enumerate(samples, start=1), _RECORDS_PER_BLOCK):
            blocks = [IndexBlock(self._encoders) for _ in self._sides]
            for number, sample in some:
                # By its tokens, because all samples draw on the same few pictures.
                held_out = is_held_out(key_of(sample.tokens.tobytes()), fraction) if fraction else False
                blocks[held_out].add_sample(f"synthetic sample {number}", sample)
            for side, block in zip(self._sides, blocks, strict=True):
                side.write(block.columns)
            self._progress("Making synthetic samples", some[-1][0], synthetic.count)

    def _finish(self, pairs: bool) -> None:
        manifest: dict[str, object] = {
            "pad_id": self._tokenizer.vocabulary.pad_id,
            "pairs": pairs,
            "list_columns": sorted({column for side in self._sides for column in side.list_columns}),
            "vocabulary_hash": self._vocabulary_hash,
        }
        if self._settings.valid_fraction:
            train, held_out = self._sides
            keys = np.frombuffer(train.keys, np.uint64), np.frombuffer(held_out.keys, np.uint64)
            if shared := len(np.intersect1d(*keys)):
                held_out.warnings.append(
                    f"{shared:,} image(s), clip(s), prompt(s) or text(s) of the held-out data are also trained on. "
                    "A record that has several, or that preprocess makes several of, goes where one of them does. "
                    "To keep them all apart, name the held-out data in data.valid."
                )
            held_out.finish(manifest)
            manifest["held_out_sizes"] = held_out.sizes
        self._sides[0].finish(manifest)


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
