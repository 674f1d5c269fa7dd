"""A router's own losses. Each is a sum over tokens, which the step divides by its targets as it does the main loss."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
from megatron.core.transformer.moe.moe_utils import compute_routing_scores_for_aux_loss, switch_load_balancing_loss_func
from torch import Tensor

from ...layers.attention.context_parallel import own_part
from ...layers.attention.packing import bounds_on
from ...layers.main_grad import WeightGradients
from ...layers.numerics import LayerConfig
from ...layers.tiling.tiles import Tiled, each, tensors_of

if TYPE_CHECKING:
    from . import ExpertSettings


class Row(NamedTuple):
    bounds: tuple[int, ...]
    """Its `cu_seqlens`."""
    real_tokens: int
    """Any tokens after these are padding."""


@dataclass(frozen=True)
class RowShare:
    """The tokens of a row that this rank routes."""

    row: Row
    config: LayerConfig
    tp_cp: dist.ProcessGroup
    cp: dist.ProcessGroup
    device: torch.device

    @property
    def is_first_copy(self) -> bool:
        """Without megatron-core's sequence parallelism, all tensor-parallel ranks route the same tokens."""
        return self.config.sequence_parallel or self.config.tiling.slices.own.start == 0

    @cached_property
    def is_real(self) -> Tiled:
        """[tokens, 1], false for padding."""
        return self.config.tiling.cut((self._places < self.row.real_tokens).unsqueeze(1))

    @cached_property
    def samples(self) -> Tiled:
        """[tokens], each one's segment of the row."""
        ends = bounds_on(self.row.bounds, self.device)[1:]
        return self.config.tiling.cut(torch.bucketize(self._places, ends, right=True))

    def in_whole_row(self, counts: Tiled) -> Tensor:
        """Adds up integers over the row's tiles."""
        total = torch.stack(tensors_of(counts)).sum(0)
        if (group := self.tp_cp if self.config.sequence_parallel else self.cp).size() > 1:
            dist.all_reduce(total, group=group)
        return total

    @cached_property
    def _places(self) -> Tensor:
        tiling = self.config.tiling
        places = own_part(torch.arange(self.row.bounds[-1], device=self.device), tiling.blocks)
        return places.chunk(tiling.slices.size)[tiling.slices.own.start] if self.config.sequence_parallel else places


class Loss(NamedTuple):
    name: str
    """In the logs."""
    coefficient: float
    total: Tiled
    """Each tile's sum, times the coefficient."""
    counted: Tiled
    """[tokens, 1], true for the tokens in that sum."""

    def logged(self) -> Iterator[Tensor]:
        for total, counted in zip(tensors_of(self.total), tensors_of(self.counted), strict=True):
            yield torch.stack([total.detach().double() / self.coefficient, counted.sum(dtype=torch.float64)])


def router_losses(settings: "ExpertSettings", score_function: str, logits: Tiled, share: RowShare) -> Iterator[Loss]:
    """Yields the losses that have a coefficient. `logits` are [tokens, experts]."""
    if coefficient := settings.moe_aux_loss_coeff:
        # The choices that count here are made without any bias or groups.
        chosen, scores = each(compute_routing_scores_for_aux_loss, logits, settings.moe_router_topk, score_function)
        if settings.moe_router_load_balancing_type == "seq_aux_loss":
            total, counted = _by_sample(chosen, scores, share, coefficient), share.is_real
        else:
            total = _by_row(chosen, scores, share, coefficient)
            counted = each(lambda tile: torch.ones_like(tile[:, :1]), chosen)
        yield Loss("load_balancing_loss", coefficient, total, counted)
    if weight := settings.moe_z_loss_coeff:
        yield Loss("router_z_loss", weight, each(_z_loss, logits, share.is_real, weight), share.is_real)


def _by_row(chosen: Tiled, scores: Tiled, share: RowShare, coefficient: float) -> Tiled:
    counts, tokens = share.in_whole_row(each(torch.sum, chosen, 0)), share.row.bounds[-1]
    sizes = tokens, share.config.moe_router_topk, len(counts)
    return each(lambda tile: tokens * switch_load_balancing_loss_func(tile, counts, *sizes, coefficient), scores)


def _by_sample(chosen: Tiled, scores: Tiled, share: RowShare, coefficient: float) -> Tiled:
    """Weighs each token's scores by the load in its own sample. megatron-core's form needs samples of one length."""

    def count(chosen: Tensor, samples: Tensor, is_real: Tensor) -> Tensor:
        counts = samples.new_zeros(len(share.row.bounds) - 1, chosen.size(1))
        return counts.index_add_(0, samples, (chosen & is_real).long())

    counts = share.in_whole_row(each(count, chosen, share.samples, share.is_real))
    load = counts * counts.size(1) / counts.sum(1, keepdim=True).clamp(min=1)  # 1 for all, if it is even.

    def total(scores: Tensor, samples: Tensor, is_real: Tensor) -> Tensor:
        return coefficient * (scores * (load.index_select(0, samples) * is_real)).sum()

    return each(total, scores, share.samples, share.is_real)


def _z_loss(logits: Tensor, is_real: Tensor, coefficient: float) -> Tensor:
    return coefficient * (logits.logsumexp(1, keepdim=True).square() * is_real).sum()


def attached(probs: Tensor, loss: Tensor, sums: WeightGradients) -> Tensor:
    """Makes the backward pass of `probs` also that of `loss`."""
    return _AddLoss.apply(probs, loss, sums)


class _AddLoss(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, probs: Tensor, loss: Tensor, sums: WeightGradients) -> Tensor:
        ctx.sums = sums
        return probs

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor, None]:
        return grad, grad.new_full((), 0.0 if ctx.sums.is_padding else 1.0), None
