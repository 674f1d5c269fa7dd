"""Our settings as transformers' configs."""

from typing import Any

import transformers

from ..settings import EncoderSettings, LanguageSettings, TransformerSettings
from .keys import SIZES


def language_config(settings: LanguageSettings, **more: Any) -> Any:
    scaling = settings.rope_scaling.model_dump(exclude_none=True) if settings.rope_scaling else {}
    kind: str = settings.architecture
    if settings.num_experts:
        kind = "mixtral"
        more |= {"num_local_experts": settings.num_experts, "num_experts_per_tok": settings.moe_router_topk}
    if kind in ("mistral", "mixtral"):
        more["sliding_window"] = settings.sliding_window
    if settings.max_position_embeddings:
        more["max_position_embeddings"] = settings.max_position_embeddings
    return transformers.AutoConfig.for_model(
        kind,
        **_sizes(settings),
        num_key_value_heads=settings.kv_heads,
        head_dim=settings.head_size,
        rms_norm_eps=settings.layernorm_epsilon,
        rope_parameters={"rope_type": "default", "rope_theta": settings.rotary_base, **scaling},
        tie_word_embeddings=settings.share_embeddings_and_output_weights,
        **more,
    )


def encoder_config(settings: EncoderSettings) -> Any:
    """It ends at the feature layer, as our encoder does."""
    if settings.type == "whisper":
        return transformers.WhisperConfig(
            d_model=settings.hidden_size,
            encoder_layers=settings.used_layers,
            encoder_attention_heads=settings.num_attention_heads,
            encoder_ffn_dim=settings.ffn_size,
            activation_function=settings.derived["activation"],
            num_mel_bins=settings.num_mel_bins,
            max_source_positions=settings.max_source_positions,
        )
    return transformers.AutoConfig.for_model(
        f"{settings.type}_vision_model",
        **_sizes(settings) | {"num_hidden_layers": settings.used_layers},
        hidden_act=settings.derived["activation"],
        layer_norm_eps=settings.layernorm_epsilon,
        image_size=settings.image_size,
        patch_size=settings.patch_size,
        **({"vision_use_head": False} if settings.type == "siglip" else {}),
    )


def _sizes(settings: TransformerSettings) -> dict[str, int]:
    values = dict(settings) | settings.derived
    return {theirs: values[ours] for ours, theirs in SIZES.items()}
