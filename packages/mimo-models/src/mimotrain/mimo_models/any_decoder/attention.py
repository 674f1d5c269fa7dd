"""Lets a model attend within each sample of a packed row, with its own kernel and masks.

transformers' own way masks the whole row, at a cost in time and memory of the row's square.
"""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel

_PREFIX = "by_sample_"


class _Masks:
    """Stands for a mask until attention knows the samples. A model that reads it fails, and so is not packed."""

    def __init__(self, build: Callable[..., Tensor | None], **arguments: object) -> None:
        self.whole = functools.cache(functools.partial(build, **arguments))
        self.of_sample = functools.cache(
            lambda length: build(**arguments | {"q_length": length, "kv_length": length, "attention_mask": None})
        )


def _attend(
    kernel: str,
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: _Masks,
    sample_lengths: Sequence[int] | None = None,
    **options: object,
) -> tuple[Tensor, None]:
    """Takes [1, heads, tokens, channels], and returns [1, tokens, heads, channels]."""
    source: Any = inspect.getmodule(type(module))
    attend = source.eager_attention_forward if kernel == "eager" else AttentionInterface()[kernel]
    if sample_lengths is None:
        return attend(module, query, key, value, attention_mask.whole(), **options)
    samples = zip(*(each.split_with_sizes(sample_lengths, dim=2) for each in (query, key, value)), strict=True)
    outputs = [attend(module, *own, attention_mask.of_sample(own[0].size(2)), **options)[0] for own in samples]
    return torch.cat(outputs, dim=1) if len(outputs) > 1 else outputs[0], None


def attend_by_sample(model: PreTrainedModel, on: bool = True) -> None:
    """Makes the model's attention heed an argument `sample_lengths`, or undoes that."""
    config = model.config.get_text_config()
    kernel = str(config._attn_implementation).removeprefix(_PREFIX)
    if on:
        AttentionInterface.register(_PREFIX + kernel, functools.partial(_attend, kernel))
        AttentionMaskInterface.register(_PREFIX + kernel, functools.partial(_Masks, AttentionMaskInterface()[kernel]))
    config._attn_implementation = _PREFIX + kernel if on else kernel
