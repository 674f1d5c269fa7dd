"""Counts the parameters that one rank holds, from the settings. Imports no torch."""

from itertools import islice
from typing import NamedTuple

from ..description import ModelDescription, layers_by_stage
from ..families.base.decoder import BlockCosts
from ..lora import AdaptableSettings
from ..settings import LanguageSettings


class ParameterCount(NamedTuple):
    """The parameters that one rank holds of a module."""

    frozen: float
    trainable: float
    """Without the experts."""
    experts: float = 0
    """Trainable ones, which have fewer replicas than the rest."""


def language_parameters(
    description: ModelDescription, tp: int, ep: int, pp: int, vpp: int, stage: int, slices: int | None = None
) -> ParameterCount:
    """Counts the share of the language model that a rank of pipeline stage `stage` holds.

    `slices` are those of bitwise numerics, for which the vocabulary is then padded.
    """
    settings = description.settings.language
    width, shares = settings.hidden_size, [block.parameters(tp, ep) for block in _blocks(settings, pp, vpp, stage)]
    first, last = stage == 0, stage == pp - 1
    table = description.padded_vocab_size(slices or tp) * width / tp
    dense, held = sum(share for share, _ in shares), sum(experts for _, experts in shares)
    if first:
        dense += table
    if last:
        dense += settings.family.outer_parameters
        dense += 0 if first and description.tied_embeddings else table
    if settings.lora:  # Evenly over the stages.
        return ParameterCount(dense + held, adapter_weights(settings, tp) / pp)
    return ParameterCount(dense + held, 0) if settings.frozen else ParameterCount(0, dense, held)


def _blocks(settings: LanguageSettings, pp: int, vpp: int, stage: int) -> list[BlockCosts]:
    in_order = iter(settings.family.blocks)
    chunks = [list(islice(in_order, count)) for count in layers_by_stage(settings.num_layers, pp * vpp)]
    return [block for chunk in chunks[stage::pp] for block in chunk]


def language_matrices(description: ModelDescription, tp: int, ep: int, pp: int, vpp: int, stage: int) -> ParameterCount:
    """Counts the trained weights among `language_parameters` that are in hidden matrices."""
    settings, count = description.settings.language, language_parameters(description, tp, ep, pp, vpp, stage)
    if not settings.trains_own_weights:
        return count._replace(frozen=0)
    return ParameterCount(0, sum(each.matrix_weights(tp) for each in _blocks(settings, pp, vpp, stage)), count.experts)


def adapter_weights(settings: AdaptableSettings, tp: int = 1) -> float:
    """Returns a rank's weights in all of a module's adapters. tp splits about half of an adapter."""
    whole = settings.lora.rank * sum(map(sum, settings.adapted_layers.values())) if settings.lora else 0
    return whole * (1 + 1 / tp) / 2


def encoder_parameters(description: ModelDescription, name: str, tp: int) -> ParameterCount:
    """Counts a rank's share of an encoder that lies whole on one stage, with its projector."""
    settings, out = description.settings.encoders[name], description.settings.language.hidden_size
    tp, bias = settings.family.slices(tp), out if settings.projector.bias else 0
    tower, fixed = settings.family.parameters(tp)
    projector = (settings.family.projector_weights(out) + bias) / tp + (bias if settings.projector.type == "mlp" else 0)
    frozen = (0 if settings.trains_own_weights else tower) + (projector if settings.projector.frozen else 0)
    return ParameterCount(frozen + fixed, tower + projector - frozen + adapter_weights(settings, tp))


def encoder_matrices(description: ModelDescription, name: str, tp: int) -> ParameterCount:
    """Counts the trained weights among `encoder_parameters` that are in hidden matrices."""
    settings, out = description.settings.encoders[name], description.settings.language.hidden_size
    family, slices = settings.family, settings.family.slices(tp)
    tower = family.matrix_weights(tp) if settings.trains_own_weights else adapter_weights(settings, slices)
    projector = 0 if settings.projector.frozen else family.projector_weights(out) / slices
    return ParameterCount(0, tower + projector)
