"""Puts encoders' features in the place of some tokens, in any of transformers' decoders."""

import contextlib
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


@contextlib.contextmanager
def features_in_place(
    embedding: torch.nn.Module, blocks: torch.nn.ModuleList, is_media: Tensor, features: Tensor
) -> Iterator[None]:
    """In the block, the tokens where `is_media`, [batch, tokens], get `features`, [batch, tokens, levels, hidden].

    The first level replaces the embedding, and each further one is added after a block. The model still gets its
    `input_ids`, which some need beside the embeddings. In generation, a call may have further tokens, or only those.
    """
    used = []

    def fitted(values: Tensor, like: Tensor) -> Tensor:
        values = values.to(like.device).repeat_interleave(len(like) // len(values), dim=0)  # One for each beam.
        return F.pad(values, (0, 0, 0, like.size(1) - values.size(1)))

    def replace(module: torch.nn.Module, inputs: object, embedded: Tensor) -> Tensor:
        if embedded.dim() != 3 or embedded.size(1) < is_media.size(1):
            return embedded
        used.append(True)
        own = fitted(features[:, :, 0], embedded).to(embedded.dtype)
        return torch.where(fitted(is_media[..., None], embedded), own, embedded)

    def add(level: int, module: torch.nn.Module, inputs: object, output: Any) -> object:
        hidden = output if isinstance(output, Tensor) else output[0]
        if hidden.size(1) >= is_media.size(1):
            hidden = hidden + fitted(features[:, :, level], hidden).to(hidden.dtype)
        return hidden if isinstance(output, Tensor) else (hidden, *output[1:])

    with contextlib.ExitStack() as hooks:
        hooks.enter_context(embedding.register_forward_hook(replace))
        for level in range(1, features.size(2)):
            hooks.enter_context(blocks[level - 1].register_forward_hook(partial(add, level)))
        yield
    if not used:
        raise ValueError("the model does not look its tokens up in its embedding, so features have no place.")
