"""What attention keeps in generation: each sample's keys and values, padded on the left, and the slots in use."""

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from .core import attend_cache
from .masks import AttentionOptions


def first_past(key: Tensor, value: Tensor, lengths: list[int], window: int | None) -> tuple[Tensor, ...]:
    parts = key, value, key.new_ones(len(key), dtype=torch.bool)
    kept = ([sample[-(window or 0) :] for sample in x.split(lengths)] for x in parts)
    return tuple(pad_sequence(samples, batch_first=True, padding_side="left") for samples in kept)


def attend_with_past(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, *past: Tensor
) -> tuple[Tensor, ...]:
    """Takes one more token of each sample. Returns their output, and the past with them."""
    parts = key, value, key.new_ones(len(key), dtype=torch.bool)
    grown = (torch.cat([old, new.unsqueeze(1)], dim=1) for old, new in zip(past, parts, strict=True))
    keys, values, filled = (x[:, -(options.window or 0) :] for x in grown)
    return attend_cache(query, keys, values, filled, options.scale), keys, values, filled
