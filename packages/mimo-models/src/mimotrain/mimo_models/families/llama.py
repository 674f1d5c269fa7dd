"""Llama, which SmolLM2 and Vicuna are too, and Mistral, which reads Mixtral. Experts export as that if they fit."""

from dataclasses import replace
from typing import ClassVar

from ..errors import require
from ..huggingface.weight_map import WeightMap
from ..lazy import PreTrainedConfig
from . import plain_experts
from .base.language import LanguageFamily

_MIXTRAL_NAMES = {
    "mlp.gate.": "block_sparse_moe.gate.",
    "mlp.experts.*.gate_proj": "block_sparse_moe.experts.*.w1",
    "mlp.experts.*.down_proj": "block_sparse_moe.experts.*.w2",
    "mlp.experts.*.up_proj": "block_sparse_moe.experts.*.w3",
}


class Llama(LanguageFamily):
    name = "llama"
    model_types: ClassVar[tuple[str, ...]] = ("llama",)
    exports = True

    @classmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, object]:
        values = super().read(config)
        if config.model_type == "llama":  # Some configs have a window, which that class never reads.
            del values["sliding_window"]
        return values

    @property
    def weight_map(self) -> WeightMap:
        if self.settings.num_experts and self.settings.moe_router_topk == 1:
            return plain_experts.with_shared_experts(super().weight_map, self.settings)
        return super().weight_map

    def config_values(self) -> dict[str, object]:
        settings = self.settings
        if not settings.num_experts:
            return super().config_values()
        if settings.moe_router_topk == 1:
            return super().config_values() | plain_experts.config_values(settings, qkv_bias=False)
        return super().config_values() | {
            "model_type": "mixtral",
            "num_local_experts": settings.num_experts,
            "num_experts_per_tok": settings.moe_router_topk,
            "sliding_window": settings.sliding_window,
        }


class Mistral(Llama):
    name = "mistral"
    model_types = ("mistral", "mixtral")

    @property
    def has_windows(self) -> bool:
        return not (self.settings.num_experts and self.settings.moe_router_topk == 1)

    @classmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, object]:
        if config.model_type != "mixtral":
            return super().read(config)
        require("router_jitter_noise", config.router_jitter_noise, [0])
        if config.num_experts_per_tok == 1:  # The one expert's weight would be 1, and the router would never learn.
            require("num_experts_per_tok", 1, ["2 or more"])
        experts = {"num_experts": config.num_local_experts, "moe_router_topk": config.num_experts_per_tok}
        return super().read(config) | experts

    @property
    def weight_map(self) -> WeightMap:
        return replace(super().weight_map, renames=_MIXTRAL_NAMES)

    def config_values(self) -> dict[str, object]:
        return super().config_values() | {"sliding_window": self.settings.sliding_window}
