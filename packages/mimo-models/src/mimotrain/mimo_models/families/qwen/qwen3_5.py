"""The text models of Qwen3.5 and its successors: three blocks of four have a gated delta net in place of attention."""

from dataclasses import replace
from typing import Any

from ...huggingface.weight_map import WeightMap, weights
from ..base.family import require
from ..base.language import DeltaNetSizes
from .experts import QwenExperts, expert_config, refuse_experts
from .qwen_vl import MultimodalText

_DELTA_NET = {
    "qkv": "in_proj_qkv",
    "gate": "in_proj_z",
    "beta": "in_proj_b",
    "decay": "in_proj_a",
    "conv": "conv1d",
    "output_norm": "norm",
    "output": "out_proj",
}


class _Hybrid(MultimodalText):
    keys = frozenset({"mrope_section", "rotary_percent", "linear_attention_freq", *DeltaNetSizes._fields})
    qk_norm = True
    zero_centered_norms = True
    attention_output_gate = True
    rotary_percent = 0.25
    mrope_section = (11, 11, 10)
    mrope_interleaved = True
    linear_attention_freq = 4

    @classmethod
    def read(cls, config: Any) -> dict[str, Any]:
        for kind in config.layer_types:
            require("layer_types", kind, ["linear_attention", "full_attention"])
        linear = tuple(int(kind == "linear_attention") for kind in config.layer_types)
        period = (*linear, 0).index(0) + 1
        regular = all(each == bool((index + 1) % period) for index, each in enumerate(linear))
        return super().read(config) | {
            "rotary_percent": config.rope_parameters.get("partial_rotary_factor", 1.0),
            "linear_attention_freq": period if regular else linear,
            **{key: getattr(config, key) for key in DeltaNetSizes._fields},
        }

    def check(self) -> None:
        super().check()
        key_heads, value_heads, *_ = self.settings.delta_net
        if value_heads % key_heads:
            raise ValueError(
                f"linear_num_value_heads {value_heads} is not a multiple of linear_num_key_heads {key_heads}"
            )

    def config_values(self) -> dict[str, Any]:
        settings, values = self.settings, super().config_values()
        rotated = {"partial_rotary_factor": settings.derived["rotary_percent"]}
        values["rope_parameters"] |= self.mrope_parameters() | rotated
        kinds = ["linear_attention" if block.linear_attention else "full_attention" for block in settings.blocks]
        return values | rotated | {"layer_types": kinds, **settings.delta_net._asdict()}

    @property
    def weight_map(self) -> WeightMap:
        usual = super().weight_map
        modules = {f"linear_attention.{ours}": f"linear_attn.{theirs}" for ours, theirs in _DELTA_NET.items()}
        vectors = {f"layers.*.linear_attention.{key}": f"layers.*.linear_attn.{key}" for key in ("A_log", "dt_bias")}
        return replace(
            usual,
            keys={**usual.keys, **weights(modules, blocks="layers"), **vectors},
            untrained={"mtp.*": "multi-token prediction"},
        )


class Qwen35(_Hybrid):
    name = "qwen3_5"
    model_types = ("qwen3_5_text", "qwen3_5")

    def check(self) -> None:
        super().check()
        refuse_experts(self.settings, "qwen3_5_moe")


class Qwen35Moe(QwenExperts, _Hybrid):
    name = "qwen3_5_moe"
    model_types = ("qwen3_5_moe_text", "qwen3_5_moe")
    keys = _Hybrid.keys | {"moe_ffn_hidden_size", "moe_shared_expert_intermediate_size"}
    shared_expert = True

    @classmethod
    def read(cls, config: Any) -> dict[str, Any]:
        return super().read(config) | {"moe_shared_expert_intermediate_size": config.shared_expert_intermediate_size}

    def config_values(self) -> dict[str, Any]:
        values = super().config_values() | expert_config(self.settings)
        del values["intermediate_size"]
        return values | {"shared_expert_intermediate_size": self.settings.shared_expert_size}
