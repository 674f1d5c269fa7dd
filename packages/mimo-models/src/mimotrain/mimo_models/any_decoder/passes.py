"""Turns a packed row into calls of a model, in which no sample sees another."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import Any, Literal, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor

from ..layers.forks import unforked
from ..standalone.placeholders import features_in_place
from .anatomy import Decoder

_MOST_PADDING = 0.125
"""The share of a batch that may be padding, before the next sample starts another."""

type Head = Literal["fused", "chosen", "all"]
"""Which tokens the output layer sees: none, since it is a plain product that the loss takes over; the chosen; all."""


class Row(NamedTuple):
    tokens: Tensor
    """[T]"""
    lengths: Sequence[int]
    chosen: Tensor
    """[T], on the host: whether a token's output is needed."""
    is_media: Tensor | None = None
    features: Tensor | None = None
    """[T, levels, hidden]: where `is_media`, the embedding, and then what is added after each of the first blocks."""

    def with_media(self, media: Sequence[tuple[Tensor, Tensor]], width: int) -> Self:
        if not media:
            return self
        widest = max(features.size(1) for _, features in media)
        places = torch.cat([places for places, _ in media])
        rows = torch.cat([F.pad(features, (0, widest - features.size(1))) for _, features in media])
        features = rows.new_zeros(len(self.tokens), widest).index_copy(0, places, rows).unflatten(1, (-1, width))
        is_media = torch.zeros_like(self.tokens, dtype=torch.bool).index_fill_(0, places, True)
        return self._replace(is_media=is_media, features=features)


@dataclass(frozen=True)
class Passes:
    """One way to run a decoder. The defaults are right for any causal model whose batches keep their samples apart."""

    decoder: Decoder
    packs: bool = False
    """Whether a row is one sequence, for a model that has been through `attend_by_sample`. Otherwise it is padded."""
    head: Head = "all"
    one_call: bool = False
    """Whether a row must be one call, however much padding that takes. Under FSDP, all ranks make as many."""

    def __call__(self, row: Row) -> tuple[Tensor, Tensor]:
        """Returns the chosen tokens' logits, or their hidden states if the head is fused, and their places."""
        if self.packs:
            positions = torch.cat([torch.arange(length) for length in row.lengths])[None]
            positions = positions.to(row.tokens.device, non_blocking=True)
            index = torch.ones(1, len(row.tokens), dtype=torch.int64).cumsum(1) - 1  # The probe watches `arange`.
            return self.batch(row, index, position_ids=positions, sample_lengths=row.lengths)[:2]
        outputs, places, _ = zip(*(self.batch(row, index) for index in self._padded(row.lengths)), strict=True)
        return torch.cat(outputs), torch.cat(places)

    def of_forks(self, row: Row, forks: Tensor) -> tuple[Tensor, Tensor]:
        """Does the same for samples that fork. Each branch runs as a sample of its own, with the shared tokens."""
        bounds, cpu = tuple(accumulate(row.lengths, initial=0)), torch.device("cpu")
        whole = unforked(bounds, tuple(map(tuple, forks.tolist())), cpu)
        chosen = torch.zeros_like(whole.order, dtype=torch.bool).index_copy_(0, whole.back, row.chosen)
        order = whole.order.to(row.tokens.device, non_blocking=True)
        media = (None if x is None else x.index_select(0, order) for x in (row.is_media, row.features))
        outputs, places = self(Row(row.tokens[order], [b - a for a, b in pairwise(whole.bounds)], chosen, *media))
        return outputs, order[places]

    def _padded(self, lengths: Sequence[int]) -> Iterator[Tensor]:
        """Yields batches of samples of similar length, as places in the row. Padding is -1, and follows the sample."""
        samples = sorted(zip(lengths, accumulate(lengths, initial=0), strict=False), reverse=True)
        batches = [[samples[0]]]
        for sample in samples[1:]:
            own = [length for length, _ in (*batches[-1], sample)]
            if self.one_call or sum(own) >= (1 - _MOST_PADDING) * own[0] * len(own):
                batches[-1].append(sample)
            else:
                batches.append([sample])
        for batch in batches:
            places = [torch.arange(start, start + length) for length, start in batch]
            yield torch.nn.utils.rnn.pad_sequence(places, batch_first=True, padding_value=-1)

    def batch(self, row: Row, index: Tensor, **arguments: object) -> tuple[Tensor, Tensor, Any]:
        """Calls the model on the tokens at `index`, [samples, length]. Returns its whole output last."""
        decoder, device, hidden = self.decoder, row.tokens.device, list[Tensor]()
        chosen = (row.chosen[index] & (index >= 0)).flatten().nonzero()[:, 0]
        places, chosen, at = (x.to(device, non_blocking=True) for x in (index.flatten()[chosen], chosen, index))

        def take_chosen(head: torch.nn.Module, inputs: tuple[Tensor]) -> Tensor:
            hidden.append(inputs[0].flatten(0, 1).index_select(0, chosen))
            return hidden[0][None, :0] if self.head == "fused" else hidden[0][None]

        with contextlib.ExitStack() as hooks:
            if row.features is not None and row.is_media is not None:
                hooks.enter_context(
                    features_in_place(decoder.embedding, decoder.blocks, row.is_media[at], row.features[at])
                )
            if decoder.head and self.head != "all":
                hooks.enter_context(decoder.head.register_forward_pre_hook(take_chosen))
            # No mask is needed against padding that follows a causal model's sample, and attention is faster without.
            usual = {"attention_mask": torch.ones_like(at), "use_cache": False, "return_dict": True}
            output = decoder.model(input_ids=row.tokens[at], **usual | arguments)
        if self.head == "all":
            return output.logits.flatten(0, 1).index_select(0, chosen), places, output
        [states] = hidden
        return states if self.head == "fused" else output.logits[0], places, output
