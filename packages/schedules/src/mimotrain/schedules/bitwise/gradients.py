"""Adds up gradients exactly, in megatron-core's own buffers and collectives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
from megatron.core.distributed import DistributedDataParallel
from torch import Tensor

from ..data_parallel.param_gather import OverlappingDDP

_QUANTUM_PER_TOKEN = 2.0**-42
"""Far below Adam's epsilon, once the sum is divided by the targets."""
_CPU_BLOCK = 1 << 16
"""The elements that stay in a core's cache while they are converted and added."""
_PAST_TIES = 1 + 2.0**-52
"""Moves a value that lies halfway between two multiples, whose rounding would depend on the sum so far."""


@dataclass(frozen=True)
class FixedPoint:
    """The grid that each tile's gradient is rounded to, in the same pass that adds it.

    While a sum is being taken, it has `offset` added. The last bit of fp64 is then worth one quantum, so the addition
    itself rounds its term to the grid.
    """

    quantum: float
    """A power of two."""

    @classmethod
    def for_step(cls, tokens: int) -> Self:
        return cls((1 << (max(tokens, 1) - 1).bit_length()) * _QUANTUM_PER_TOKEN)

    @property
    def offset(self) -> float:
        return 1.5 * 2.0**52 * self.quantum

    @property
    def limit(self) -> float:
        """No finished sum may reach this. One on its way may be four times as large, and still be exact."""
        return 2.0**49 * self.quantum

    def add(self, offset_sum: Tensor, grad: Tensor) -> None:
        for part, values in zip(_blocks(offset_sum), _blocks(grad), strict=True):
            part.add_(values, alpha=_PAST_TIES)

    def rounded(self, grad: Tensor) -> Tensor:
        """Returns `grad` on the grid, in fp64."""
        total = torch.full_like(grad, self.offset, dtype=torch.float64)
        self.add(total, grad)
        return total.sub_(self.offset)

    def overflow(self, sums: Tensor) -> None:
        """Turns the finished sums that reach the limit into infinity."""
        to_overflow = 2.0**1023 / (self.limit / 2)
        for part in _blocks(sums):
            part.mul_(to_overflow).mul_(1 / to_overflow)


def _blocks(tensor: Tensor) -> Sequence[Tensor]:
    if tensor.is_cuda or tensor.numel() <= _CPU_BLOCK:
        return [tensor]
    return tensor.split(max(1, _CPU_BLOCK // tensor[0].numel()))


class ExactGradients:
    """Sums of weight gradients in fp64, into which only multiples of one quantum go. One may serve several modules.

    Layers that are built with it add each tile's gradient. `ExactDDP` takes what they leave to autograd.
    """

    fixed_point: FixedPoint
    """Set before each step."""
    is_padding = False
    """Whether the running backward pass is that of a row without samples."""

    def __init__(self) -> None:
        self.wrappers: dict[Tensor, ExactDDP] = {}
        """For each trainable parameter, the wrapper that has its sum."""

    def buffer_of(self, weight: Tensor) -> None:
        """Declines, because a product that adds to a sum would not be rounded alone."""

    def add_rows(self, weight: Tensor, rows: Tensor, grad: Tensor) -> bool:
        """Adds an embedding's gradient, each token's rounded alone, since ranks and stages share them out."""
        if (takes := self._takes(weight)) and not self.is_padding:
            self.wrappers[weight].offset_sum(weight).index_add_(0, rows, self.fixed_point.rounded(grad))
        return takes

    def add_part(self, weight: Tensor, part_of: Callable[[Tensor], Tensor], grad: Tensor) -> bool:
        """Adds one tile's gradient of the view `part_of(weight)`."""
        if takes := self._takes(weight):
            self.fixed_point.add(part_of(self.wrappers[weight].offset_sum(weight)), grad)
        return takes

    def _takes(self, weight: Tensor) -> bool:
        # The caller of `torch.autograd.grad` wants gradients returned, and only within it is a checkpoint not valid.
        return weight in self.wrappers and torch.autograd._is_checkpoint_valid()


class ExactDDP(DistributedDataParallel):
    """megatron-core's DDP with fp64 buffers, which hold one chunk's part of the `ExactGradients`.

    A backward pass must be one unit's, because autograd adds up a parameter's uses before any hook sees them.
    """

    has_samples = True
    """Set before each forward pass. A row of padding, whose number depends on the layout, adds nothing."""

    def __init__(self, *args: object, gradients: ExactGradients, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.gradients = gradients
        self._offset: set[Tensor] = set()
        self._sums: dict[Tensor, Tensor] = {}
        self._rounded: dict[Any, Tensor] = {}
        for buffer in self.buffers + self.expert_parallel_buffers:
            buffer.grad_data = exact = torch.zeros_like(buffer.grad_data, dtype=torch.float64)
            for bucket in buffer.buckets:
                bucket.grad_data = _same_view(bucket.grad_data, exact)
            for parameter in buffer.params:
                # The other optimizers convert to fp32 themselves.
                if parameter.dtype == torch.float32 and not self.ddp_config.use_distributed_optimizer:
                    self._rounded[parameter] = parameter.main_grad
                parameter.main_grad = self._sums[parameter] = _same_view(parameter.main_grad, exact)
                gradients.wrappers[parameter] = self

    def forward(self, *args: object, **kwargs: object) -> Tensor:
        output = super().forward(*args, **kwargs)
        if output.requires_grad:
            output.register_hook(partial(self._begin_backward, self.has_samples))
        return output

    def zero_grad_buffer(self) -> None:
        super().zero_grad_buffer()
        self._offset.clear()
        for parameter in self._rounded:
            parameter.main_grad = self._sums[parameter]

    def offset_sum(self, parameter: Tensor) -> Tensor:
        """Returns a parameter's sum, with the grid's offset in it until it is reduced."""
        if parameter not in self._offset:
            self._offset.add(parameter)
            self._sums[parameter].add_(self.gradients.fixed_point.offset)
        return self._sums[parameter]

    def finish_grad_sync(self, *args: object, **kwargs: object) -> None:
        for parameter in list(self._offset):
            self._remove_offset(parameter)
        super().finish_grad_sync(*args, **kwargs)

    def round_sums(self) -> None:
        """Hands the finished sums to the optimizer."""
        for buffer in self.buffers + self.expert_parallel_buffers:
            self.gradients.fixed_point.overflow(buffer.grad_data)
        for parameter, rounded in self._rounded.items():
            parameter.main_grad = rounded.copy_(self._sums[parameter])

    def _remove_offset(self, parameter: Tensor) -> None:
        if parameter in self._offset:
            self._offset.remove(parameter)
            self._sums[parameter].sub_(self.gradients.fixed_point.offset)

    def _begin_backward(self, has_samples: bool, grad: Tensor) -> Tensor:
        """A row of padding still goes backward, since its rank's experts work on other ranks' rows meanwhile."""
        self.gradients.is_padding = not has_samples
        return grad if has_samples else torch.zeros_like(grad)

    def _make_backward_post_hook(self, param: Any) -> Callable[..., None]:
        usual = super()._make_backward_post_hook(param)

        def hook(*unused: object) -> None:
            if param.grad is not None and not param.grad._is_zerotensor() and not self.gradients.is_padding:
                self.gradients.fixed_point.add(self.offset_sum(param), param.grad)
            if self.ddp_config.overlap_grad_reduce and self.param_to_bucket_group[param].is_last_microbatch:
                self._remove_offset(param)  # The usual hook may start the reduction.
            param.grad_added_to_main_grad, param.zero_out_wgrad = True, False
            usual()

        return hook


class OverlappingExactDDP(ExactDDP, OverlappingDDP):
    """The same, under `overlap_param_gather`."""


def _same_view(view: Tensor, of: Tensor) -> Tensor:
    return of.as_strided(view.shape, view.stride(), view.storage_offset())
