"""One view of the parameters that a rank holds, whichever wrapper and optimizer hold them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from .wrappers import ParallelModule


@dataclass(frozen=True)
class Shard:
    """A run of consecutive elements of one of a chunk's parameters."""

    chunk: int
    name: str
    """Of the parameter in its chunk."""
    shape: torch.Size
    """Of that parameter, before data parallelism splits it."""
    start: int
    """Index of the first element in the flattened parameter."""
    main: Tensor
    """What the optimizer updates: the fp32 master weights, if there are any."""
    trainable: bool
    primary: bool
    """Of all the ranks with a copy of these elements, this is the one that counts them."""

    @property
    def weight(self) -> Tensor:
        return self.main.detach().view(-1)

    @property
    def grad(self) -> Tensor | None:
        return None if self.main.grad is None else self.main.grad.view(-1)


def shards_of(module: ParallelModule) -> list[Shard]:
    """The shards that this rank holds. Call it once the optimizer is built."""
    first_replica = module.groups.dp_cp.rank() == 0
    return [
        Shard(index, name, p.shape, 0, getattr(p, "main_param", p), p.requires_grad, first_replica)
        for index, chunk in enumerate(module.unwrapped)
        for name, p in chunk.named_parameters()
    ]
