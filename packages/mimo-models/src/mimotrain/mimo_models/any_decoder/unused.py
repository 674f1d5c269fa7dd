"""Gives a zero gradient to the weights that a pass leaves out, such as those of an expert without tokens.

The data-parallel wrappers wait for every gradient, and need them in the same order on all ranks.
"""

from typing import Any

import torch
from torch import Tensor, nn

from .anatomy import Decoder


class _Attached(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, hidden: Tensor, *weights: Tensor) -> Tensor:
        ctx.weights = weights
        return hidden.clone()  # The model may change it in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, ...]:
        return grad, *(grad.new_zeros((), dtype=each.dtype).expand(each.shape) for each in ctx.weights)


def _attached(hidden: Tensor, module: nn.Module) -> Tensor:
    weights = [each for each in module.parameters() if each.requires_grad]
    return _Attached.apply(hidden, *weights) if weights and torch.is_grad_enabled() else hidden


def attach_unused(decoder: Decoder, by_block: bool) -> None:
    """Ties the blocks' weights to each block's input, or else all to the embeddings. Their gradients end there."""
    if not by_block:
        decoder.embedding.register_forward_hook(lambda _, tokens, embedded: _attached(embedded, decoder.blocks))
        return
    for block in decoder.blocks:
        block.register_forward_pre_hook(lambda block, args: (_attached(args[0], block), *args[1:]))
