"""A pretrained model's config as our settings. What we do not implement is refused, never approximated."""

from typing import Any, get_args

from ..settings import Activation, Architecture, EncoderSettings, LanguageSettings, ModelError, RopeScaling
from .files import read_config
from .keys import SIZES

_VISION = {"clip_vision_model": "clip", "siglip_vision_model": "siglip"}


def language_values(source: str) -> dict[str, Any]:
    whole = read_config(source)
    config = whole.text_config if whole.model_type == "llava" else whole
    _require(source, "model_type", config.model_type, get_args(Architecture))
    _require(source, "hidden_act", config.hidden_act, ["silu"])
    for key in ("attention_bias", "mlp_bias", "rope_interleaved"):
        _require(source, key, bool(getattr(config, key, False)), [False])
    _require(source, "quantization_config", getattr(whole, "quantization_config", None), [None])
    rope = dict(config.rope_parameters)
    _require(source, "rope_type", rope["rope_type"], ["default", "linear", "llama3"])
    _require(source, "partial_rotary_factor", rope.get("partial_rotary_factor", 1), [1])
    scaling = RopeScaling(**{k: rope[k] for k in RopeScaling.model_fields if k in rope}) if "factor" in rope else None
    windowed = "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"])
    return {
        **_sizes(config),
        "architecture": config.model_type,
        "num_query_groups": config.num_key_value_heads,
        "kv_channels": getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads,
        "layernorm_epsilon": config.rms_norm_eps,
        "rotary_base": rope["rope_theta"],
        "rope_scaling": scaling if rope["rope_type"] != "default" else None,
        "sliding_window": getattr(config, "sliding_window", None) if windowed else None,
        "max_position_embeddings": config.max_position_embeddings,
        "vocab_size": config.vocab_size,
        "share_embeddings_and_output_weights": whole.tie_word_embeddings or config.tie_word_embeddings,
    }


def encoder_values(source: str) -> dict[str, Any]:
    whole = read_config(source)
    config = whole.vision_config if whole.model_type in ("clip", "siglip", "llava") else whole
    _require(source, "model_type", config.model_type, [*_VISION, "whisper"])
    _require(source, "quantization_config", getattr(whole, "quantization_config", None), [None])
    activation = config.activation_function if config.model_type == "whisper" else config.hidden_act
    _require(source, "activation", activation, get_args(Activation))
    if config.model_type == "whisper":
        return {
            "type": "whisper",
            "num_layers": config.encoder_layers,
            "hidden_size": config.d_model,
            "num_attention_heads": config.encoder_attention_heads,
            "ffn_hidden_size": config.encoder_ffn_dim,
            "activation": activation,
            "layernorm_epsilon": 1e-5,
            "num_mel_bins": config.num_mel_bins,
            "max_source_positions": config.max_source_positions,
        }
    _require(source, "num_channels", config.num_channels, [3])
    values = {
        **_sizes(config),
        "type": _VISION[config.model_type],
        "activation": activation,
        "layernorm_epsilon": config.layer_norm_eps,
        "image_size": config.image_size,
        "patch_size": config.patch_size,
    }
    if whole.model_type == "llava":
        _require(source, "projector_hidden_act", whole.projector_hidden_act, ["gelu"])
        _require(source, "multimodal_projector_bias", whole.multimodal_projector_bias, [True])
        layers = range(1, config.num_hidden_layers + 1)
        _require(source, "vision_feature_layer", whole.vision_feature_layer, [*layers, *(-n for n in layers)])
        strategy, clip = whole.vision_feature_select_strategy, values["type"] == "clip"
        _require(source, "vision_feature_select_strategy", strategy, ["default", "full"] if clip else ["full"])
        values |= {"feature_layer": whole.vision_feature_layer, "keep_class_token": clip and strategy == "full"}
    return values


def check_against_source(name: str, settings: LanguageSettings | EncoderSettings) -> None:
    """Raises unless the settings describe the model that they name as `from_pretrained`."""
    source, key = str(settings.from_pretrained), "model.language" if name == "language" else f"model.encoders.{name}"
    theirs = language_values(source) if isinstance(settings, LanguageSettings) else encoder_values(source)
    ours = dict(settings) | settings.derived
    for field in theirs.keys() - {"feature_layer", "keep_class_token", "max_position_embeddings"}:
        if ours[field] != theirs[field]:
            raise ModelError(f"{key}.{field} is {ours[field]}, but {source} has {theirs[field]}. Give that value.")


def _sizes(config: Any) -> dict[str, int]:
    return {ours: getattr(config, theirs) for ours, theirs in SIZES.items()}


def _require(source: str, option: str, value: Any, implemented: Any) -> None:
    if value not in implemented:
        choices = ", ".join(map(str, implemented))
        raise ModelError(f"{source} has {option} {value!s:.80}, which is not implemented here (only {choices:.80}).")
