"""Loads one rank's share of each step."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import pairwise
from typing import NamedTuple, NotRequired, Self, TypedDict

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..corpus import Corpus
from ..modalities.files import ChangedFile, MediaItem
from ..sample import Sample, padding_sample
from ..settings import DataError
from .arrange import Arrangement, arrange, deal, with_ids
from .collate import MicroBatch, collate
from .decode import MediaDecoder, media_of
from .fill import fill, fill_and_deal
from .repeats import Repeat, find_repeats
from .route import route
from .share import Share
from .workers import map_in_workers

_WORKERS_PER_GPU = 4

type Costs = Callable[[Sequence[int]], Sequence[float]]


class MediaRound(TypedDict):
    """A routed encoder's work for one micro-batch index of all language replicas."""

    route: list[tuple[int, int, int]]
    """Every item's language replica, encoder replica and placeholder count: replica by replica, in row order."""
    lengths: Tensor
    """int64, the placeholder counts of the N items of this rank's encoder replica, in the order of `route`."""
    inputs: Mapping[str, Tensor]
    """Those items' tensors, joined along the first axis. Empty when N is 0, or this rank does not decode."""
    sample_ids: Tensor
    """int64, the sample that owns each of those items."""
    places: Tensor
    """int64, each one's place among this encoder's items in its micro-batch."""
    repeats: NotRequired[list[Repeat]]
    """As in a micro-batch's `modality_inputs`."""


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
    rows: int = 0
    """The whole step's micro-batches that hold samples."""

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


class _StandIns:
    """A `SampleSource` that gives padding for a window of token ids that cannot be used, and notes the cause.

    Only the ranks that read the window see the fault, so it is passed on like a file that fails to decode.
    """

    def __init__(self, corpus: Corpus, failed: dict[int, str]) -> None:
        self._corpus, self._failed = corpus, failed
        self.settings, self.encoders, self.pad_id = corpus.settings, corpus.encoders, corpus.pad_id

    def sample(self, sample_id: int) -> Sample:
        try:
            return self._corpus.sample(sample_id)
        except ChangedFile:
            raise
        except DataError as error:
            self._failed[sample_id] = str(error)
            return padding_sample(self.pad_id, int(self._corpus.index.lengths[sample_id]))

    def name_of(self, sample_id: int) -> str:
        return self._corpus.name_of(sample_id)


@dataclass
class _Media:
    """One encoder's decoded items in a micro-batch or a round."""

    inputs: dict[str, Tensor]
    repeats: list[Repeat]
    """Empty, unless they are asked for and an item has another occurrence."""


class _Round(NamedTuple):
    """A `MediaRound` in columns, which are quick to send."""

    route: tuple[list[int], list[int], list[int]]
    own: tuple[list[int], list[int], list[int]]
    """The lengths, sample ids and places of this rank's items."""
    media: _Media


@dataclass
class _DecodedStep:
    """One step's arrangement and decoded media, as a loader worker sends them to its rank."""

    sample_ids: Sequence[int]
    micro_batches: list[tuple[list[int], dict[str, _Media]]]
    rounds: dict[str, list[_Round]]
    failed: dict[int, str]
    rows: int

    def pinned(self) -> Self:
        """Moves the media to page-locked memory."""
        own = (media for _, by_encoder in self.micro_batches for media in by_encoder.values())
        routed = (each.media for rounds in self.rounds.values() for each in rounds)
        for media in (*own, *routed):
            media.inputs = {key: tensor.pin_memory() for key, tensor in media.inputs.items()}
        return self


@dataclass(frozen=True)
class _StepDecoder(Dataset[_DecodedStep]):
    """Arranges a step, and decodes this rank's media. That is the slow part of loading, and all that workers do."""

    corpus: Corpus
    share: Share
    costs: Costs | None

    def __getitem__(self, sample_ids: Sequence[int]) -> _DecodedStep:
        share, arrangement = self.share, self._arranged(sample_ids)
        decoder = MediaDecoder(self.corpus, share.media_dtype)
        own = [] if share.replica is None else arrangement[share.replica]
        names = share.decode.difference(share.routed)
        items = [media_of(_StandIns(self.corpus, {}), ids, names) for ids in own]
        micro_batches = list(zip(own, self._decoded(decoder, items, names), strict=True))
        rounds = {name: self._rounds(decoder, arrangement, name) for name in share.routed}
        rows = sum(bool(row) for rows in arrangement for row in rows)
        return _DecodedStep(sample_ids, micro_batches, rounds, decoder.failed, rows)

    def _rounds(self, decoder: MediaDecoder, arrangement: Arrangement, name: str) -> list[_Round]:
        corpus, encoder = self.corpus, self.share.routed[name]
        routes = route(arrangement, corpus.index.items[name], corpus.index.item_costs[name], encoder.replicas)
        owned = [[x for x in items if x.encoder_replica == encoder.replica] for items in routes]
        wanted = [
            [(x.sample_id, corpus.sample(x.sample_id).media_for(name)[x.number]) for x in own if encoder.decodes]
            for own in owned
        ]
        rounds = []
        for items, own, media in zip(routes, owned, self._decoded(decoder, wanted, [name]), strict=True):
            ways = [x.language_replica for x in items], [x.encoder_replica for x in items], [x.length for x in items]
            columns = [x.length for x in own], [x.sample_id for x in own], [x.place for x in own]
            rounds.append(_Round(ways, columns, media[name]))
        return rounds

    def _decoded(
        self, decoder: MediaDecoder, batches: list[list[tuple[int, MediaItem]]], names: Collection[str]
    ) -> Iterator[dict[str, _Media]]:
        """Yields the named encoders' media for each list of (sample id, item) pairs."""
        for items, repeats in zip(batches, find_repeats(self.corpus, batches), strict=True):
            media = {}
            for name, inputs in decoder.inputs(items, names, repeats).items():
                own = [repeat for (_, item), repeat in zip(items, repeats, strict=True) if item.encoder == name]
                marked = name in self.share.mark_repeats and any(each.earlier or each.later for each in own)
                media[name] = _Media(inputs, own if marked else [])
            yield media

    def _arranged(self, sample_ids: Sequence[int]) -> Arrangement:
        share, lengths = self.share, self.corpus.index.lengths[list(sample_ids)].tolist()
        costs, tokens = self.costs(sample_ids) if self.costs else lengths, share.micro_batch_tokens
        if tokens and share.fixed_micro_batches:
            arrangement = with_ids(fill_and_deal(lengths, share.replicas, tokens, costs), sample_ids)
        elif tokens:
            arrangement = with_ids(fill(lengths, share.replicas, tokens, costs, share.count_multiple), sample_ids)
        elif share.fixed_micro_batches:
            arrangement = deal(sample_ids, share.replicas, share.micro_batch_size, costs)
        else:
            arrangement = arrange(sample_ids, share.replicas, share.micro_batch_size, costs)
        return [rows + [[]] * (-len(rows) % share.count_multiple) for rows in arrangement]


def load_steps(
    corpus: Corpus, steps: Iterable[Sequence[int]], share: Share, costs: Costs | None = None
) -> Iterator[StepData]:
    """Yields each step's data, given its sample ids. Workers read a few steps ahead in `steps`, which may be endless.

    Samples are balanced over replicas and micro-batches by `costs`, a function of their ids, or else by length.
    """
    if unknown := {*share.decode, *share.routed} - corpus.encoders.keys():
        raise ValueError(f"cannot decode for {sorted(unknown)}: the encoders are {list(corpus.encoders)}")
    decoder = _StepDecoder(corpus, share, costs)
    decoded: Iterable[_DecodedStep] = map(decoder.__getitem__, steps)
    # A copy from memory that is not pinned can make the host wait for the GPU.
    gpu = torch.cuda.is_initialized() if share.gpu is None else share.gpu
    workers = corpus.settings.num_workers
    if workers is None:  # On a CPU they would take their time from training.
        workers = _WORKERS_PER_GPU if gpu else 0
    if not (share.decode or share.routed):  # One worker can arrange the steps, which is slow only for many replicas.
        workers = min(workers, int(share.replicas > 1))
    if workers:
        decoded = map_in_workers(decoder, steps, workers, pin=gpu)
    elif gpu:
        decoded = map(_DecodedStep.pinned, decoded)
    index = corpus.index
    for step in decoded:
        samples = _StandIns(corpus, step.failed)
        batches = [_micro_batch(samples, ids, share.pad_multiple, media) for ids, media in step.micro_batches]
        for batch in batches if gpu else ():
            _pin_rows(batch)
        lengths = index.lengths[all_ids := np.asarray(step.sample_ids, dtype=np.int64)]
        yield StepData(
            sample_ids=step.sample_ids,
            micro_batches=batches,
            rounds={name: list(map(_media_round, rounds)) for name, rounds in step.rounds.items()},
            failed=step.failed,
            skipped={sample_id: index.bad[sample_id] for sample_id in all_ids[lengths == 0].tolist()},
            real_tokens=int(lengths.sum()),
            _corpus=corpus,
            rows=step.rows,
        )


def _micro_batch(samples: _StandIns, ids: list[int], pad_multiple: int, media: Mapping[str, _Media]) -> MicroBatch:
    batch = collate(samples, ids, pad_multiple, {name: each.inputs for name, each in media.items()})
    for name, each in media.items():
        if each.repeats:
            batch["modality_inputs"][name]["repeats"] = each.repeats
    return batch


def _pin_rows(batch: MicroBatch) -> None:
    """Pins what is copied to the GPU, apart from the media. Sizes and ids stay on the host."""
    for key in ("input_ids", "position_ids", "labels", "loss_mask"):
        batch[key] = batch[key].pin_memory()
    for items in batch["modality_inputs"].values():
        items["positions"] = items["positions"].pin_memory()


def _media_round(routed: _Round) -> MediaRound:
    lengths, sample_ids, places = (torch.tensor(values, dtype=torch.int64) for values in routed.own)
    route = list(zip(*routed.route, strict=True))
    result = MediaRound(route=route, lengths=lengths, inputs=routed.media.inputs, sample_ids=sample_ids, places=places)
    if routed.media.repeats:
        result["repeats"] = routed.media.repeats
    return result
