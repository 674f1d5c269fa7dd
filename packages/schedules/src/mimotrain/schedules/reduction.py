"""Carries all the small values that ranks must agree on in one all-reduce."""

from collections.abc import Callable, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

type Pending[T] = Callable[[], T]
"""Returns a result, once the reduction that carries it has run."""


class Reduction:
    """One all-reduce over the world, and one wait for the device, shared by any number of values.

    Every rank must add values of the same sizes in the same order, and then call `run`.
    """

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._parts: list[Tensor] = []
        self._totals: list[Tensor] = []

    def sum(self, values: Tensor) -> Pending[Tensor]:
        """Adds `values`, from the host or the device, up over the ranks. The result is in fp64, on the host."""
        index = len(self._parts)
        self._parts.append(values.to(self._device, torch.float64, non_blocking=True).flatten())
        return lambda: self._totals[index].view(values.shape)

    def any(self, flag: bool) -> Pending[bool]:
        """Finds out whether any rank has set `flag`."""
        total = self.sum(torch.tensor(flag))
        return lambda: bool(total())

    def gather(self, values: Sequence[float]) -> Pending[Tensor]:
        """Collects every rank's `values` as [ranks, len(values)], for results that are not sums."""
        rows = torch.zeros(dist.get_world_size(), len(values), dtype=torch.float64)
        rows[dist.get_rank()] = torch.tensor(values, dtype=torch.float64)
        return self.sum(rows)

    def run(self) -> None:
        """Runs the all-reduce, after which every pending value can be called."""
        totals = torch.cat(self._parts)
        dist.all_reduce(totals)
        self._totals = list(totals.cpu().split([len(part) for part in self._parts]))
