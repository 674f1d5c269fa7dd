"""Chooses each token's experts."""

from dataclasses import dataclass
from typing import TYPE_CHECKING

import torch
from megatron.core.transformer.moe.moe_utils import topk_routing_with_score_function
from megatron.core.transformer.moe.router import TopKRouter
from torch import Tensor

from ...layers.tiling.tiles import Tiled, each, tensors_of
from .losses import Row, RowShare, attached, router_losses

if TYPE_CHECKING:
    from . import Experts


@dataclass(frozen=True)
class StepNotes:
    """What a rank's routers note of one training step. Summed over the ranks, each token counts once."""

    losses: dict[str, list[Tensor]]
    """By its name in the logs, the parts of each loss: a sum over tokens, without the coefficient, and their count."""
    load: Tensor | None
    """[blocks, experts], the real tokens that each expert got, if the biases follow that."""


class Router(TopKRouter):
    """megatron-core's weight and product, with a choice and losses that know a row's samples and work on tiles."""

    row: Row
    """That of the running pass."""
    notes: StepNotes | None = None
    """Set for a row's first forward pass in training, and so not while it is recomputed."""

    def __init__(self, experts: "Experts", **more: object) -> None:
        super().__init__(**more)
        self.settings = experts.settings
        if experts.sigmoid:
            # Not by megatron-core's own switch. With that, it would move the bias before a step is known to be sound.
            del self.expert_bias
            self.register_buffer("expert_bias", torch.zeros(self.num_experts, dtype=torch.float32))

    @property
    def block(self) -> int:
        return (self.layer_number - 1) // 2

    def routing(self, logits: Tensor, **unused: object) -> tuple[Tensor, Tensor]:
        """Returns what `choose` does, as the two [tokens, experts] that megatron-core's dispatcher takes."""
        logits = logits.flatten(0, 1)
        probs, chosen = (tensors_of(each)[0] for each in self.choose(logits))
        nothing = torch.zeros_like(logits)
        return nothing.scatter(1, chosen, probs), nothing.bool().scatter_(1, chosen, True)

    def choose(self, logits: Tiled) -> tuple[Tiled, Tiled]:
        """Returns each token's weights and its experts, both [tokens, choices]. The weights carry the losses."""
        probs, chosen = each(self._top_k, logits)
        if not self.training:
            return probs, chosen
        share = RowShare(self.row, self.config, self.tp_cp_group, self.cp_group, tensors_of(logits)[0].device)
        notes = self.notes if share.is_first_copy else None
        for loss in router_losses(self.settings, self.score_function, logits, share):
            probs = each(attached, probs, loss.total, self.config.numerics.weight_gradients)
            if notes:
                notes.losses.setdefault(loss.name, []).extend(loss.logged())
        if notes and notes.load is not None:
            for experts, is_real in zip(tensors_of(chosen), tensors_of(share.is_real), strict=True):
                notes.load[self.block].index_add_(0, experts.flatten(), is_real.expand_as(experts).flatten().long())
        return probs, chosen

    @torch.enable_grad()  # Without it, megatron-core leaves the choices unsorted, and a recomputed pass would differ.
    def _top_k(self, logits: Tensor) -> tuple[Tensor, ...]:
        return topk_routing_with_score_function(
            logits,
            self.topk,
            self.config.moe_router_pre_softmax,
            scaling_factor=self.settings.moe_router_topk_scaling_factor,
            score_function=self.score_function,
            dense_output=True,
            precomputed_indices=None if self.expert_bias is None else self._biased_choice(logits.detach()),
        )

    def _biased_choice(self, logits: Tensor) -> Tensor:
        """A group scores by its best two, as in transformers. megatron-core would take topk / group_topk of them."""
        scores, groups = logits.sigmoid() + self.expert_bias, self.settings.moe_router_num_groups
        if (kept := self.settings.chosen_groups) < groups:
            by_group = scores.unflatten(1, (groups, -1))
            best = by_group.topk(2).values.sum(2).topk(kept, sorted=False).indices
            is_out = torch.ones_like(by_group[..., 0], dtype=torch.bool).scatter_(1, best, False)
            scores = by_group.masked_fill(is_out.unsqueeze(2), -torch.inf).flatten(1)
        return scores.topk(self.topk).indices
