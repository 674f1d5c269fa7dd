"""A mixture of experts whose experts run as one grouped matrix product."""

import warnings
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import permute, unpermute
from megatron.core.transformer.moe.shared_experts import SharedExpertMLP
from torch import Tensor

from .mlp import GatedMLP, SwiGLU

_ALIGNMENT = 16
"""The bytes that torch's grouped product wants every row of its factors to be a multiple of."""


class MixtureOfExperts(MoELayer):
    """megatron-core's layer. Its dispatcher waits for the device once, to learn how many tokens go to which rank."""

    def forward(self, hidden_states: Tensor, **kwargs: Any) -> Any:
        if self.ep_group.size() > 1 or self.tp_group.size() > 1:
            return super().forward(hidden_states, **kwargs)
        # No token leaves this rank, so the counts can stay on the device.
        probs, routing_map = self.route(hidden_states)
        tokens = hidden_states.flatten(0, 1)
        count = len(tokens) * self.config.moe_router_topk
        by_expert, probs, order, *_ = permute(tokens, routing_map, probs, num_out_tokens=count)
        output, _ = self.experts(by_expert, routing_map.sum(0), probs)
        output = unpermute(output, order, tokens.shape).view_as(hidden_states)
        return output + self.shared_experts(hidden_states) if self.use_shared_expert else output, None


class SharedExpert(SharedExpertMLP, GatedMLP):
    """megatron-core's shared expert and its gate, around our MLP."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # It calls MLP in an old way.
            super().__init__(*args, **kwargs)


class GroupedExperts(torch.nn.Module):
    """A rank's experts. Each of the two weights holds theirs one below the other."""

    def __init__(
        self, count: int, config: TransformerConfig, pg_collection: ProcessGroupCollection, **unused: Any
    ) -> None:
        super().__init__()
        width, inner = config.hidden_size, config.moe_ffn_hidden_size
        common = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": True}
        common |= {"is_expert": True, "tp_group": pg_collection.expt_tp, "pg_collection": pg_collection}
        self.linear_fc1 = _GroupedColumnLinear(width, count * 2 * inner, **common)
        self.linear_fc2 = _GroupedRowLinear(inner, count * width, input_is_parallel=True, **common)
        self.swiglu = SwiGLU()

    def forward(self, tokens: Tensor, tokens_per_expert: Tensor, probs: Tensor) -> tuple[Tensor, None]:
        """`tokens`, [rows, hidden], are sorted by expert, and `probs`, [rows], are their routing weights."""
        ends = tokens_per_expert.cumsum(0, dtype=torch.int32).to(tokens.device, non_blocking=True)
        return self.linear_fc2(self.swiglu(self.linear_fc1(tokens, ends), probs.unsqueeze(1)), ends), None


class _Grouped:
    weight: Tensor

    def forward(self, rows: Tensor, ends: Tensor) -> Tensor:
        """Multiplies each expert's rows, which stop at its entry in `ends`, by its weight."""
        weights = self.weight.unflatten(0, (len(ends), -1))
        if not len(rows):  # The weights still need a gradient, of zero.
            return F.linear(rows, weights[0])
        if weights.requires_grad:  # On some GPUs, torch leaves the gradient of an expert without rows unwritten.
            idle = ends.diff(prepend=ends.new_zeros(1)) == 0
            weights.register_hook(lambda grad: grad.masked_fill(idle[:, None, None], 0))
        outputs, multiple = weights.size(1), _ALIGNMENT // rows.element_size()
        more_outputs, more_inputs = (-size % multiple for size in weights.shape[1:])
        if not more_outputs and not more_inputs:
            return F.grouped_mm(rows, weights.mT, offs=ends)
        rows, weights = F.pad(rows, (0, more_inputs)), F.pad(weights, (0, more_inputs, 0, more_outputs))
        return F.grouped_mm(rows, weights.mT, offs=ends)[:, :outputs].contiguous()


class _GroupedColumnLinear(_Grouped, ColumnParallelLinear):
    pass


class _GroupedRowLinear(_Grouped, RowParallelLinear):
    pass
