"""Builds this rank's part of a module."""

from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection

from .description import ModelDescription
from .huggingface.weights import pretrained_weights
from .layers.fusion import Fusion
from .layers.specs import BuildOptions
from .modules.encoder import Encoder
from .modules.language import LanguageModel
from .parameters.pieces import pieces_of
from .parameters.weights import WeightSource, fill, initial_weights


def starting_weights(description: ModelDescription, name: str, seed: int = 0) -> WeightSource:
    """The weights that the description gives the module `name`: pretrained ones, or else ones drawn from `seed`."""
    settings = description.settings.module(name)
    initial = initial_weights(settings, seed)
    return pretrained_weights(name, settings, initial) if settings.from_pretrained else initial


def build_module(
    description: ModelDescription,
    name: str,
    groups: ProcessGroupCollection,
    *,
    device: torch.device,
    options: BuildOptions = BuildOptions(),  # noqa: B008
    weights: WeightSource | None = None,
) -> list[Any]:
    """This rank's chunks of the module `name` ("language", or an encoder's), with `weights` or its starting ones.

    Each chunk's `pieces` says, for each of its parameters, which parts of which logical parameters it holds.
    """
    chunks: list[Any]
    if name == "language":
        chunks = [LanguageModel(description, groups, options, index) for index in range(options.chunks)]
    else:
        chunks = [Encoder(description, name, groups, options)]
    for chunk in chunks:
        chunk.pieces = pieces_of(chunk, name)
        chunk.to(options.dtype)
        for module in chunk.modules():
            if isinstance(module, Fusion):
                module.compiled = options.kernels.compile
        if not options.empty:
            weights = weights or starting_weights(description, name)
            fill(chunk.to(device), weights)
        if options.feature_cache and isinstance(chunk, Encoder) and chunk.settings.frozen:
            chunk.keep_features(options.feature_cache)
    return chunks
