"""Fills modules from logical parameters, and draws the initial ones."""

import functools
import hashlib
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from ..audio import sinusoids
from ..settings import TransformerSettings
from .pieces import Piece

type WeightSource = Callable[[Piece], Tensor]
"""Gives the values of a piece."""


def fill(chunk: Any, source: WeightSource) -> None:
    """Sets every parameter of a chunk that is not yet wrapped."""
    for key, pieces in chunk.pieces.items():
        parameter = chunk.get_parameter(key)
        fill_run(parameter.detach().view(-1), 0, parameter.shape, pieces, source)


def fill_run(values: Tensor, start: int, shape: torch.Size, pieces: Iterable[Piece], source: WeightSource) -> None:
    """Sets `values`, the elements from `start` on of a parameter of `shape`. Padding, in no piece, becomes zero."""
    values.zero_()
    row = shape[1:].numel()
    for piece in pieces:
        first = piece.rows.start * row
        begin, end = max(start, first), min(start + len(values), piece.rows.stop * row)
        if begin < end:
            values[begin - start : end - start] = source(piece).flatten()[begin - first : end - first]


def initial_weights(settings: TransformerSettings, seed: int) -> WeightSource:
    """Weights that depend on the seed and the parameter's name alone: each is drawn whole, then cut."""

    @functools.lru_cache(maxsize=3)  # The pieces of query, key and value take turns.
    def draw(name: str, shape: tuple[int, ...]) -> Tensor:
        if name.endswith(".bias"):
            return torch.zeros(shape)
        if name.endswith("_norm.weight"):
            return torch.ones(shape)
        if name.endswith(".sinusoids"):
            return sinusoids(*shape)
        std = settings.init_method_std
        if ".layers." in name and name.endswith((".output.weight", ".down.weight")):
            std /= (2 * settings.num_layers) ** 0.5  # As in Megatron, for layers that add to the residual stream.
        digest = hashlib.sha256(f"{seed}:{name}".encode()).digest()
        return torch.randn(shape, generator=torch.Generator().manual_seed(int.from_bytes(digest[:7]))).mul_(std)

    return lambda piece: draw(piece.name, piece.shape)[piece.box]
