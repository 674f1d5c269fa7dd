"""Sets a rank's tensors from logical parameters."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from .pieces import Piece

type WeightSource = Callable[[Piece], Tensor]
"""A function that returns the values in a piece's box."""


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
