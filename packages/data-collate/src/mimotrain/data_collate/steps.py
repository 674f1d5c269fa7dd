"""Loads one rank's share of each step."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple

import torch
from torch.utils.data import DataLoader, Dataset

from .arrange import arrange
from .collate import MicroBatch, collate
from .corpus import Corpus
from .decode import EncoderInputs, decode_media


@dataclass(frozen=True)
class Share:
    """What one rank needs of each step."""

    replicas: int = 1
    """The language model's data-parallel size."""
    replica: int = 0
    micro_batch_size: int = 1
    pad_multiple: int = 1
    """What the length of every row must be a multiple of."""
    count_multiple: int = 1
    """What the number of micro-batches must be a multiple of. Empty ones make it up."""
    decode: frozenset[str] = frozenset()
    """The encoders whose media this rank decodes ahead, and reports failures for."""

    def __post_init__(self) -> None:
        if not 0 <= self.replica < self.replicas or min(self.micro_batch_size, self.pad_multiple) < 1:
            raise ValueError(f"sizes must be positive, and replica one of the replicas: got {self}")


@dataclass
class StepData:
    """One step, as one rank sees it."""

    sample_ids: Sequence[int]
    """The whole step's."""
    micro_batches: list[MicroBatch]
    """This replica's."""
    failed: dict[int, str]
    """A message for each sample whose media this rank could not decode. Blank inputs stand in."""
    skipped: dict[int, str]
    """A message for each of the whole step's samples that is bad, and so has no targets."""
    real_tokens: int
    """The whole step's tokens, without padding and the records that the index marks as bad."""
    _corpus: Corpus = field(repr=False)

    def skip(self, failures: Mapping[int, str]) -> None:
        """Take away the targets of samples that failed, or raise DataError if bad records are errors.

        Call it on every rank, with `failed` gathered from all of them, so that they skip or stop together.
        """
        if not failures:
            return
        self._corpus.check_skipping_allowed(failures)
        self.skipped.update(failures)
        for batch in self.micro_batches:
            segments = pairwise(batch["cu_seqlens"].tolist())
            for sample_id, (start, end) in zip(batch["sample_ids"].tolist(), segments, strict=False):
                if sample_id in failures:
                    batch["loss_mask"][:, start:end] = 0


class _Decoded(NamedTuple):
    sample_ids: Sequence[int]
    micro_batches: list[tuple[list[int], EncoderInputs]]
    failed: dict[int, str]


@dataclass(frozen=True)
class _StepDecoder(Dataset[_Decoded]):
    """The slow part of loading. Workers do no more, because each tensor that they send holds a file descriptor."""

    corpus: Corpus
    share: Share

    def __getitem__(self, sample_ids: Sequence[int]) -> _Decoded:
        step = _Decoded(sample_ids, [], {})
        mine = arrange(sample_ids, self.share.replicas, self.share.micro_batch_size)[self.share.replica]
        for ids in mine + [[]] * (-len(mine) % self.share.count_multiple):
            inputs, failed = decode_media(self.corpus, ids, self.share.decode)
            step.micro_batches.append((ids, inputs))
            step.failed.update(failed)
        return step


def load_steps(corpus: Corpus, steps: Iterable[Sequence[int]], share: Share) -> Iterator[StepData]:
    """Yield each step's data, given its sample ids. Workers read a few steps ahead in `steps`, which may be endless."""
    if unknown := share.decode - corpus.encoders.keys():
        raise ValueError(f"cannot decode for {sorted(unknown)}: the encoders are {list(corpus.encoders)}")
    decoder = _StepDecoder(corpus, share)
    decoded: Iterable[_Decoded] = map(decoder.__getitem__, steps)
    if corpus.settings.num_workers and share.decode:
        decoded = DataLoader(
            decoder,
            sampler=steps,
            batch_size=None,
            collate_fn=_unchanged,
            num_workers=corpus.settings.num_workers,
            # Without a generator of its own the loader draws from torch's, and dropout differs after a resume.
            generator=torch.Generator(),
        )
    index = corpus.index
    for step in decoded:
        yield StepData(
            sample_ids=step.sample_ids,
            micro_batches=[collate(corpus, ids, share.pad_multiple, inputs) for ids, inputs in step.micro_batches],
            failed=step.failed,
            skipped={sample_id: index.bad[sample_id] for sample_id in step.sample_ids if sample_id in index.bad},
            real_tokens=int(index.lengths[list(step.sample_ids)].sum()),
            _corpus=corpus,
        )


def _unchanged[T](value: T) -> T:
    return value
