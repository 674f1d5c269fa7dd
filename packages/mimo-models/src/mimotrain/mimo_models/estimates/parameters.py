"""Counts the parameters that one rank holds, from the settings. Imports no torch."""

from typing import NamedTuple

from ..description import ModelDescription, layers_by_stage
from .flops import matrix_weights, projector_weights


class Held(NamedTuple):
    frozen: float
    trainable: float
    """Without the experts."""
    experts: float = 0
    """Trainable ones, which have fewer replicas than the rest."""


def language_parameters(description: ModelDescription, tp: int, ep: int, pp: int, vpp: int, stage: int) -> Held:
    settings = description.settings.language
    width, layers = settings.hidden_size, sum(layers_by_stage(settings.num_layers, pp * vpp)[stage::pp])
    count = settings.num_experts or 0
    experts, router = count * 3 * width * settings.ffn_size, count * width
    block = (matrix_weights(settings) - experts - router) / tp + router + 2 * width
    if settings.architecture == "qwen2":
        block += (settings.num_attention_heads + 2 * settings.kv_heads) * settings.head_size / tp
    if settings.architecture == "qwen3":
        block += 2 * settings.head_size
    first, last = stage == 0, stage == pp - 1
    tables = (first or last) if description.tied_embeddings else first + last
    dense = layers * block + tables * description.padded_vocab_size(tp) * width / tp + last * width
    held = layers * experts / (tp * ep)
    return Held(dense + held, 0) if settings.frozen else Held(0, dense, held)


def encoder_parameters(description: ModelDescription, name: str, tp: int) -> Held:
    """For an encoder that lies whole on one stage."""
    settings, out = description.settings.encoders[name], description.settings.language.hidden_size
    width, fixed = settings.hidden_size, 0
    tower = settings.used_layers * ((matrix_weights(settings) + 3 * width + settings.ffn_size) / tp + 6 * width)
    if settings.modality == "audio":
        fixed = settings.positions * width
        tower += width * (3 * settings.num_mel_bins + 3 * width + 2 + 2 * (settings.used_layers == settings.num_layers))
    else:
        tower += width * (3 * settings.patch_size**2 + settings.positions + (3 if settings.type == "clip" else 1))
    projector = (projector_weights(settings, out) + out) / tp + out * (settings.projector.type == "mlp")
    frozen = tower * settings.frozen + projector * settings.projector.frozen
    return Held(frozen + fixed, tower + projector - frozen)
