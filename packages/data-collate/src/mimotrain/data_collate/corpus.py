"""Opens a data set as a corpus: samples with ids, and the index of their sizes."""

import bisect
import logging
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate, islice, pairwise

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn, TimeElapsedColumn
from transformers import PreTrainedTokenizerFast

from .chat.variables import variable_warnings
from .fingerprint import Fingerprint, SourceFingerprint
from .index.builder import IndexBuilder, SourceFiles, index_identity
from .index.cache import ReportProgress, cached_store
from .index.reading import Index, Section, read_sections
from .index.store import Store
from .modalities.media_encoder import MediaEncoder
from .readers.base import RecordReader
from .readers.megatron import MegatronReader
from .records.kept_columns import as_number
from .sample import Sample, padding_sample
from .sample_order import blended_ids, sample_ids, shares_of
from .settings import DataError, DataSettings, Source, Sources, list_sources
from .sources.data_files import find_data_files

logger = logging.getLogger(__name__)

_ERRORS_SHOWN = 5


class Corpus:
    """Holds samples with ids from 0, in the order of their sources and files. It pickles small, without its data."""

    def __init__(
        self, store: Store, sources: Sequence[Source], settings: DataSettings, encoders: Mapping[str, MediaEncoder]
    ) -> None:
        self.settings = settings
        self.encoders = dict(encoders)
        self.pad_id: int = store.manifest["pad_id"]
        self.index = Index(store, list(encoders))
        bounds = pairwise(accumulate(store.manifest["sources"], initial=0))
        self.sources = [(source, range(*ids)) for source, ids in zip(sources, bounds, strict=True)]
        """Each source, with the ids of its samples."""
        weights = [source.weight for source in sources if source.weight]
        self.shares = shares_of(weights) if len(weights) > 1 else []
        """In a blend, each source's share of the samples drawn."""
        self.warnings: list[str] = list(store.manifest["warnings"])
        """What does not stop training but may not be meant, such as ignored keys and files that are not read."""
        self.has_conversations = bool(store.manifest["conversations"])
        self.has_videos = bool(store.manifest["videos"])
        self.has_pairs = bool(store.manifest["pairs"])
        """Whether its samples are pairs of a chosen and a rejected answer. Otherwise none is."""
        self.left_out = 0
        """Of held-out data, the samples that `max_valid_samples` has cut."""
        self._store = store
        self._sections = read_sections(store, settings.seq_length)
        self._starts = list(accumulate((section.count for section in self._sections), initial=0))

    def __len__(self) -> int:
        return self._starts[-1]

    @property
    def fingerprint(self) -> Fingerprint:
        """Covers the samples' tokens, targets, media names and kept columns, a blend's shares, and the vocabulary."""
        manifest = self._store.manifest
        shares = [str(share) for share in self.shares] if self.shares else [""] * len(self.sources)
        sources = [
            SourceFingerprint(name=str(source), share=share, samples=len(ids), **hashes)
            for (source, ids), share, hashes in zip(self.sources, shares, manifest["fingerprints"], strict=True)
        ]
        return Fingerprint(vocabulary_hash=manifest["vocabulary_hash"], sources=sources)

    @property
    def record_digests(self) -> NDArray[np.uint64]:
        """One for each sample that is not a window of text, for `Fingerprint.changes_since`."""
        return self._store.column("digests", np.uint64)

    def sample_ids(self, seed: int, consumed: int, count: int) -> list[int]:
        """Returns the `count` ids that training takes after the first `consumed`."""
        if self.shares:
            return blended_ids(seed, [ids for _, ids in self.sources], self.shares, consumed, count)
        return sample_ids(seed, len(self), consumed, count)

    def sample(self, sample_id: int) -> Sample:
        """Returns a sample's tokens and media. A bad record keeps its slot, as one token that is no target.

        Raises DataError for a window of a .bin/.idx pair that holds an id outside the tokenizer.
        """
        section, number = self._locate(sample_id)
        return section.sample(number) if self.index.lengths[sample_id] else padding_sample(self.pad_id, 1)

    def name_of(self, sample_id: int) -> str:
        """Returns the file and position that a sample comes from."""
        section, number = self._locate(sample_id)
        return section.name_of(number)

    def source_of(self, sample_id: int) -> Source:
        """Returns the source that a sample comes from."""
        return self.sources[bisect.bisect_right(self.sources, sample_id, key=lambda each: each[1].stop)][0]

    def turns(self, sample_id: int) -> tuple[str, str] | None:
        """Returns a conversation's first prompt and first answer, or a pair's chosen one; else None."""
        section, number = self._locate(sample_id)
        return section.turns(number)

    def columns(self, sample_ids: Sequence[int]) -> dict[str, NDArray[np.float64] | list[object]]:
        """Returns these samples' values in each of `keep_columns`: an array if the whole corpus has numbers there.

        A bad record has 0 in an array, and None in a list.
        """
        rows = [section.kept(number) for section, number in map(self._locate, sample_ids)]
        return {
            name: [row.get(name) for row in rows]
            if name in self._store.manifest["list_columns"]
            else np.array([as_number(row.get(name, 0)) for row in rows], dtype=np.float64)
            for name in self.settings.keep_columns
        }

    def check(self) -> None:
        """Raises DataError if the index shows that training cannot start."""
        bad = self.index.bad
        for (source, ids), held_out in zip(self.sources, self._store.manifest.get("held_out_sizes", ()), strict=False):
            if held_out and not ids:
                raise DataError(
                    f"data.valid_fraction, {self.settings.valid_fraction:g}, leaves nothing of {source} to train on. "
                    "Lower it, or name held-out data in data.valid.\nRecords that share their media or their prompt "
                    "are held out together, and so is a short text file."
                )
        for name, ids in self._checked_parts():
            if not ids:
                raise DataError(f"{name} is empty: it holds no records and no text.")
            if not self.index.lengths[ids.start : ids.stop].any():
                # Skipping cannot help here, so it is not suggested.
                raise DataError(f"{name} has no usable record.\n{_first_causes(map(bad.__getitem__, ids), len(ids))}")
        self.check_skipping_allowed(bad)
        self.check_skipped(())
        for name, ids in self._checked_parts():
            if not self.index.targets[ids.start : ids.stop].any():
                raise DataError(f"{name} has no targets to learn from: no usable conversation has an answer.")

    def check_skipped(self, sample_ids: Collection[int]) -> None:
        """Raises DataError if these records, with those that the index marks, are more than `max_bad_records`.

        Records count once however often they are met, so the cap does not depend on layout, epochs or restarts.
        """
        bad = sorted({*sample_ids, *self.index.bad})
        if len(bad) > self.settings.max_bad_records:
            causes = (self.index.bad.get(i) or f"{self.name_of(i)}: it could not be read in training." for i in bad)
            raise DataError(
                f"{len(bad)} records are bad, more than data.max_bad_records ({self.settings.max_bad_records}). "
                f"Mend them, or raise it.\n{_first_causes(causes, len(bad))}"
            )

    def check_skipping_allowed(self, bad: Mapping[int, str]) -> None:
        """Raises DataError for these bad records, unless the settings say to skip them."""
        if bad and self.settings.on_bad_record == "error":
            causes = _first_causes((bad[sample_id] for sample_id in sorted(bad)), len(bad))
            raise DataError(f"{causes}\nTo train without bad records, set data.on_bad_record=skip.")

    def _checked_parts(self) -> list[tuple[str, range]]:
        """Returns the names and the ids of what must each have something to learn from."""
        return [(str(source), ids) for source, ids in self.sources]

    def _locate(self, sample_id: int) -> tuple[Section, int]:
        if not 0 <= sample_id < len(self):
            raise IndexError(f"sample {sample_id} is not among the {len(self)} of this corpus")
        section = bisect.bisect_right(self._starts, sample_id) - 1
        return self._sections[section], sample_id - self._starts[section]


def open_corpus(
    source: Sources,
    settings: DataSettings,
    tokenizer: PreTrainedTokenizerFast,
    encoders: Mapping[str, MediaEncoder],
    *,
    check: bool = True,
    log_warnings: bool = True,
    progress: ReportProgress | None = None,
    pairs: bool = False,
) -> Corpus:
    """Opens a source's index, or builds it.

    With `check`, it raises DataError if the data cannot be trained on. With `log_warnings`, it logs `Corpus.warnings`.
    While the index is built, here or by another process, `progress` is called with what is being done, how much is
    done, and the total, which is 0 if it is unknown. Without it, a terminal shows a bar.
    With `pairs`, every record must hold a chosen and a rejected answer, and becomes one sample with a `fork`.
    Under `settings.valid_fraction`, the corpus has only the training samples. `held_out_of` gives the others.
    """
    sources = list_sources(source)
    warnings = variable_warnings(tokenizer, settings.chat_template_kwargs)
    found = [(each, find_data_files(each, settings, warnings.append)) for each in sources]
    if pairs or settings.keep_columns:
        _require_records(found, "`objective.type: dpo`" if pairs else "data.keep_columns")
    if settings.valid_fraction:
        _refuse_token_files(found)
    with _terminal_bar() as bar:
        report = bar if progress is None else progress
        store = cached_store(
            settings.cache_dir,
            index_identity(found, settings, tokenizer, encoders, pairs),
            lambda writer: IndexBuilder(writer, settings, tokenizer, encoders, report).run(found, pairs),
            report,
        )
    corpus = Corpus(store, sources, settings, encoders)
    corpus.warnings[:0] = warnings
    if log_warnings:
        for warning in corpus.warnings:
            logger.warning("%s", warning)
    if check:
        corpus.check()
    return corpus


def _require_records(sources: SourceFiles, setting: str) -> None:
    for source, files in sources:
        if source.synthetic:
            raise DataError(f"{setting} needs records, which synthetic data does not have.")
        for file in files:
            if not isinstance(file.reader, RecordReader):
                raise DataError(f"{setting} needs records, but {file.name} is plain text or its tokens.")


def _refuse_token_files(sources: SourceFiles) -> None:
    for file in (file for _, files in sources for file in files):
        if isinstance(file.reader, MegatronReader):
            raise DataError(
                f"data.valid_fraction cannot hold documents out of {file.name}, because a .bin/.idx pair is read in "
                "place. Name another pair in data.valid, of which data.max_valid_samples can take a part."
            )


def _first_causes(causes: Iterable[str], count: int) -> str:
    hidden = count - _ERRORS_SHOWN
    more = f"\n... and {hidden} more. `mimotrain inspect` lists them all." if hidden > 0 else ""
    return "\n".join(islice(causes, _ERRORS_SHOWN)) + more


@contextmanager
def _terminal_bar() -> Iterator[ReportProgress]:
    """Yields a function that draws a bar on a terminal. Nothing is drawn until it is called."""
    what, count = TextColumn("{task.description}", markup=False), TextColumn("{task.completed:,}")
    bar = Progress(what, BarColumn(), count, TimeElapsedColumn(), console=Console(stderr=True), transient=True)

    def report(what: str, done: int, total: int) -> None:
        if not sys.stderr.isatty():
            return
        if not bar.tasks or bar.tasks[-1].description != what:
            for task in bar.task_ids:
                bar.remove_task(task)
            bar.add_task(what, total=total or None)
            bar.start()
        bar.update(bar.task_ids[-1], completed=done)

    try:
        yield report
    finally:
        if bar.tasks:
            bar.stop()
