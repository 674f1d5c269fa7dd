"""Loads one rank's share of each step."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise

import numpy as np
import torch

from ..corpus import Corpus
from ..sample import padding_sample
from .collate import MicroBatch, collate, forks_of
from .decode import DecodedMedia, LazyInputs, read_sample
from .share import Share
from .step_decoder import Costs, MediaRound, StepDecoder
from .workers import map_in_workers

_WORKERS_PER_GPU = 4


@dataclass
class StepData:
    """Holds one step's micro-batches and routed media, as one rank sees them."""

    sample_ids: Sequence[int]
    """The whole step's."""
    micro_batches: list[MicroBatch]
    """This language replica's. Empty on a rank that has none."""
    rounds: dict[str, list[MediaRound]]
    """For every routed encoder, a round for each micro-batch index."""
    failed: dict[int, str]
    """A message for each sample whose media or token ids this rank could not use. Blank inputs stand in."""
    skipped: dict[int, str]
    """A message for each of the whole step's samples that is bad, and so has no targets."""
    real_tokens: int
    """The whole step's tokens, without padding and the records that the index marks as bad."""
    _corpus: Corpus = field(repr=False)

    @property
    def media_items(self) -> int:
        """The whole step's, for all encoders."""
        return sum(items.count(self.sample_ids) for items in self._corpus.index.items.values())

    def skip(self, failures: Mapping[int, str]) -> None:
        """Takes away the targets of samples that failed, or raises DataError if bad records are errors.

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


def load_steps(
    corpus: Corpus, steps: Iterable[Sequence[int]], share: Share, costs: Costs | None = None
) -> Iterator[StepData]:
    """Yields each step's data, given its sample ids. Workers read a few steps ahead in `steps`, which may be endless.

    Samples are balanced over replicas and micro-batches by `costs`, a function of their ids, or else by length.
    """
    if unknown := {*share.decode, *share.routed} - corpus.encoders.keys():
        raise ValueError(f"cannot decode for {sorted(unknown)}: the encoders are {list(corpus.encoders)}")
    # A copy from memory that is not pinned can make the host wait for the GPU.
    gpu = torch.cuda.is_initialized() if share.gpu is None else share.gpu
    workers = corpus.settings.num_workers
    if workers is None:  # On a CPU they would take their time from training.
        workers = _WORKERS_PER_GPU if gpu else 0
    if not (share.decode or share.routed):  # One worker can arrange the steps, which is slow only for many replicas.
        workers = min(workers, int(share.replicas > 1))
    decoder = StepDecoder(corpus, share, costs, pin=gpu and not workers)  # A worker's step is pinned as it arrives.
    decoded = (
        map_in_workers(decoder, steps, workers, gpu, decoder.notes) if workers else map(decoder.__getitem__, steps)
    )
    index = corpus.index
    for step in decoded:
        batches = []
        for ids, media in step.micro_batches:
            segments = [read_sample(corpus, sample_id, step.failed) for sample_id in ids]
            missing = -sum(map(len, segments)) % share.pad_multiple if segments else share.pad_multiple
            if missing:
                segments.append(padding_sample(corpus.pad_id, missing))
            lazy = {name: DecodedMedia(inputs=LazyInputs(corpus, ids, name)) for name in corpus.encoders}
            batches.append(collate(segments, ids, corpus.encoders, lazy | media))
            if corpus.has_pairs:
                batches[-1]["forks"] = forks_of(segments[: len(ids)])
            if corpus.settings.keep_columns:
                batches[-1]["columns"] = {
                    name: values if isinstance(values, list) else torch.from_numpy(values)
                    for name, values in corpus.columns(ids).items()
                }
            if gpu:
                _pin_rows(batches[-1])
        all_ids = np.asarray(step.sample_ids, dtype=np.int64)
        lengths = index.lengths[all_ids]
        yield StepData(
            sample_ids=step.sample_ids,
            micro_batches=batches,
            rounds=step.rounds,
            failed=step.failed,
            skipped={sample_id: index.bad[sample_id] for sample_id in all_ids[lengths == 0].tolist()},
            real_tokens=int(lengths.sum()),
            _corpus=corpus,
        )


def _pin_rows(batch: MicroBatch) -> None:
    """Pins what is copied to the GPU, apart from the media. Sizes and ids stay on the host."""
    for key in ("input_ids", "position_ids", "labels", "loss_mask"):
        batch[key] = batch[key].pin_memory()
    for items in batch["modality_inputs"].values():
        items["positions"] = items["positions"].pin_memory()
