"""A low-rank adapter beside one of megatron-core's tensor-parallel linear layers."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import (
    copy_to_tensor_model_parallel_region,
    gather_from_sequence_parallel_region,
    reduce_from_tensor_model_parallel_region,
    reduce_scatter_to_sequence_parallel_region,
    set_tensor_model_parallel_attributes,
)
from torch import Tensor


class Adapter(torch.nn.Module):
    """Adds `scale` x B A x to a layer's output. The matrix on the layer's split side is split, and the other is whole.

    A fused layer, such as that of queries, keys and values, has an adapter for each part. Their A lie one below the
    other, and each row of B belongs to the part that the same row of the layer does.
    """

    def __init__(
        self,
        weight: Any,
        part_rows: Sequence[Sequence[slice]],
        rank: int,
        scale: float,
        tp: dist.ProcessGroup,
        sequence_parallel: bool,
    ) -> None:
        """`part_rows` has, for each part with an adapter, the rows of this rank's `weight` that belong to it."""
        super().__init__()
        self._tp, self._sequence_parallel, self._scale = tp, sequence_parallel, scale
        self._splits_outputs = weight.partition_dim == 0
        self.a = torch.nn.Parameter(weight.new_empty(len(part_rows) * rank, weight.size(1)))
        self.b = torch.nn.Parameter(weight.new_empty(len(weight), rank))
        whole: Any = self.a if self._splits_outputs else self.b
        whole.sequence_parallel = sequence_parallel
        set_tensor_model_parallel_attributes(self.b if self._splits_outputs else self.a, True, weight.partition_dim, 1)
        self._in_part = torch.zeros(len(weight), len(part_rows), 1, dtype=torch.bool)
        for part, ranges in enumerate(part_rows):
            for rows in ranges:
                self._in_part[rows, part] = True

    def forward(self, x: Tensor, output: Tensor) -> Tensor:
        # Only the narrow middle crosses between ranks.
        middle = F.linear(x, self.a) * self._scale
        if self._splits_outputs:
            exchange = (
                gather_from_sequence_parallel_region
                if self._sequence_parallel
                else copy_to_tensor_model_parallel_region
            )
        elif self._sequence_parallel:
            exchange = reduce_scatter_to_sequence_parallel_region
        else:
            exchange = reduce_from_tensor_model_parallel_region
        self._in_part = self._in_part.to(x.device, non_blocking=True)
        return output + F.linear(exchange(middle, group=self._tp), (self.b.unsqueeze(1) * self._in_part).flatten(1))


def add_adapter_output(linear: Any, args: tuple[Tensor, ...], result: tuple[Tensor, Tensor | None]) -> Any:
    """The forward hook of a layer that has an `adapter`."""
    return linear.adapter(args[0], result[0]), result[1]
