"""The bytes that a rank needs for a module.

Those of weights, gradients and the optimizer's state are counted. Those of activations are estimated.
"""

import math
from typing import NamedTuple

from ..description import ModelDescription
from ..layers.limits import LOGITS_AT_ONCE
from ..lora import AdaptableSettings
from .parameters import ParameterCount, encoder_matrices, encoder_parameters, language_matrices, language_parameters


class Memory(NamedTuple):
    """Bytes on one rank."""

    parameters: float
    gradients: float
    optimizer: float
    activations: float


def recomputed_layers(layers: int, recompute: bool, recompute_layers: int | None) -> int:
    """Returns how many of a stage's `layers` are computed again, under `language_memory`'s arguments."""
    if recompute_layers:
        return min(layers, recompute_layers)
    return layers if recompute else 0


def language_memory(
    description: ModelDescription,
    *,
    stage: int,
    tp: int,
    cp: int,
    ep: int,
    pp: int,
    vpp: int,
    dp: int,
    micro_batch_size: int,
    micro_batches: int,
    recompute: bool,
    value_bytes: int,
    wrapper: str = "distributed_optimizer",
    recompute_layers: int | None = None,
    virtual_layout: tuple[int, int] | None = None,
    muon: bool = False,
) -> Memory:
    """Returns what a rank of `stage` needs for the language model, with sequence parallelism and full samples.

    `recompute` is for all of the stage's layers, unless `recompute_layers` says how many. `virtual_layout` is the
    slices and blocks of bitwise numerics. Their gradients are counted in fp32 too.
    """
    settings = description.settings.language
    tokens = micro_batch_size * description.seq_length / cp
    masks = 2 * settings.hidden_size / tp if settings.hidden_dropout else 0
    adapters = _adapter_values(settings, tp, value_bytes) / settings.num_layers
    slices, blocks = virtual_layout or (tp, cp)
    in_tile = [block.saved_values(slices, blocks, bool(virtual_layout)) for block in settings.family.blocks]
    saved = [values * slices / tp + masks + adapters for values in in_tile]
    if virtual_layout and tp > 1:
        narrow = (sum(each.narrow_values for each in block.sublayers) for block in settings.native.blocks)
        saved = [values + own * (1 - 1 / tp) for values, own in zip(saved, narrow, strict=True)]
    # Interleaving starts further chunks before the first backward pass.
    in_flight = min(micro_batches, pp - stage + ((pp - 1) / vpp if vpp > 1 else 0))
    layers = math.ceil(settings.num_layers / pp)
    recomputed = recomputed_layers(layers, recompute, recompute_layers)
    inputs = 2 * settings.hidden_size / tp
    per_token = in_flight * (recomputed * inputs + (layers - recomputed) * sum(saved) / len(saved))
    if recomputed == layers:  # Otherwise the later layers have made room by the time that one is computed again.
        per_token += max(saved)
    if virtual_layout and tp > 1 and stage > 0:  # The schedule holds the whole input, beside the share that is saved.
        per_token += in_flight * settings.hidden_size
    activations = tokens * value_bytes * per_token
    table = description.padded_vocab_size(slices) * settings.hidden_size / tp
    if stage == pp - 1:
        activations += 10 * min(LOGITS_AT_ONCE / (tp if virtual_layout else 1), tokens * description.vocab_size / tp)
        if virtual_layout and settings.trains_own_weights:  # Each block's gradient is whole before it is rounded.
            activations += table * (4 * blocks / cp + value_bytes)
    count = language_parameters(description, tp, ep, pp, vpp, stage, slices)
    # An FSDP holds the embedding and the output layer whole, and gathers one layer while it computes another.
    tables = (1 if description.tied_embeddings else 2) * table
    gathered = tables + 2 * (sum(count) - tables) / settings.num_layers
    matrices = language_matrices(description, tp, ep, pp, vpp, stage) if muon else None
    return _with_state(count, matrices, dp * cp, ep, value_bytes, activations, wrapper, gathered)


def encoder_memory(
    description: ModelDescription,
    name: str,
    *,
    tp: int,
    replicas: int,
    items_at_once: int,
    micro_batches_in_flight: int,
    recompute: bool,
    value_bytes: int,
    wrapper: str = "distributed_optimizer",
    muon: bool = False,
) -> Memory:
    """Returns what a rank needs for an encoder that lies whole on one stage."""
    settings = description.settings.encoders[name]
    layers = 1 if settings.frozen else settings.used_layers * micro_batches_in_flight
    # Without sequence parallelism, most masks are whole on each rank.
    block = settings.family.saved_values(tp) + _adapter_values(settings, 1, value_bytes) / settings.used_layers
    per_token = layers * 2 * settings.hidden_size + block if recompute else layers * block
    features = micro_batches_in_flight * 3 * description.settings.feature_width(name)
    activations = items_at_once * settings.positions * (per_token + features) * value_bytes
    count = encoder_parameters(description, name, tp)
    matrices = encoder_matrices(description, name, tp) if muon else None
    gathered = 2 * sum(count) / settings.used_layers
    return _with_state(count, matrices, replicas, 1, value_bytes, activations, wrapper, gathered)


def _adapter_values(settings: AdaptableSettings, tp: int, value_bytes: int) -> float:
    """Returns the values per token that all adapters keep: each one's A x, and under dropout a byte for each input."""
    if not (lora := settings.lora):
        return 0
    inputs = [inputs for _, inputs in settings.adapted_layers.values()]
    return lora.rank * len(inputs) + (sum(inputs) / tp / value_bytes if lora.dropout else 0)


def _with_state(
    count: ParameterCount,
    with_muon: ParameterCount | None,
    replicas: int,
    ep: int,
    value_bytes: int,
    activations: float,
    wrapper: str,
    gathered: float,
) -> Memory:
    """`gathered` is the number of parameters that an FSDP holds whole at one time."""

    def share(of: ParameterCount) -> float:
        return of.trainable + of.experts if wrapper == "ddp" else (of.trainable + of.experts * ep) / replicas

    parameters, trained, own = sum(count), count.trainable + count.experts, share(count)
    if wrapper in ("torch_fsdp2", "megatron_fsdp"):
        parameters, trained = own + count.frozen / replicas + gathered, own + gathered * trained / parameters
    # Gradients are fp32, as are Adam's two moments, Muon's one and, under bf16, the master weights.
    state = own * (8 if value_bytes == 4 else 12) - (4 * share(with_muon) if with_muon else 0)
    return Memory(parameters * value_bytes, 4 * trained, state, activations)
