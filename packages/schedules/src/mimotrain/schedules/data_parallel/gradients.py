"""Norms and scaling over every module and rank."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

import torch
import torch.distributed as dist

from .shards import Shard


def norms(
    shards: Mapping[str, Sequence[Shard]], of: Literal["weight", "grad"], device: torch.device
) -> dict[str, float]:
    """Returns each module's L2 norm, the same on every rank. All ranks list all modules, even those they lack."""
    squares = squared_norms(shards, of, device)
    dist.all_reduce(squares)
    return dict(zip(shards, squares.sqrt().tolist(), strict=True))


def squared_norms(
    shards: Mapping[str, Sequence[Shard]], of: Literal["weight", "grad"], device: torch.device
) -> torch.Tensor:
    """Returns this rank's share of each module's squared L2 norm, [modules] on the device, to be summed over ranks."""
    squares = torch.zeros(len(shards), dtype=torch.float64, device=device)
    for index, module_shards in enumerate(shards.values()):
        tensors = [tensor for shard in module_shards if shard.primary and (tensor := getattr(shard, of)) is not None]
        if tensors:
            squares[index] = _sum_of_squares(tensors)
    return squares


def _sum_of_squares(tensors: list[torch.Tensor]) -> torch.Tensor:
    if tensors[0].is_cuda:
        return torch.stack(torch._foreach_norm(tensors, dtype=torch.float32)).double().square().sum()
    # On a CPU, torch's norm adds up in one fp32 pass, whose error grows with the size of the shard.
    parts = [part.float() for tensor in tensors for part in tensor.split(1 << 18)]
    return torch.stack([part.dot(part) for part in parts]).double().sum()


def scale_gradients(shards: Iterable[Shard], factor: float) -> None:
    """Multiplies the shards' gradients by `factor`, in place."""
    if grads := [grad for shard in shards if (grad := shard.grad) is not None]:
        torch._foreach_mul_(grads, factor)
