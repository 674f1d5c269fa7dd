"""DeepSeek-V3, which Kimi K2 and Moonlight are too: latent attention, and experts that a sigmoid and a bias choose."""

import math
from dataclasses import replace

from ..errors import require
from ..huggingface.files import MODEL_TYPE_ALIASES
from ..huggingface.weight_map import WeightMap
from ..lazy import PreTrainedConfig
from ..sublayers.experts import Experts
from ..sublayers.latent_attention import LATENT_KEYS, LatentAttention
from ..sublayers.mlp import MLP
from .base.language import LanguageFamily

MODEL_TYPE_ALIASES["kimi_k2"] = "deepseek_v3"

_ATTENTION = {
    "q_lora_rank": "q_lora_rank",
    "kv_lora_rank": "kv_lora_rank",
    "qk_head_dim": "qk_nope_head_dim",
    "qk_pos_emb_head_dim": "qk_rope_head_dim",
    "v_head_dim": "v_head_dim",
    "rotary_interleaved": "rope_interleave",
}
_EXPERTS = {
    "num_experts": "n_routed_experts",
    "moe_router_topk": "num_experts_per_tok",
    "moe_ffn_hidden_size": "moe_intermediate_size",
    "moe_router_num_groups": "n_group",
    "moe_router_group_topk": "topk_group",
    "moe_router_topk_scaling_factor": "routed_scaling_factor",
}
"""Our keys, with transformers' names for them."""
_FIXED = {"scoring_func": "sigmoid", "topk_method": "noaux_tc", "moe_layer_freq": 1}
"""The published code and the servers read these. transformers' class takes them for granted."""


class DeepseekV3(LanguageFamily):
    name = "deepseek_v3"
    model_types = ("deepseek_v3",)
    exports = True
    keys = LATENT_KEYS | {
        *_EXPERTS.keys() - {"num_experts", "moe_router_topk"},
        *("moe_layer_freq", "moe_shared_expert_intermediate_size", "moe_router_bias_update_rate"),
    }

    def mixer(self, block: int) -> LatentAttention:
        # Beside its factor on the rotated channels, YaRN may sharpen all of them.
        yarn = self.settings.rope_scaling
        factor = 1 + 0.1 * yarn.mscale_all_dim * math.log(yarn.factor) if yarn and yarn.mscale_all_dim else 1
        return LatentAttention(self.settings, sharpness=factor**2)

    def mlp(self, block: int) -> Experts | MLP:
        if not self.settings.has_experts(block):
            return MLP(self.settings)
        return Experts(self.settings, sigmoid=True, shared_gate=False, renames={"shared_expert": "shared_experts"})

    @property
    def _dense_blocks(self) -> int:
        return sum(not self.settings.has_experts(block) for block in range(self.settings.num_layers))

    @classmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, object]:
        require("num_key_value_heads", config.num_key_value_heads, [config.num_attention_heads])
        require("num_nextn_predict_layers", config.num_mtp_layers, [0, 1])
        if (rope := config.rope_parameters)["rope_type"] not in ("default", "yarn"):
            require("mscale_all_dim", rope.get("mscale_all_dim"), [None])
        values = super().read(config) | {ours: getattr(config, theirs) for ours, theirs in _ATTENTION.items()}
        del values["kv_channels"]
        values["rotary_interleaved"] = bool(config.rope_interleave)
        dense, layers = config.first_k_dense_replace, config.num_hidden_layers
        if dense >= layers:
            return values
        for key, value in _FIXED.items():
            require(key, getattr(config, key, value), [value])
        # A single expert's normalised weight would be constant, and the router would never learn.
        require("norm_topk_prob", bool(config.norm_topk_prob), [config.num_experts_per_tok > 1])
        if not config.n_shared_experts:
            require("n_shared_experts", config.n_shared_experts, ["1 or more"])
        return values | {
            **{ours: getattr(config, theirs) for ours, theirs in _EXPERTS.items()},
            "moe_layer_freq": (0,) * dense + (1,) * (layers - dense) if dense else 1,
            "moe_shared_expert_intermediate_size": config.n_shared_experts * config.moe_intermediate_size,
        }

    def check(self) -> None:
        super().check()
        settings = self.settings
        if settings.kv_channels or settings.kv_heads != settings.num_attention_heads:
            raise ValueError(
                f"kv_channels and num_query_groups do nothing for architecture {self.name}. Its heads' sizes are "
                "qk_head_dim, qk_pos_emb_head_dim and v_head_dim"
            )
        if not settings.num_experts:
            for key in ("moe_ffn_hidden_size", "moe_shared_expert_intermediate_size", "moe_layer_freq"):
                if getattr(settings, key) != type(settings).model_fields[key].default:
                    raise ValueError(f"{key} does nothing without num_experts")
        elif any(map(settings.has_experts, range(self._dense_blocks))):
            raise ValueError(f"{self.name}'s dense blocks come first. Give moe_layer_freq as a list like [0, 1, 1]")
        elif (shared := settings.shared_expert_size) and shared % settings.expert_size:
            raise ValueError(
                f"{self.name}'s shared experts are as wide as the others, so moe_shared_expert_intermediate_size "
                f"{shared} must be a multiple of {settings.expert_size}"
            )

    def config_values(self) -> dict[str, object]:
        settings = self.settings
        ours = dict(settings) | settings.derived
        names = _ATTENTION | _EXPERTS if settings.num_experts else _ATTENTION
        return super().config_values() | {
            **{theirs: ours[key] for key, theirs in names.items()},
            **_FIXED,
            "head_dim": settings.qk_pos_emb_head_dim,
            "first_k_dense_replace": self._dense_blocks,
            "n_shared_experts": (settings.shared_expert_size or 0) // settings.expert_size,
            "norm_topk_prob": settings.normalizes_routing,
            "num_nextn_predict_layers": 0,
        }

    @property
    def weight_map(self) -> WeightMap:
        return replace(
            super().weight_map,
            untrained={f"model.layers.{self.settings.num_layers}.*": "multi-token prediction"},
            untrained_config=("num_nextn_predict_layers", "num_mtp_layers"),
        )
