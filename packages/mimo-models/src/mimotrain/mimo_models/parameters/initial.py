"""Draws the weights that a model starts from when it is not pretrained."""

import functools
import hashlib

import torch
from torch import Tensor

from ..families.base.lora import LORA_A, LORA_B
from ..settings import EncoderSettings, LanguageSettings
from .filling import WeightSource


def initial_weights(settings: LanguageSettings | EncoderSettings, seed: int) -> WeightSource:
    """Returns weights that depend on the seed and the parameter's name alone: each is drawn whole, then cut."""

    @functools.lru_cache(maxsize=3)  # The pieces of query, key and value take turns.
    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        if (own := settings.family.initial_weight(name, shape)) is not None:
            return own
        if name.endswith((".bias", LORA_B)):
            return torch.zeros(shape)
        if name.endswith("_norm.weight"):
            return torch.ones(shape)
        digest = hashlib.sha256(f"{seed}:{name}".encode()).digest()
        generator = torch.Generator().manual_seed(int.from_bytes(digest[:7]))
        if name.endswith(LORA_A):  # As peft draws it.
            return torch.empty(shape).uniform_(-(shape[1] ** -0.5), shape[1] ** -0.5, generator=generator)
        std = settings.init_method_std
        if ".layers." in name and name.endswith((".output.weight", ".down.weight")):
            std /= (2 * settings.num_layers) ** 0.5  # As in Megatron, for layers that add to the residual stream.
        return torch.randn(shape, generator=generator).mul_(std)

    return lambda piece: draw(piece.name, piece.shape)[piece.box]
