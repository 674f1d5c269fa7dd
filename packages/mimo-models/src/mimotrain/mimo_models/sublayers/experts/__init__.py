"""A mixture of experts, in place of a block's MLP."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import ClassVar

from ...lazy import Linears, Tensor, torch
from ...parameters.tensors import Shape, TensorSpecs, nested, unsplit
from ..base import Sublayer
from ..mlp import MLP
from .settings import ExpertSettings

__all__ = ["EXPERT_BIAS", "ExpertSettings", "Experts"]

EXPERT_BIAS = "router.expert_bias"


@dataclass(frozen=True)
class Experts(Sublayer[ExpertSettings]):
    """A router and gated MLPs, beside any expert that every token visits."""

    name = "mlp"
    transformers_names: ClassVar = {
        **MLP.transformers_names,
        "router": "gate",
        "expert_bias": "e_score_correction_bias",
    }
    needs_every_token = True  # The balancing loss counts them.

    sigmoid: bool = False
    """Whether a sigmoid scores each expert, and the choice adds a bias to that. Otherwise a softmax scores them."""
    shared_gate: bool = True
    """Whether a sigmoid gates the output of any shared expert."""

    def tensors(self) -> TensorSpecs:
        settings, expert = self.settings, MLP(self.settings)
        width, count = settings.hidden_size, settings.num_experts or 0
        tensors = {"router.weight": unsplit("router.weight", count, width)}
        for key, tensor in nested(expert.tensors_with_width(settings.expert_size), "experts", "experts.*").items():
            tensors[key] = replace(tensor, experts=count)
        if settings.shared_expert_size:
            if self.shared_gate:
                tensors["shared_experts.gate_weight"] = unsplit("shared_expert_gate.weight", 1, width)
            shared = expert.tensors_with_width(settings.shared_expert_size)
            tensors |= nested(shared, "shared_experts", "shared_expert")
        return tensors

    def buffers(self) -> tuple[str, ...]:
        return (EXPERT_BIAS,) if self.sigmoid else ()

    def initial_weight(self, name: str, shape: Shape) -> Tensor | None:
        return torch.zeros(shape) if name == EXPERT_BIAS else None

    def module(self, linears: Linears, seq_length: int) -> object:
        from .modeling import experts_builder

        return experts_builder(self)

    def megatron_config(self) -> dict[str, object]:
        settings = self.settings
        return {
            **MLP(settings).megatron_config(),
            "num_moe_experts": settings.num_experts,
            "moe_ffn_hidden_size": settings.expert_size,
            "moe_shared_expert_intermediate_size": settings.shared_expert_size,
            "moe_shared_expert_gate": bool(settings.shared_expert_size) and self.shared_gate,
            "moe_router_topk": settings.moe_router_topk,
            "moe_router_pre_softmax": not settings.normalizes_routing,
            "moe_router_dtype": "fp32",
            "moe_router_score_function": "sigmoid" if self.sigmoid else "softmax",
            "moe_router_load_balancing_type": "none",  # The losses are our router's.
            "moe_grouped_gemm": False,
        }

    def split_sizes(self) -> dict[str, int]:
        settings = self.settings
        sizes = {"moe_ffn_hidden_size" if settings.moe_ffn_hidden_size else "ffn_hidden_size": settings.expert_size}
        if settings.shared_expert_size:
            sizes["moe_shared_expert_intermediate_size"] = settings.shared_expert_size
        return sizes

    @cached_property
    def active_weights(self) -> int:
        visited = self.settings.moe_router_topk
        return sum(tensor.size * (visited if tensor.experts else 1) for tensor in self.tensors().values())

    def saved_values(self, tp: int, cp: int, tiled: bool) -> float:
        settings = self.settings
        width, chosen, trained = settings.hidden_size, settings.moe_router_topk, settings.trains_own_weights
        values: float = width + chosen * settings.expert_size * (3 if trained else 2)
        if shared := settings.shared_expert_size:
            values += (width if self.shared_gate else 0) + 2 * shared + self._saved_input(shared)
        routed = chosen * width if trained else 0
        if tiled:
            # The router's input is in fp32, and the weighted sum keeps the experts' outputs.
            values += (2 * width if trained else 0) + routed + chosen * width + 6 * (settings.num_experts or 0)
            return (values + (2 * self._saved_input(width) if shared else 0)) / tp
        # The router keeps its input, and for every expert a score in fp32 and a place in a sorted list in int64.
        values += width + 6 * (settings.num_experts or 0)
        # Each tensor-parallel rank has a slice of every expert, and so gets a copy of every routed token.
        return values / tp + routed
