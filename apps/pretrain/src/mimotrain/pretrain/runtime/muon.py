"""Muon, as `torch.optim.Muon` has it with `match_rms_adamw`, on logical matrices that any layout may have split.

Products and sums are separate operations here. A CPU fuses the two in some places of a tensor and not in others, and
the layout decides where an element lies.
"""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from mimotrain.mimo_models import Piece
from mimotrain.pretrain.runtime.whole_matrices import Matrix, Part, WholeMatrices
from mimotrain.schedules import ParallelModule, Shard

_COEFFICIENTS = (3.4445, -4.775, 2.0315)
_ITERATIONS = 5
_LEAST_NORM = 1e-7


class Muon:
    """Updates the hidden matrices of one module. Every rank that holds a part of the module builds one."""

    def __init__(self, module: ParallelModule, shards: Sequence[Shard], momentum: float, like: Tensor) -> None:
        """The iteration runs in `like`'s type, and on its device."""
        self._momentum, self._like = momentum, like
        self._places: dict[Part, tuple[Shard, slice]] = {}
        for shard in shards:
            if shard.trainable:
                pieces = cast(Any, module.unwrapped[shard.chunk]).pieces[shard.name]
                self._places |= {part: (shard, run) for part, run in _parts(shard, pieces)}
        own = {shard.main: shard.weight for shard, _ in self._places.values()}
        self.buffers = {main: torch.zeros_like(weight) for main, weight in own.items()}
        """The momentum of each shard that Muon updates, flat, by the shard's `main`."""
        self._matrices = WholeMatrices(self._places, module.groups.tp_dp_cp)

    @torch.no_grad()
    def step(self, groups: Mapping[Tensor, Mapping[str, Any]]) -> None:
        """`groups` has each shard's `lr` and `weight_decay`, by its `main`."""

        def direction(part: Part) -> Tensor:
            shard, run = self._places[part]
            new, buffer = cast(Tensor, shard.grad)[run] * (1 - self._momentum), self.buffers[shard.main][run]
            buffer.mul_(self._momentum).add_(new)
            return new.add_(buffer * self._momentum)  # Nesterov's look ahead.

        def descend(part: Part, update: Tensor) -> None:
            shard, run = self._places[part]
            lr, decay = groups[shard.main]["lr"], groups[shard.main]["weight_decay"]
            shard.weight[run].mul_(1 - lr * decay).sub_(update.float().mul_(lr))

        self._matrices.transform(direction, _each_orthogonalised, descend, self._like)


def _parts(shard: Shard, pieces: Sequence[Piece]) -> Iterator[tuple[Part, slice]]:
    """Yields the parts of hidden matrices that a shard has, each with its place in the shard."""
    row = shard.shape[1:].numel()
    for piece in pieces:
        first = piece.rows.start * row
        begin, end = max(shard.start, first), min(shard.start + len(shard.weight), piece.rows.stop * row)
        if piece.matrix_rows and begin < end:
            matrix = Matrix(piece.name, tuple(piece.shape), piece.matrix_rows)
            box = tuple((side.start, side.stop) for side in piece.box)
            yield Part(matrix, box, begin - first, end - first), slice(begin - shard.start, end - shard.start)


def _each_orthogonalised(matrix: Matrix, values: Tensor) -> Tensor:
    """Also scales each to the usual size of AdamW's updates, whose root mean square is about 0.2."""
    for each in values.flatten(0, -2).split(matrix.rows):
        each.copy_(orthogonalised(each)).mul_(0.2 * math.sqrt(max(each.shape)))
    return values


def orthogonalised(matrix: Tensor) -> Tensor:
    """Brings the singular values near 1, by Newton and Schulz's iteration. torch's own always runs in bf16."""
    (a, b, c), is_tall = _COEFFICIENTS, len(matrix) > matrix.shape[1]
    x = matrix.T if is_tall else matrix
    x = x / x.norm().clamp(min=_LEAST_NORM)
    for _ in range(_ITERATIONS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x.T if is_tall else x
