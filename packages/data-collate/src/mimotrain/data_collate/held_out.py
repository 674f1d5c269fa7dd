"""Opens the samples that a run is evaluated on: `data.valid`, or what `data.valid_fraction` holds out."""

import hashlib
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from .corpus import Corpus
from .fingerprint import Fingerprint
from .index.reading import Index, Section
from .index.sides import WHOLE_FILE_CHARACTERS
from .sample_order import mix
from .settings import DataError


def held_out_of(opened: Corpus) -> Corpus:
    """Returns the held-out samples, within `max_valid_samples`. It checks nothing and logs nothing.

    `opened` is the corpus of `data.valid`, or under `valid_fraction` that of `data.train`.
    """
    settings = opened.settings
    corpus = _HeldOutSide(opened) if settings.valid_fraction else opened
    if settings.max_valid_samples and len(corpus) > settings.max_valid_samples:
        corpus = _Capped(corpus, settings.max_valid_samples)
    if corpus is not opened and len(corpus):
        empty = (source for source, ids in corpus.sources if not ids)
        corpus.warnings += [f"{source} has no held-out sample, so no evaluation covers it." for source in empty]
    return corpus


class _HeldOut(Corpus):
    """A part of some sources. A small source may have no sample in it, so it is checked as a whole."""

    def _checked_parts(self) -> list[tuple[str, range]]:
        return [("the held-out data", range(len(self)))]


class _HeldOutSide(_HeldOut):
    """What `valid_fraction` holds out of a training corpus."""

    def __init__(self, train: Corpus) -> None:
        sources = [source.model_copy(update={"weight": None}) for source, _ in train.sources]
        super().__init__(train._store.held_out(), sources, train.settings, train.encoders)
        self._training_samples = len(train)

    def check(self) -> None:
        if not len(self):
            raise DataError(
                f"data.valid_fraction, {self.settings.valid_fraction:g}, holds out none of the "
                f"{self._training_samples:,} sample(s) of data.train. Raise it, or name held-out data in data.valid.\n"
                "Records that share their media or their prompt are held out together or not at all, and so is a "
                f"text file of up to {WHOLE_FILE_CHARACTERS:,} characters."
            )
        super().check()


class _Capped(_HeldOut):
    """The `count` samples of a corpus that have the lowest lots, in their order, with ids from 0 again."""

    def __init__(self, whole: Corpus, count: int) -> None:
        super().__init__(whole._store, [source for source, _ in whole.sources], whole.settings, whole.encoders)
        self._whole = whole
        self._ids = np.sort(np.argsort(_lots(whole), kind="stable")[:count])
        """Each sample's id in the whole."""
        self.index = Index(self._store, list(self.encoders), self._ids)
        bounds = pairwise(self._ids.searchsorted([0, *(ids.stop for _, ids in whole.sources)]).tolist())
        self.sources = [(source, range(*ids)) for (source, _), ids in zip(whole.sources, bounds, strict=True)]
        self.left_out = len(whole) - count
        self.warnings = list(whole.warnings)
        if unseen := np.setdiff1d(list(whole.index.bad), self._ids).tolist():
            self.warnings.append(
                f"{len(unseen):,} bad record(s) are among those that data.max_valid_samples leaves out, such as "
                f"{whole.index.bad[unseen[0]]}"
            )

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def fingerprint(self) -> Fingerprint:
        whole, sources = self._whole.fingerprint, []
        for was, (digests, windows) in zip(whole.sources, self._chosen(), strict=True):
            text = was.text_hash.encode() + windows.tobytes() if len(windows) else b""
            sizes = {"samples": len(digests) + len(windows), "records": len(digests)}
            hashes = {"records_hash": _sha256(digests.tobytes()), "text_hash": _sha256(text)}
            sources.append(was.model_copy(update=sizes | hashes))
        return whole.model_copy(update={"sources": sources})

    @property
    def record_digests(self) -> NDArray[np.uint64]:
        return np.concatenate([digests for digests, _ in self._chosen()])

    def _chosen(self) -> list[tuple[NDArray[np.uint64], NDArray[np.int64]]]:
        """Returns, for each source, the digests of its chosen records and the numbers of its chosen windows."""
        chosen = []
        all_digests = _by_source(self._whole, self._whole.record_digests)
        for (_, ids), (_, all_ids), digests in zip(self.sources, self._whole.sources, all_digests, strict=True):
            numbers = self._ids[ids.start : ids.stop] - all_ids.start
            is_record = numbers < len(digests)
            chosen.append((digests[numbers[is_record]], numbers[~is_record] - len(digests)))
        return chosen

    def _locate(self, sample_id: int) -> tuple[Section, int]:
        if not 0 <= sample_id < len(self):
            raise IndexError(f"sample {sample_id} is not among the {len(self)} of this corpus")
        return self._whole._locate(int(self._ids[sample_id]))


def _lots(corpus: Corpus) -> NDArray[np.uint64]:
    """Returns a hash for each sample: of a record's content, which the index has, or of a window's number."""
    lots = []
    of_records = _by_source(corpus, corpus._store.column("lots", np.uint64))
    for (_, ids), records in zip(corpus.sources, of_records, strict=True):
        lots += [records, mix(np.arange(len(ids) - len(records), dtype=np.uint64))]
    return np.concatenate(lots)


def _by_source(corpus: Corpus, column: NDArray[np.uint64]) -> list[NDArray[np.uint64]]:
    """Splits a column that has a value for each record, and none for windows of text."""
    return np.split(column, np.cumsum([source.records for source in corpus.fingerprint.sources])[:-1])


def _sha256(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
