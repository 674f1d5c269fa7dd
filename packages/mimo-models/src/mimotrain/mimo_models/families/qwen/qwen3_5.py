"""The text models of Qwen3.5 and its successors: three blocks of four have a gated delta net in place of attention."""

from dataclasses import replace
from typing import ClassVar

from ...errors import require
from ...huggingface.weight_map import WeightMap
from ...lazy import PreTrainedConfig
from ...sublayers.attention import Attention
from ...sublayers.delta_net import DeltaNet, DeltaNetSizes
from .text import MultimodalText, QwenExperts, expert_config


class Qwen35(MultimodalText):
    name = "qwen3_5"
    model_types = ("qwen3_5_text", "qwen3_5")
    for_experts: ClassVar[str | None] = "qwen3_5_moe"
    keys = frozenset({"mrope_section", "rotary_percent", "linear_attention_freq", *DeltaNetSizes._fields})
    norm = "zero_centered_rms"
    rotary_percent = 0.25
    mrope_section = (11, 11, 10)
    mrope_interleaved = True

    def mixer(self, block: int) -> Attention | DeltaNet:
        if self.settings.has_delta_net(block):
            return DeltaNet(self.settings)
        return Attention(self.settings, qk_norm=True, output_gate=True)

    @classmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, object]:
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

    def rope_parameters(self) -> dict[str, object]:
        rotated = {"partial_rotary_factor": self.settings.derived["rotary_percent"]}
        return super().rope_parameters() | self.mrope_parameters() | rotated

    def config_values(self) -> dict[str, object]:
        kinds = ["linear_attention" if isinstance(each.mixer, DeltaNet) else "full_attention" for each in self.blocks]
        own = {"partial_rotary_factor": self.settings.derived["rotary_percent"], "layer_types": kinds}
        return super().config_values() | own | self.settings.delta_net._asdict()

    @property
    def weight_map(self) -> WeightMap:
        return replace(super().weight_map, untrained={"mtp.*": "multi-token prediction"}, untrained_config=("mtp_*",))


class Qwen35Moe(QwenExperts, Qwen35):
    name = "qwen3_5_moe"
    model_types = ("qwen3_5_moe_text", "qwen3_5_moe")
    for_experts = None
    keys = Qwen35.keys | {"moe_ffn_hidden_size", "moe_shared_expert_intermediate_size"}

    @classmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, object]:
        return super().read(config) | {"moe_shared_expert_intermediate_size": config.shared_expert_intermediate_size}

    def config_values(self) -> dict[str, object]:
        values = super().config_values() | expert_config(self.settings)
        del values["intermediate_size"]
        return values | {"shared_expert_intermediate_size": self.settings.shared_expert_size}
