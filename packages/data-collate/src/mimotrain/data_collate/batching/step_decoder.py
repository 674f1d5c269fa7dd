"""Arranges a step, and decodes one rank's media. That is the slow part of loading, and all that workers do."""

from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field

import torch
from torch import Tensor
from torch.utils.data import Dataset

from ..corpus import Corpus
from ..memory import WorkNotes
from ..modalities.files import MediaItem
from .arrange import Arrangement, arrange, deal, fill, route
from .decode import DecodedMedia, MediaDecoder, find_repeats, media_of
from .share import Share

type Costs = Callable[[Sequence[int]], Sequence[float]]


class MediaRound(DecodedMedia):
    """A routed encoder's work for one micro-batch index of all language replicas.

    `inputs` are those of this rank's items. They are empty if it has none, or does not decode.
    """

    route: list[tuple[int, int, int]]
    """Every item's language replica, encoder replica and placeholder count: replica by replica, in row order."""
    lengths: Tensor
    """int64, the placeholder counts of the items of this rank's encoder replica, in the order of `route`."""
    sample_ids: Tensor
    """int64, the sample that owns each of those items."""
    places: Tensor
    """int64, each one's place among this encoder's items in its micro-batch."""


@dataclass
class DecodedStep:
    """One step's arrangement and decoded media, as a loader worker sends them to its rank."""

    sample_ids: Sequence[int]
    micro_batches: list[tuple[list[int], dict[str, DecodedMedia]]]
    rounds: dict[str, list[MediaRound]]
    failed: dict[int, str]


@dataclass(frozen=True)
class StepDecoder(Dataset[DecodedStep]):
    """Gives the decoded step for a step's sample ids."""

    corpus: Corpus
    share: Share
    costs: Costs | None
    pin: bool
    """Whether the media go to page-locked memory."""
    notes: WorkNotes = field(default_factory=WorkNotes)

    def __getitem__(self, sample_ids: Sequence[int]) -> DecodedStep:
        share, arrangement = self.share, self._arranged(sample_ids)
        corpus = self.corpus
        decoder = MediaDecoder(corpus.settings, corpus.encoders, corpus.name_of, share.media_dtype, notes=self.notes)
        own = [] if share.replica is None else arrangement[share.replica]
        names = share.decode.difference(share.routed)
        items = [media_of(self.corpus, ids, names) for ids in own]
        micro_batches = list(zip(own, self._decoded(decoder, items, names), strict=True))
        rounds = {name: self._rounds(decoder, arrangement, name) for name in share.routed}
        return DecodedStep(sample_ids, micro_batches, rounds, decoder.failed)

    def _rounds(self, decoder: MediaDecoder, arrangement: Arrangement, name: str) -> list[MediaRound]:
        corpus, encoder = self.corpus, self.share.routed[name]
        routes = route(arrangement, corpus.index.items[name], corpus.index.item_costs[name], encoder.replicas)
        owned = [[x for x in items if x.encoder_replica == encoder.replica] for items in routes]
        wanted = [
            [(x.sample_id, corpus.sample(x.sample_id).media_for(name)[x.number]) for x in own if encoder.decodes]
            for own in owned
        ]
        return [
            MediaRound(
                route=[(x.language_replica, x.encoder_replica, x.length) for x in items],
                lengths=torch.tensor([x.length for x in own], dtype=torch.int64),
                sample_ids=torch.tensor([x.sample_id for x in own], dtype=torch.int64),
                places=torch.tensor([x.place for x in own], dtype=torch.int64),
                **media[name],
            )
            for items, own, media in zip(routes, owned, self._decoded(decoder, wanted, [name]), strict=True)
        ]

    def _decoded(
        self, decoder: MediaDecoder, batches: list[list[tuple[int, MediaItem]]], names: Collection[str]
    ) -> Iterator[dict[str, DecodedMedia]]:
        """Yields the named encoders' media for each list of (sample id, item) pairs."""
        for items, repeats in zip(batches, find_repeats(self.corpus, batches), strict=True):
            media = decoder.decode(items, names, repeats)
            for name in media.keys() & self.share.mark_repeats:
                own = [repeat for (_, item), repeat in zip(items, repeats, strict=True) if item.encoder == name]
                if any(each.earlier or each.later for each in own):
                    media[name]["repeats"] = own
            if self.pin:
                for decoded in media.values():
                    decoded["inputs"] = {key: tensor.pin_memory() for key, tensor in decoded["inputs"].items()}
            yield media

    def _arranged(self, sample_ids: Sequence[int]) -> Arrangement:
        share, lengths = self.share, self.corpus.index.lengths[list(sample_ids)].tolist()
        costs = self.costs(sample_ids) if self.costs else lengths
        # Rows that must not depend on the replicas are made as for a single one, and then dealt out.
        replicas, multiple = (1, 1) if share.fixed_micro_batches else (share.replicas, share.count_multiple)
        if share.micro_batch_tokens:
            places = fill(lengths, replicas, share.micro_batch_tokens, costs, multiple)
        else:
            places = arrange(range(len(sample_ids)), replicas, share.micro_batch_size, costs)
        if share.fixed_micro_batches:
            places = deal(places[0], share.replicas, costs)
        arrangement = [[[sample_ids[place] for place in row] for row in rows] for rows in places]
        return [rows + [[]] * (-len(rows) % share.count_multiple) for rows in arrangement]
