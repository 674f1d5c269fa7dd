"""Takes the fused projection apart into queries, keys and values, and applies the rotary embedding on the way."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..fusion import Fusion

type HeadNorms = tuple[Tensor, Tensor, float]
"""The weights of the query and key norms, and their epsilon."""


def rotation_table(positions: Tensor, frequencies: Tensor, dtype: torch.dtype) -> Tensor:
    """Returns the cosines and sines that every layer uses for a row, [tokens, 2, head size / 2]."""
    angles = torch.outer(positions.float(), frequencies)
    return torch.stack([angles.cos(), angles.sin()], dim=1).to(dtype)


class SplitAndRotate(Fusion):
    """Takes [tokens, groups, queries per group + 2, head size]. Returns three tensors [tokens, heads, head size]."""

    @staticmethod
    def formula(mixed: Tensor, table: Tensor, norms: HeadNorms | None) -> Any:
        query, key, value = _split(mixed)
        if norms:
            query = F.rms_norm(query, query.shape[-1:], norms[0], norms[2])
            key = F.rms_norm(key, key.shape[-1:], norms[1], norms[2])
        cos, sin = table[:, :, None, None].unbind(1)

        def rotated(heads: Tensor) -> Tensor:
            first, second = heads.chunk(2, dim=-1)
            return torch.cat([first * cos - second * sin, second * cos + first * sin], dim=-1)

        # A view of the values would keep the whole projection until the backward pass.
        return rotated(query).flatten(1, 2), rotated(key).flatten(1, 2), value.contiguous().flatten(1, 2)

    def eager(self, mixed: Tensor, table: Tensor, norms: HeadNorms | None) -> Any:
        return self.formula(mixed, table, norms) if norms else _SplitAndRotate.apply(mixed, table)


def _split(mixed: Tensor) -> tuple[Tensor, ...]:
    return mixed.split([mixed.size(2) - 2, 1, 1], dim=2)


class _SplitAndRotate(torch.autograd.Function):
    """Keeps only the table, and writes each result once, straight to where it is used."""

    @staticmethod
    def forward(ctx: Any, mixed: Tensor, table: Tensor) -> tuple[Tensor, ...]:
        ctx.save_for_backward(table)
        ctx.shape, parts = mixed.shape, _split(mixed)
        outputs = tuple(part.new_empty(len(part), part.size(1) * part.size(2), part.size(3)) for part in parts)
        _copy_rotated(parts, outputs, table, direction=1)
        return outputs

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None]:
        to_mixed = grads[0].new_empty(ctx.shape)
        _copy_rotated(grads, _split(to_mixed), ctx.saved_tensors[0], direction=-1)
        return to_mixed, None


def _copy_rotated(sources: tuple[Tensor, ...], targets: tuple[Tensor, ...], table: Tensor, direction: int) -> None:
    """Copies queries, keys and values, of which the first two are rotated."""
    cos, sin = table[:, :, None, None].unbind(1)
    for source, target in zip(sources[:2], targets[:2], strict=True):
        grouped = source.shape if source.dim() == 4 else target.shape
        (first, second), (to_first, to_second) = source.view(grouped).chunk(2, -1), target.view(grouped).chunk(2, -1)
        torch.mul(first, cos, out=to_first).addcmul_(second, sin, value=-direction)
        torch.mul(second, cos, out=to_second).addcmul_(first, sin, value=direction)
    targets[2].copy_(sources[2].view_as(targets[2]))
