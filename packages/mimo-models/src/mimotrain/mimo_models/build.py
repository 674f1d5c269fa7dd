"""Builds this rank's part of a module."""

import torch
from megatron.core.process_groups_config import ProcessGroupCollection

from .description import ModelDescription
from .encoder import Encoder
from .language import LanguageModel
from .weights import fill, initial_weights


def build_module(
    description: ModelDescription,
    name: str,
    groups: ProcessGroupCollection,
    *,
    device: torch.device,
    dtype: torch.dtype = torch.float32,
    seed: int = 0,
) -> list[torch.nn.Module]:
    """This rank's chunks of the module called `name` ("language", or an encoder's name), with initial weights."""
    chunks = [
        LanguageModel(description, groups, dtype) if name == "language" else Encoder(description, name, groups, dtype)
    ]
    for chunk in chunks:
        fill(chunk.to(device, dtype), name, initial_weights(chunk.settings, seed))
    return chunks
