"""The language models from Qwen2 to Qwen3-MoE, and those inside Qwen2.5-VL and Qwen3-VL."""

from typing import ClassVar

from ...errors import require
from ...huggingface.weight_map import WeightMap
from ...lazy import PreTrainedConfig, transformers
from ...sublayers.attention import Attention
from .. import plain_experts
from ..base.language import LanguageFamily
from ..base.language_settings import LanguageSettings


class QwenWindows(LanguageFamily):
    """A model whose dense form may have a sliding window in any of its blocks."""

    keys = frozenset({"window_attn_skip_freq"})

    def config_values(self) -> dict[str, object]:
        is_windowed = self.has_windows and self.settings.sliding_window
        return super().config_values() | (self.window_values() | {"use_sliding_window": True} if is_windowed else {})


class Qwen2(QwenWindows):
    """Qwen2 and Qwen2.5: Llama with biases on queries, keys and values."""

    name = "qwen2"
    model_types: ClassVar[tuple[str, ...]] = ("qwen2", plain_experts.MODEL_TYPE)
    exports = True

    def mixer(self, block: int) -> Attention:
        return Attention(self.settings, qkv_bias=True, window=self.window(block))

    @classmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, object]:
        return super().read(config) | (
            plain_experts.read(config) if config.model_type == plain_experts.MODEL_TYPE else {}
        )

    def config_values(self) -> dict[str, object]:
        experts = plain_experts.config_values(self.settings, qkv_bias=True) if self.settings.num_experts else {}
        return super().config_values() | experts

    @property
    def weight_map(self) -> WeightMap:
        plain = super().weight_map
        return plain_experts.with_shared_experts(plain, self.settings) if self.settings.num_experts else plain


class QwenExperts(LanguageFamily):
    """A model that always has experts, of a width of their own."""

    exports = True

    @classmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, object]:
        # Whether the chosen experts' weights sum to 1. Only some of the classes heed `norm_topk_prob`.
        normalizes = "moe_router_pre_softmax" not in cls.keys or config.norm_topk_prob
        if normalizes and config.num_experts_per_tok == 1:
            # The one expert's weight would be 1, and the router would never learn.
            require("num_experts_per_tok", 1, ["2 or more, with normalised weights"])
        values = {
            "num_experts": config.num_experts,
            "moe_router_topk": config.num_experts_per_tok,
            "moe_ffn_hidden_size": config.moe_intermediate_size,
            "moe_router_pre_softmax": not normalizes,
        }
        if "moe_layer_freq" in cls.keys:
            sparse = tuple(
                int(index not in config.mlp_only_layers and (index + 1) % config.decoder_sparse_step == 0)
                for index in range(config.num_hidden_layers)
            )
            values["moe_layer_freq"] = 1 if all(sparse) else sparse
        return super().read(config) | values

    def check(self) -> None:
        super().check()
        if not self.settings.num_experts:
            raise ValueError(f"architecture {self.name} needs num_experts")
        if self.settings.moe_router_topk == 1 and not self.settings.moe_router_pre_softmax:
            way_out = ", or set moe_router_pre_softmax" if "moe_router_pre_softmax" in self.keys else ""
            raise ValueError(f"with moe_router_topk 1, {self.name}'s router would never learn. Raise it{way_out}")


def expert_config(settings: LanguageSettings) -> dict[str, object]:
    """Returns the experts' keys in transformers' configs."""
    return {
        "num_experts": settings.num_experts,
        "num_experts_per_tok": settings.moe_router_topk,
        "moe_intermediate_size": settings.expert_size,
    }


class Qwen3(QwenWindows):
    """Llama with a norm on each query and key head. With experts, it exports as Qwen3-MoE."""

    name = "qwen3"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3",)
    exports = True

    def mixer(self, block: int) -> Attention:
        return Attention(self.settings, qk_norm=True, window=self.window(block))

    def config_values(self) -> dict[str, object]:
        settings = self.settings
        if not settings.num_experts:
            return super().config_values() | {"model_type": "qwen3"}
        return super().config_values() | {
            "model_type": "qwen3_moe",
            **expert_config(settings),
            "norm_topk_prob": settings.normalizes_routing,
            "mlp_only_layers": [index for index in range(settings.num_layers) if not settings.has_experts(index)],
        }


class Qwen3Moe(QwenExperts, Qwen3):
    name = "qwen3_moe"
    model_types: ClassVar[tuple[str, ...]] = ("qwen3_moe",)
    keys = frozenset({"moe_ffn_hidden_size", "moe_layer_freq", "moe_router_pre_softmax"})


class MultimodalText(LanguageFamily):
    """The text model of a multimodal class, with M-RoPE. Its `model_types` are its own config's, then the whole's.

    On text the three axes of M-RoPE agree, which makes it RoPE. So alone, or beside another encoder, Qwen2.5-VL's and
    Qwen3-VL's export as Qwen2, Qwen3 and Qwen3-MoE. transformers has no class that generates with them as they are.
    """

    for_experts: ClassVar[str | None] = None
    """In a family that has no experts, the one to use instead."""

    @classmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, object]:
        sections = config.rope_parameters.get("mrope_section", cls.mrope_section)
        return super().read(config) | {"mrope_section": tuple(sections)}

    def check(self) -> None:
        super().check()
        sections, count = self.settings.mrope_section, self.settings.rotary_size // 2
        if sections and not self.mrope_interleaved and sum(sections) != count:
            raise ValueError(f"mrope_section adds up to {sum(sections)}, but each head has {count} frequencies")
        if self.for_experts and self.settings.num_experts:
            raise ValueError(f"architecture {self.name} has no experts. Remove num_experts, or use {self.for_experts}")

    def text_config(self, **more: object) -> PreTrainedConfig:
        own = {"model_type": self.model_types[0], "rope_parameters": self.rope_parameters() | self.mrope_parameters()}
        return transformers.AutoConfig.for_model(**more | self.config_values() | own)

    def mrope_parameters(self) -> dict[str, object]:
        interleaved = {"mrope_interleaved": True} if self.mrope_interleaved else {}
        return {"mrope_section": list(self.settings.mrope_sections or ()), **interleaved}


class Qwen25VL(MultimodalText, Qwen2):
    name = "qwen2_5_vl"
    model_types = ("qwen2_5_vl_text", "qwen2_5_vl")
    keys = frozenset({"mrope_section"})
    mrope_section = (16, 24, 24)
    for_experts = "qwen3_vl_moe"

    def check(self) -> None:
        super().check()
        settings = self.settings
        if settings.head_size * settings.num_attention_heads != settings.hidden_size:
            raise ValueError(f"{self.name}'s kv_channels is hidden_size / num_attention_heads. Remove it")

    def config_values(self) -> dict[str, object]:
        return super().config_values() | {"model_type": "qwen2"}


class Qwen3VL(MultimodalText, Qwen3):
    name = "qwen3_vl"
    model_types = ("qwen3_vl_text", "qwen3_vl")
    keys = frozenset({"mrope_section"})
    mrope_section = (24, 20, 20)
    mrope_interleaved = True
    for_experts = "qwen3_vl_moe"


class Qwen3VLMoe(MultimodalText, Qwen3Moe):
    name = "qwen3_vl_moe"
    model_types = ("qwen3_vl_moe_text", "qwen3_vl_moe")
    keys = frozenset({"mrope_section", "moe_ffn_hidden_size", "moe_layer_freq"})
    mrope_section = (24, 20, 20)
    mrope_interleaved = True
