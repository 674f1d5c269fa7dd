"""A low-rank adapter beside a linear layer."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from torch import Tensor

from ..layers.norms import mark_sequence_parallel
from ..layers.numerics import LayerConfig
from ..layers.tiling.tiles import Tiled, each
from . import LoraSettings
from .dropout import DroppedProduct, draw_masks


class AdaptedLinear(torch.nn.Module):
    """Adds a multiple of B A x to a layer's output. Of A and B, only the one on any split side is split.

    A fused layer, such as that of queries, keys and values, has an adapter for each part. Their A lie one below the
    other, and each row of B belongs to the part that the same row of the layer does.
    """

    def __init__(self, layer: Any, axis: int | None, scales: Tensor, lora: LoraSettings, config: LayerConfig) -> None:
        """tp splits the layer's weight along `axis`, if any.

        `scales` is [this rank's rows, parts, 1], and zero where a row does not belong to a part.
        """
        super().__init__()
        self.layer, self._scales, weight = layer, scales, layer.weight
        self._tiling, self._axis, self._dropout = config.tiling, axis, lora.dropout
        self.a = torch.nn.Parameter(weight.new_empty(scales.size(1) * lora.rank, weight.size(1)))
        self.b = torch.nn.Parameter(weight.new_empty(len(weight), lora.rank))
        for matrix, own_axis in ((self.a, 1), (self.b, 0)):
            if own_axis == axis:
                set_tensor_model_parallel_attributes(matrix, True, axis, 1)
            else:
                mark_sequence_parallel(matrix, config.sequence_parallel)

    def forward(self, x: Tiled) -> tuple[Tiled, object]:
        """Returns the product, and a bias that is still to be added."""
        tiling = self._tiling
        self._scales = self._scales.to(self.b.device, non_blocking=True)
        a = tiling.sliced(self.a, axis=1) if self._axis == 1 else self.a
        if self.training and self._dropout:
            masks = tiling.drawing(draw_masks, x, self._scales.size(1), self._dropout, split=self._axis == 1)
            middle = each(DroppedProduct.apply, x, a, masks, self._dropout)
        else:
            x, middle = each(_Down.apply, x, a)
        output, bias = self.layer(x)
        if self._axis == 0:
            return each(_Up.apply, output, tiling.spread(middle), *map(tiling.sliced, (self.b, self._scales))), bias
        return each(_Up.apply, output, tiling.total(middle) if self._axis == 1 else middle, self.b, self._scales), bias


class _Down(torch.autograd.Function):
    """Returns x, for the layer, and A x. Going back, it adds to the layer's gradient of x inside the product."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, a: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(x, a)
        return x, F.linear(x, a)

    @staticmethod
    def backward(ctx: Any, to_x: Tensor, to_middle: Tensor) -> tuple[Tensor, Tensor]:
        x, a = ctx.saved_tensors
        to_x, rows = to_x.contiguous(), to_middle.flatten(0, -2)
        to_x.flatten(0, -2).addmm_(rows, a)
        return to_x, rows.T @ x.flatten(0, -2)


class _Up(torch.autograd.Function):
    """Adds B's product to the layer's output in place. Nothing else reads that output, or has saved it."""

    @staticmethod
    def forward(ctx: Any, output: Tensor, middle: Tensor, b: Tensor, scales: Tensor) -> Tensor:
        ctx.scales = scales
        ctx.save_for_backward(middle, b)
        # Not `mark_dirty`, which autograd refuses for what a collective has passed through.
        total = output.data.contiguous()
        total.flatten(0, -2).addmm_(middle.flatten(0, -2), _by_part(b, scales).T)
        return total

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        (middle, b), scales = ctx.saved_tensors, ctx.scales
        to_parts = (grad.flatten(0, -2).T @ middle.flatten(0, -2)).view(len(b), -1, b.size(1))
        return grad, grad @ _by_part(b, scales), to_parts.mul_(scales).sum(1), None


def _by_part(b: Tensor, scales: Tensor) -> Tensor:
    """Returns B as [outputs, parts x rank], scaled, with zeros wherever a row meets another part's A."""
    return torch.mul(b.unsqueeze(1), scales, out=b.new_empty(len(b), scales.size(1), b.size(1))).flatten(1)
