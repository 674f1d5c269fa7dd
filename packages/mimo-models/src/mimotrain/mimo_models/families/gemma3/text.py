"""Gemma 3's text model. Most of its blocks have a sliding window, and a rotary embedding of their own."""

from ...errors import require
from ...lazy import PreTrainedConfig
from ...sublayers.attention import Attention
from ..base.language import LanguageFamily
from ..base.rope_scaling import Rotary


class Gemma3(LanguageFamily):
    name = "gemma3"
    model_types = ("gemma3_text", "gemma3")
    keys = frozenset({"window_attn_skip_freq", "rotary_base_local", "query_pre_attn_scalar"})
    norm, post_norms = "zero_centered_rms", True
    activation, activation_key = "gelu_pytorch_tanh", "hidden_activation"
    sliding_window, window_attn_skip_freq = 1024, 6
    sees_ahead_in = ("gemma3",)

    def mixer(self, block: int) -> Attention:
        scale = (self.settings.query_pre_attn_scalar or self.settings.head_size) ** -0.5
        return Attention(self.settings, qk_norm=True, window=self.window(block), scale=scale)

    def rotary(self, block: int) -> Rotary:
        return self._rotaries["sliding_attention" if self.window(block) else "full_attention"]

    @property
    def _rotaries(self) -> dict[str, Rotary]:
        local = Rotary(self.settings.rotary_size, self.settings.rotary_base_local)
        return {"full_attention": super().rotary(0), "sliding_attention": local}

    @property
    def embedding_scale(self) -> float:
        return self.settings.hidden_size**0.5

    @classmethod
    def read(cls, config: PreTrainedConfig) -> dict[str, object]:
        for key in ("final_logit_softcapping", "attn_logit_softcapping"):
            require(key, getattr(config, key), [None])
        require("use_bidirectional_attention", bool(config.use_bidirectional_attention), [False])
        local = config.rope_parameters["sliding_attention"]
        require("rope_parameters.sliding_attention.rope_type", local["rope_type"], ["default"])
        own = {"rotary_base_local": local["rope_theta"], "query_pre_attn_scalar": config.query_pre_attn_scalar}
        return super().read(config) | own

    def check(self) -> None:
        settings = self.settings
        if settings.num_experts:
            raise ValueError(f"architecture {self.name} has no experts. Remove num_experts")
        if settings.hidden_size % settings.num_attention_heads:  # Or transformers would refuse the export.
            raise ValueError(f"{self.name}'s hidden_size must be a multiple of num_attention_heads")
        super().check()

    def rope_parameters(self) -> dict[str, object]:
        return {kind: rotary.parameters() for kind, rotary in self._rotaries.items()}

    def config_values(self) -> dict[str, object]:
        scalar = {"query_pre_attn_scalar": self.settings.derived["query_pre_attn_scalar"]}
        return super().config_values() | self.window_values() | scalar
