"""Declares a module's tensors in terms of logical parameters. Imports no torch.

A logical parameter is the same under every layout: unsplit, unpadded, and with megatron-core's fused tensors (query,
key and value; gate and up) taken apart.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal, Self

type Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorSpec:
    """One tensor of a module, before any layout splits it."""

    sections: Sequence[tuple[str | None, int]]
    """Its rows, as a logical name and a count for each section. Sections with one name form one logical parameter,
    and those without a name are padding."""
    row_shape: Shape = ()
    axis: Literal[0, 1] | None = None
    """The axis that tensor parallelism splits. With None, every rank holds it whole."""
    groups: int | None = None
    """The rows run group by group, and each group has an equal share of every section. Default: one for each slice."""
    experts: int = 0
    """For routed experts, their number. Each has these rows, and a `*` in the names stands for its index."""
    whole_linear: bool = False
    """It is the weight of a linear layer, although tp does not split it."""
    hidden_matrices: int = 0
    """How many matrices of hidden linear layers each section holds, one below the other. Embeddings, the output layer,
    routers, convolutions, norms and biases hold none."""

    @property
    def shapes(self) -> dict[str, Shape]:
        """The shape of each logical parameter."""
        rows: dict[str, int] = {}
        for name, count in self.sections:
            if name:
                rows[name] = rows.get(name, 0) + count
        return {name: (count, *self.row_shape) for name, count in rows.items()}

    @property
    def rows(self) -> int:
        return sum(count for _, count in self.sections)

    @property
    def size(self) -> int:
        """The elements, of one expert if there are several."""
        return self.rows * math.prod(self.row_shape)

    @property
    def is_matrix(self) -> bool:
        return len(self.row_shape) == 1

    @property
    def is_linear(self) -> bool:
        return self.whole_linear or (self.is_matrix and self.axis is not None)

    def matrix_rows(self, name: str) -> tuple[int, ...]:
        """Returns the rows of each hidden matrix in the logical parameter `name`."""
        count, inner = self.hidden_matrices, math.prod(self.row_shape[:-1])
        return tuple(rows * inner // count for own, rows in self.sections if own == name for _ in range(count))

    def below(self, prefix: str) -> Self:
        return replace(self, sections=[(name and f"{prefix}.{name}", count) for name, count in self.sections])


type TensorSpecs = Mapping[str, TensorSpec]
"""A module's tensors, by their keys in it."""


def column_linear(
    key: str, inputs: int, outputs: Sequence[tuple[str, int]], *, bias: bool = False, groups: int | None = None
) -> dict[str, TensorSpec]:
    """Declares the layer `key`, whose outputs are split. It may fuse several logical layers."""
    sections = [(f"{name}.weight", size) for name, size in outputs]
    tensors = {f"{key}.weight": TensorSpec(sections, (inputs,), 0, groups, hidden_matrices=1)}
    if bias:
        tensors[f"{key}.bias"] = TensorSpec([(f"{name}.bias", size) for name, size in outputs], (), 0, groups)
    return tensors


def row_linear(key: str, name: str, inputs: int, outputs: int, *, bias: bool = False) -> dict[str, TensorSpec]:
    """Declares the layer `key`, whose inputs are split, under the logical `name`."""
    tensors = {f"{key}.weight": TensorSpec([(f"{name}.weight", outputs)], (inputs,), axis=1, hidden_matrices=1)}
    if bias:
        tensors[f"{key}.bias"] = unsplit(f"{name}.bias", outputs)
    return tensors


def whole_linear(key: str, inputs: int, outputs: Sequence[tuple[str, int]]) -> dict[str, TensorSpec]:
    """Declares the layer `key`, which every rank has whole. It may fuse several logical layers."""
    sections = [(f"{name}.weight", size) for name, size in outputs]
    return {f"{key}.weight": TensorSpec(sections, (inputs,), whole_linear=True, hidden_matrices=1)}


def unsplit(name: str, rows: int, *row_shape: int, hidden_matrices: int = 0) -> TensorSpec:
    return TensorSpec([(name, rows)], row_shape, hidden_matrices=hidden_matrices)


def in_slices(tensors: TensorSpecs, slices: int) -> TensorSpecs:
    """Orders the rows of each split tensor so that a slice's sections lie together, however many slices a rank has."""
    return {
        key: replace(tensor, groups=tensor.groups or slices) if tensor.axis == 0 else tensor
        for key, tensor in tensors.items()
    }


def nested(tensors: TensorSpecs, key: str, name: str) -> dict[str, TensorSpec]:
    """Declares `tensors` as those of the submodule `key`, with `name` before their logical names."""
    return {f"{key}.{own}": tensor.below(name) for own, tensor in tensors.items()}
