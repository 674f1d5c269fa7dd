"""Builds this rank's part of a module."""

from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection

from .description import ModelDescription
from .encoder import Encoder
from .language import LanguageModel
from .layers import BuildOptions
from .names import pieces_of
from .weights import WeightSource, fill, initial_weights


def build_module(
    description: ModelDescription,
    name: str,
    groups: ProcessGroupCollection,
    *,
    device: torch.device,
    seed: int = 0,
    options: BuildOptions = BuildOptions(),  # noqa: B008
    weights: WeightSource | None = None,
) -> list[Any]:
    """This rank's chunks of the module `name` ("language", or an encoder's), with `weights` or initial ones.

    Each chunk's `pieces` says, for each of its parameters, which parts of which logical parameters it holds.
    """
    chunks: list[Any]
    if name == "language":
        chunks = [LanguageModel(description, groups, options, index) for index in range(options.chunks)]
    else:
        chunks = [Encoder(description, name, groups, options)]
    for chunk in chunks:
        chunk.pieces = pieces_of(chunk, name)
        fill(chunk.to(device, options.dtype), weights or initial_weights(chunk.settings, seed))
    return chunks
