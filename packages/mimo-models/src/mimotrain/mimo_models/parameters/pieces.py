"""Where each rank's tensors lie in the logical parameters, and how they are set from those."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor

from ..errors import ModelError
from .buffers import Buffers
from .tensors import TensorSpec, TensorSpecs


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a rank's tensor, which form one box of a logical parameter."""

    name: str
    shape: tuple[int, ...]
    """Of the whole logical parameter."""
    box: tuple[slice, ...]
    """The part of it that these rows hold."""
    rows: slice
    """The rows of the rank's tensor."""
    matrix_rows: tuple[int, ...] = ()
    """The rows of each matrix of a hidden linear layer that the logical parameter holds, one below the other."""


def pieces_of(module: torch.nn.Module, specs: TensorSpecs, groups: ProcessGroupCollection) -> dict[str, list[Piece]]:
    """Returns the pieces that each parameter holds, by its key in `module`, which must not be wrapped yet."""
    pieces = {}
    for key, parameter in module.named_parameters():
        spec = specs.get(key)
        if spec is None or parameter.shape != _held_shape(spec, groups):
            declared = _held_shape(spec, groups) if spec else "none"
            raise ModelError(f"{key} is built with the shape {tuple(parameter.shape)}, but declared with {declared}.")
        pieces[key] = list(_expert_pieces(spec, groups) if spec.experts else tensor_pieces(spec, groups.tp))
    return pieces


def tensor_pieces(spec: TensorSpec, tp: dist.ProcessGroup) -> Iterator[Piece]:
    """Yields the pieces of this rank's part of a tensor."""
    shapes, across = spec.shapes, [slice(0, size) for size in spec.row_shape]
    if spec.axis == 1:
        across[0] = _share(spec.row_shape[0], tp)
    held, groups = slice(0, spec.rows), 1
    if spec.axis == 0:
        held, groups = _share(spec.rows, tp), spec.groups or tp.size()
    row = 0
    for group in range(groups):
        section_starts = dict.fromkeys(shapes, 0)
        for name, count in spec.sections:
            size = count // groups
            start, stop = max(row, held.start), min(row + size, held.stop)
            if name and start < stop:
                first = section_starts[name] + group * size + start - row
                box = slice(first, first + stop - start), *across
                rows = slice(start - held.start, stop - held.start)
                yield Piece(name, shapes[name], box, rows, spec.matrix_rows(name))
            if name:
                section_starts[name] += count
            row += size


def _expert_pieces(spec: TensorSpec, groups: ProcessGroupCollection) -> Iterator[Piece]:
    """A rank holds its experts' weights one below the other."""
    own, pieces = _share(spec.experts, groups.ep), list(tensor_pieces(spec, groups.expt_tp))
    for place, expert in enumerate(range(own.start, own.stop)):
        above = place * pieces[-1].rows.stop
        for piece in pieces:
            rows = slice(above + piece.rows.start, above + piece.rows.stop)
            yield replace(piece, name=piece.name.replace("*", str(expert)), rows=rows)


def _held_shape(spec: TensorSpec, groups: ProcessGroupCollection) -> tuple[int, ...]:
    shape = [spec.rows, *spec.row_shape]
    if spec.axis is not None:
        shape[spec.axis] //= (groups.expt_tp if spec.experts else groups.tp).size()
    if spec.experts:
        shape[0] *= spec.experts // groups.ep.size()
    return tuple(shape)


def _share(total: int, group: dist.ProcessGroup) -> slice:
    size = total // group.size()
    return slice(group.rank() * size, (group.rank() + 1) * size)


type WeightSource = Callable[[Piece], Tensor]
"""A function that returns the values in a piece's box."""


def fill(chunk: Any, source: WeightSource) -> None:
    """Sets every parameter of a chunk that is not yet wrapped."""
    for key, pieces in chunk.pieces.items():
        parameter = chunk.get_parameter(key)
        fill_run(parameter.detach().view(-1), 0, parameter.shape, pieces, source)


def fill_buffers(buffers: Buffers, source: WeightSource) -> None:
    """Sets buffers that a pretrained model stores with its weights."""
    for name, (values, _) in buffers.items():
        values.copy_(source(Piece(name, tuple(values.shape), tuple(slice(0, n) for n in values.shape), slice(None))))


def fill_run(values: Tensor, start: int, shape: torch.Size, pieces: Iterable[Piece], source: WeightSource) -> None:
    """Sets `values`, the elements from `start` on of a parameter of `shape`. Padding, in no piece, becomes zero."""
    values.zero_()
    row = shape[1:].numel()
    for piece in pieces:
        first = piece.rows.start * row
        begin, end = max(start, first), min(start + len(values), piece.rows.stop * row)
        if begin < end:
            values[begin - start : end - start] = source(piece).flatten()[begin - first : end - first]
