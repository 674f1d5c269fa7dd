"""Dropout on the input of adapters, of which each has a mask of its own."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def draw_masks(x: Tensor, adapters: int, rate: float) -> Tensor:
    """Returns [adapters, *x.shape], which is true where an adapter keeps a value of `x`."""
    return x.new_empty(adapters, *x.shape, dtype=torch.bool).bernoulli_(1 - rate)


class DroppedProduct(torch.autograd.Function):
    """Returns A dropout(x) for each adapter, side by side. Their A lie one below the other.

    It saves the masks, and no copy of `x` for each adapter.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor, masks: Tensor, rate: float) -> Tensor:
        ctx.gain = 1 / (1 - rate)
        ctx.save_for_backward(x, a, masks)
        products = [F.linear(x * mask, own) for mask, own in zip(masks, a.chunk(len(masks)), strict=True)]
        return torch.cat(products, dim=-1).mul_(ctx.gain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None, None]:
        x, a, masks = ctx.saved_tensors
        to_x, to_a = torch.zeros_like(x), []
        for mask, own, part in zip(masks, a.chunk(len(masks)), grad.chunk(len(masks), dim=-1), strict=True):
            scaled = part * ctx.gain
            to_x.add_((scaled @ own).mul_(mask))
            to_a.append(scaled.flatten(0, -2).T @ (x * mask).flatten(0, -2))
        return to_x, torch.cat(to_a), None, None
