"""A decoder's config.json. Settings hold its text, so that a run describes its model without the folder."""

import json
import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from ..errors import ModelError, UnsupportedOption
from ..huggingface.files import base_of, raw_config, read_config, readable
from ..huggingface.remote_code import AUTO_CLASSES, remote_classes
from ..lazy import PreTrainedConfig, transformers

_SIZES = {
    "num_layers": ("num_hidden_layers", "num_layers", "n_layer", "n_layers"),
    # What an encoder's features must fit is the embedding, which a few models project to their width.
    "hidden_size": ("word_embed_proj_dim", "hidden_size", "n_embd", "d_model"),
    "vocab_size": ("vocab_size", "padded_vocab_size"),
}
_DROPOUTS = {
    "attention_dropout": r"att(n|ention)_(probs_)?p?drop(out)?(_prob|_rate)?",
    "hidden_dropout": r"(resid_|residual_|hidden_)?p?drop(out)?(_prob|_rate)?",
}
_NOISE = r"dropout|pdrop|layerdrop|drop_path|jitter"
_LEFT_OUT = {
    "transformers_version",
    "return_dict",
    "output_attentions",
    "output_hidden_states",
    "gradient_checkpointing",
}
"""These say how a model was once saved or called, and not what it computes."""


def read_settings(source: str) -> dict[str, object]:
    """Returns the settings that a pretrained decoder decides. It runs none of the model's code."""
    config, values = read_config(source), raw_config(base_of(source))
    kind, is_remote = f"model_type {config.model_type}", bool(remote_classes(values))
    text = config.get_text_config()
    if quantised := getattr(config, "quantization_config", None) or getattr(text, "quantization_config", None):
        method = quantised.get("quant_method") if isinstance(quantised, dict) else None
        raise UnsupportedOption(
            f"a quantization_config, and weights that are quantised ({method or 'in some way'}) cannot be trained. "
            "Convert them to bf16, and remove that key from config.json."
        )
    if config.is_encoder_decoder:
        raise UnsupportedOption(f"{kind}, which is an encoder-decoder. Only decoders are trained here.")
    if not (is_remote or type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING):
        raise UnsupportedOption(f"{kind}, for which transformers has no causal language model.")
    sizes = {ours: first_of(text, *theirs) for ours, theirs in _SIZES.items()}
    if lacking := [_SIZES[ours][0] for ours, size in sizes.items() if not size]:
        raise UnsupportedOption(f"{kind}, whose config states no {lacking[0]}.")
    heads = first_of(text, "num_attention_heads", "n_head", "n_heads", "num_heads") or 1
    left_out = _LEFT_OUT | {"_name_or_path" if is_remote else "auto_map"}
    return sizes | {
        "num_attention_heads": heads,
        "kv_channels": first_of(text, "head_dim") or max(1, sizes["hidden_size"] // heads),
        "share_embeddings_and_output_weights": bool(getattr(config, "tie_word_embeddings", is_remote)),
        "transformers_config": json.dumps({key: values[key] for key in sorted(values.keys() - left_out)}),
    }


def first_of(config: PreTrainedConfig, *keys: str) -> int:
    """Returns the first of these sizes that a config states as one number, or else 0."""
    values = config.to_dict()  # Reading an attribute raises if its value differs between the layers.
    found = (values.get(config.attribute_map.get(key, key)) or _derived(config, key) for key in keys)
    return next((size for size in found if isinstance(size, int) and size > 0), 0)


def _derived(config: PreTrainedConfig, key: str) -> object:
    return getattr(config, key, None) if isinstance(getattr(type(config), key, None), property) else None


def load_classes(text: str, source: str) -> tuple[PreTrainedConfig, Any]:
    """Returns the config that `text` spells, and the model's class. Any remote code is in `source`, and is run."""
    auto_map = json.loads(text).get("auto_map", {})
    named = {key: _remote_class(auto_map[key], source) for key in AUTO_CLASSES if key in auto_map}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(text, encoding="utf-8")
        config = named.get("AutoConfig", transformers.AutoConfig).from_pretrained(folder, trust_remote_code=False)
    # A config.json may name kernels on the hub, which are code too. transformers chooses among its own.
    config.name_or_path, config._attn_implementation, config._experts_implementation = "", None, None
    if model_class := named.get("AutoModelForCausalLM"):
        return config, model_class
    model_class = transformers.MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    # As in AutoModelForCausalLM, the class of a multimodal config may hold the text model alone.
    is_text_only = model_class.config_class is config.sub_configs.get("text_config")
    return config.get_text_config() if is_text_only else config, model_class


def _remote_class(name: str, source: str) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    try:
        kind: Any = get_class_from_dynamic_module(name, readable(base_of(source)))
    except Exception as error:  # It is anyone's code.
        raise ModelError(f"{source}'s own class {name} cannot be imported: {error!r:.300}") from error
    kind.register_for_auto_class(  # So that saving it copies its files.
        "AutoConfig" if issubclass(kind, transformers.PreTrainedConfig) else "AutoModelForCausalLM"
    )
    return kind


def set_vocab_size(config: PreTrainedConfig, size: int) -> None:
    """A further table with a row for every token, such as Gemma 4's for each layer, grows with the embedding."""
    for key in [
        key for key, rows in vars(config).items() if key.startswith("vocab_size_") and rows == config.vocab_size
    ]:
        setattr(config, key, size)
    config.vocab_size = size


def dropout_keys(config: PreTrainedConfig, ours: str) -> list[str]:
    """Returns the keys of a text config that `hidden_dropout` or `attention_dropout` stands for."""
    return [key for key in _rates(config) if re.fullmatch(_DROPOUTS[ours], key)]


def set_noise(config: PreTrainedConfig, dropouts: Mapping[str, float]) -> None:
    """Gives a config our rates of dropout, and no other noise, whose draws would follow the layout."""
    given = {key: rate for ours, rate in dropouts.items() for key in dropout_keys(config, ours)}
    for key in _rates(config):
        setattr(config, key, given.get(key, 0 * getattr(config, key)))  # Some must stay integers.
    for key in config.sub_configs:
        if part := getattr(config, key, None):
            set_noise(part, dropouts)


def _rates(config: PreTrainedConfig) -> list[str]:
    return [key for key, value in vars(config).items() if re.search(_NOISE, key) and type(value) in (int, float)]


def longest_sample(config: PreTrainedConfig, first_position: int) -> tuple[int, str] | None:
    """Returns the most tokens that a sample may have, if there is a limit, and what happens beyond it."""
    rope = getattr(config, "rope_parameters", None) or getattr(config, "rope_scaling", None) or {}
    positions = first_of(config, "max_position_embeddings", "n_positions", "max_seq_len", "max_target_positions")
    for each in [rope, *(part for part in rope.values() if isinstance(part, dict))]:
        if (kind := each.get("rope_type") or each.get("type")) in ("dynamic", "longrope"):
            original = each.get("original_max_position_embeddings") if kind == "longrope" else None
            why = f"its {kind} rotary embedding follows the longest sample of a batch, so that samples interact"
            return original or first_of(config, "original_max_position_embeddings") or positions, why
    return (positions - first_position, "it has no positions") if positions and not rope else None
