"""A mixture of experts whose experts run as one grouped matrix product."""

import warnings
from collections.abc import Callable
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer, MoESubmodules
from megatron.core.transformer.moe.moe_utils import permute, unpermute
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from ...layers.block import Branch
from ...layers.grouped_linear import GroupedColumnLinear, GroupedRowLinear, Groups
from ...layers.kernels import Kernels
from ...layers.tiling.tiles import Tiled, Tiles, each
from ..mlp.modeling import FusedMLP, GatedActivation
from . import Experts
from .losses import Row
from .router import Router
from .tiled import through_experts


def experts_builder(experts: Experts) -> Callable[..., MoELayer]:
    shared = partial(SharedExpert, submodules=Kernels().linears)
    parts = MoESubmodules(experts=GroupedExperts, shared_experts=shared, router=partial(Router, experts))
    return partial(MixtureOfExperts, submodules=parts)


class MixtureOfExperts(MoELayer):
    """megatron-core's layer. Its dispatcher waits for the device once, to learn how many tokens go to which rank."""

    def forward(self, hidden_states: Tiled, attention_mask: Tensor, real_tokens: int) -> Branch:
        self.router.row = Row(tuple(attention_mask.tolist()), real_tokens)
        if isinstance(hidden_states, Tiles):
            output = through_experts(self, hidden_states)
            if self.use_shared_expert:
                output = each(torch.add, output, self.shared_experts(hidden_states))
            return output, None
        if self.ep_group.size() > 1 or self.tp_group.size() > 1:
            return super().forward(hidden_states)
        # No token leaves this rank, so the counts can stay on the device.
        probs, routing_map = self.route(hidden_states)
        tokens = hidden_states.flatten(0, 1)
        count = len(tokens) * self.config.moe_router_topk
        by_expert, probs, order, *_ = permute(tokens, routing_map, probs, num_out_tokens=count)
        output, _ = self.experts(by_expert, routing_map.sum(0), probs)
        output = unpermute(output, order, tokens.shape).view_as(hidden_states)
        return output + self.shared_experts(hidden_states) if self.use_shared_expert else output, None


class SharedExpert(SharedExpertMLP, FusedMLP):
    """megatron-core's shared expert and any gate, around our MLP."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # It calls MLP in an old way.
            super().__init__(*args, **kwargs)

    def forward(self, hidden_states: Tiled) -> Tiled:  # type: ignore[override]
        output, _ = FusedMLP.forward(self, hidden_states)
        return output if self.gate_weight is None else each(_gated, output, hidden_states, self.gate_weight)


def _gated(output: Tensor, hidden: Tensor, weight: Tensor) -> Tensor:
    return output * F.linear(hidden, weight).sigmoid()


class GroupedExperts(torch.nn.Module):
    """A rank's experts. Each of the two weights holds theirs one below the other."""

    def __init__(
        self, count: int, config: TransformerConfig, pg_collection: ProcessGroupCollection, **unused: object
    ) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.moe_ffn_hidden_size
        common = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": True}
        common |= {"is_expert": True, "tp_group": pg_collection.expt_tp, "pg_collection": pg_collection}
        self.linear_fc1 = GroupedColumnLinear(width, count * 2 * inner, **common)
        self.linear_fc2 = GroupedRowLinear(inner, count * width, input_is_parallel=True, **common)
        self.gated_activation, self.activation_func = GatedActivation(), config.activation_func

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        """`tokens`, [rows, hidden], are sorted by expert, and `probs`, [rows], are their routing weights."""
        groups = Groups(tokens_per_expert, tokens.device)
        inner = self.gated_activation(self.linear_fc1(tokens, groups), self.activation_func, probs.unsqueeze(1))
        return self.linear_fc2(inner, groups), None
