"""A data set whose samples have ids, and the index of their sizes."""

import bisect
from collections.abc import Collection, Mapping, Sequence
from itertools import accumulate

import numpy as np
from transformers import PreTrainedTokenizerFast

from .index import Index, ItemLengths
from .media import MediaEncoder
from .parts import Part, read_parts
from .sample import Sample, padding
from .settings import DataError, DataSettings
from .vocabulary import Vocabulary

_ERRORS_SHOWN = 5


class Corpus:
    """Samples with ids from 0, in the order of their files."""

    def __init__(
        self, parts: Sequence[Part], settings: DataSettings, encoders: Mapping[str, MediaEncoder], pad_id: int
    ) -> None:
        self.settings = settings
        self.encoders = dict(encoders)
        self.pad_id = pad_id
        self._parts = parts
        self._starts = list(accumulate(map(len, parts), initial=0))
        self.index = self._build_index()

    def __len__(self) -> int:
        return self._starts[-1]

    def sample(self, sample_id: int) -> Sample:
        """Return a sample's tokens and media. A bad record keeps its slot, as one token that is no target."""
        part, number = self._locate(sample_id)
        sample = part.sample(number)
        return padding(self.pad_id, 1) if isinstance(sample, DataError) else sample

    def name_of(self, sample_id: int) -> str:
        """Return the file and position that a sample comes from."""
        part, number = self._locate(sample_id)
        return part.name_of(number)

    def turns(self, sample_id: int) -> tuple[str, str] | None:
        """Return a conversation's first prompt and first answer; None for plain text or a bad record."""
        part, number = self._locate(sample_id)
        return part.turns(number)

    def check_skipped(self, sample_ids: Collection[int]) -> None:
        """Raise DataError if these records, with those that the index marks, are more than `max_bad_records`.

        Records count once however often they are met, so the cap does not depend on layout, epochs or restarts.
        """
        bad = sorted({*sample_ids, *self.index.bad})
        if len(bad) > self.settings.max_bad_records:
            causes = [self.index.bad.get(i) or f"{self.name_of(i)}: a media file cannot be decoded." for i in bad]
            raise DataError(
                f"{len(bad)} records are bad, more than data.max_bad_records ({self.settings.max_bad_records}). "
                f"Mend them, or raise it.\n{_listed(causes)}"
            )

    def check_skipping_allowed(self, bad: Mapping[int, str]) -> None:
        """Raise DataError for these bad records, unless the settings say to skip them."""
        if bad and self.settings.on_bad_record == "error":
            causes = _listed([bad[sample_id] for sample_id in sorted(bad)])
            raise DataError(f"{causes}\nTo train without bad records, set data.on_bad_record=skip.")

    def _locate(self, sample_id: int) -> tuple[Part, int]:
        if not 0 <= sample_id < len(self):
            raise IndexError(f"sample {sample_id} is not among the {len(self)} of this corpus")
        part = bisect.bisect_right(self._starts, sample_id) - 1
        return self._parts[part], sample_id - self._starts[part]

    def _build_index(self) -> Index:
        lengths, targets, *placeholders = np.zeros((2 + len(self.encoders), len(self)), dtype=np.int32)
        items = {name: ItemLengths() for name in self.encoders}
        index = Index(lengths, targets, dict(zip(self.encoders, placeholders, strict=True)), items, bad={})
        for sample_id in range(len(self)):
            part, number = self._locate(sample_id)
            sample = part.sample(number)
            if isinstance(sample, DataError):
                index.bad[sample_id] = f"{part.name_of(number)}: {sample}"
                sample = padding(self.pad_id, 0)
            lengths[sample_id] = len(sample)
            targets[sample_id] = np.count_nonzero(sample.targets)
            for name in self.encoders:
                counts = [item.length for item in sample.media_for(name)]
                items[name].append(counts)
                index.placeholders[name][sample_id] = sum(counts)
        return index


def open_corpus(
    source: str, settings: DataSettings, tokenizer: PreTrainedTokenizerFast, encoders: Mapping[str, MediaEncoder]
) -> Corpus:
    """Read and index a file, folder or glob. Raise DataError if it cannot be trained on."""
    vocabulary = Vocabulary(tokenizer)
    parts = read_parts(source, settings, tokenizer, vocabulary, encoders)
    corpus = Corpus(parts, settings, encoders, vocabulary.pad_id)
    if not len(corpus):
        raise DataError(f"{source} is empty: it holds no records and no text.")
    if len(corpus.index.bad) == len(corpus):
        # Skipping cannot help here, so it is not suggested.
        raise DataError(f"{source} has no usable record.\n{_listed(list(corpus.index.bad.values()))}")
    corpus.check_skipping_allowed(corpus.index.bad)
    corpus.check_skipped(())
    if not corpus.index.targets.any():
        raise DataError(f"{source} has no targets to learn from: no usable conversation has a turn from 'gpt'.")
    return corpus


def _listed(causes: Sequence[str]) -> str:
    hidden = len(causes) - _ERRORS_SHOWN
    return "\n".join(causes[:_ERRORS_SHOWN]) + (f"\n... and {hidden} more." if hidden > 0 else "")
