"""Builds this rank's part of a module."""

from dataclasses import replace
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection

from .description import ModelDescription
from .families.base.exported_classes import exported_buffers
from .families.base.towers import MegatronTower
from .layers.fusion import Fusion
from .layers.numerics import LayerNumerics
from .lora.convert import add_adapters, with_new_adapters
from .lora.plain import add_plain_adapters
from .modules.encoder import Encoder
from .modules.megatron_encoder import MegatronEncoder
from .modules.replicated_encoder import ReplicatedEncoder
from .modules.specs import BuildOptions
from .parameters.initial import constructed_weights, initial_weights
from .parameters.pieces import WeightSource, fill, fill_buffers, pieces_of
from .parameters.pretrained import pretrained_weights
from .parameters.tensors import TensorSpecs, in_slices
from .sublayers.experts.balancing import fill_expert_biases


def starting_weights(description: ModelDescription, name: str, seed: int = 0) -> WeightSource:
    """Returns the weights that the module `name` starts from: pretrained ones, or else ones drawn from `seed`."""
    settings = description.settings.module(name)
    initial = initial_weights(settings, seed)
    if name != "language":
        initial = constructed_weights(description, name, seed, initial)
    weights = pretrained_weights(description.settings, name, initial) if settings.from_pretrained else initial
    return with_new_adapters(weights, seed, description)


def build_module(
    description: ModelDescription,
    name: str,
    groups: ProcessGroupCollection,
    *,
    device: torch.device,
    options: BuildOptions = BuildOptions(),  # noqa: B008
    weights: WeightSource | None = None,
) -> list[Any]:
    """Returns this rank's chunks of the module `name` ("language", or an encoder's), with `weights` or its own.

    Each chunk's `pieces` says, for each of its parameters, which parts of which logical parameters it holds.
    """
    # cuDNN's attention builds a graph for every shape, and most shapes keep changing. It is off for the whole process,
    # since transformers' towers are recomputed outside any call of ours. Full rows turn it on for themselves.
    torch.backends.cuda.enable_cudnn_sdp(False)
    numerics = options.numerics or LayerNumerics()
    options, seed_layer = replace(options, numerics=numerics), options.seed_layer or numerics.layer_seeder(name)
    chunks: list[Any]
    language, lora = description.settings.language, description.settings.module(name).lora
    if name == "language":
        chunks = language.family.build(description, groups, options, device)
    else:
        family = description.settings.encoders[name].family
        kind = MegatronEncoder if isinstance(family, MegatronTower) else ReplicatedEncoder
        chunks = [kind(description, name, groups, options)]
    for chunk in chunks:
        specs = in_slices(chunk.tensor_specs(), chunk.config.tiling.slices.size)
        if lora:
            specs = _with_adapters(chunk, specs, description)
        chunk.pieces = pieces_of(chunk, {key: spec.below(name) for key, spec in specs.items()}, groups)
        for parameter in chunk.parameters():  # Buffers, such as rotary frequencies, keep their precision.
            parameter.data = parameter.data.to(options.dtype)
        for module in chunk.modules():
            if isinstance(module, Fusion):
                module.compiled = options.kernels.compile
        if seed_layer and (chunk.config.hidden_dropout or chunk.config.attention_dropout or (lora and lora.dropout)):
            for number, layer in chunk.numbered_layers():
                layer.register_forward_pre_hook(lambda *unused, number=number: seed_layer(number))
        if not options.empty:
            weights = weights or starting_weights(description, name, options.seed)
            fill(chunk.to(device), weights)
            if isinstance(chunk, Encoder):
                chunk.set_buffers(exported_buffers(chunk.settings, name))
        if weights:
            fill_expert_biases(chunk, weights, device)
        if weights and name == "language" and language.family.buffer_names:
            fill_buffers(chunk.own_buffers(), weights)
        if options.feature_cache and isinstance(chunk, Encoder) and chunk.settings.frozen:
            chunk.keep_features(options.feature_cache)
    return chunks


def _with_adapters(chunk: torch.nn.Module, specs: TensorSpecs, description: ModelDescription) -> TensorSpecs:
    if isinstance(chunk, MegatronEncoder):
        return add_adapters(chunk, specs, chunk.settings)
    if isinstance(chunk, ReplicatedEncoder):
        return add_plain_adapters(chunk, specs, chunk.settings)
    return description.settings.language.family.add_adapters(chunk, specs, description.new_tokens)
