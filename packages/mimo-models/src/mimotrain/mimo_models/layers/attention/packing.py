"""Cuts a packed row into rectangular batches, so that attention costs what the samples' lengths cost."""

import functools
import itertools
from dataclasses import dataclass

import torch
from torch import Tensor

# Below this mean length, a kernel call per sample costs more than copying similar samples into one batch.
_SHORT = 64
# A batch takes samples down to this share of its longest, which bounds the work spent on padding.
_FILL = 0.7


@dataclass(frozen=True)
class Batches:
    """A plan for cutting one row into batches of samples of equal length, and for joining their results."""

    shapes: list[tuple[int, int]]
    """Samples and length of each batch."""
    gather: Tensor | None = None
    """The row's token in each slot of the batches. None when they are views of the row."""
    scatter: Tensor | None = None
    """The slot of each of the row's tokens."""

    def split(self, row: Tensor) -> list[Tensor]:
        slots = row if self.gather is None else row.index_select(0, self.gather)
        parts = slots.split([count * length for count, length in self.shapes]) if len(self.shapes) > 1 else [slots]
        return [part.unflatten(0, shape) for part, shape in zip(parts, self.shapes, strict=True)]

    def join(self, batches: list[Tensor]) -> Tensor:
        parts = [batch.flatten(0, 1) for batch in batches]
        slots = torch.cat(parts) if len(parts) > 1 else parts[0]
        return slots if self.scatter is None else slots.index_select(0, self.scatter)


@functools.lru_cache(maxsize=64)  # Every layer asks for the same row.
def batches_of(bounds: tuple[int, ...], device: torch.device, causal: bool = True) -> Batches:
    """Returns the batches for a row whose samples start and end at `bounds`. Only `causal` ones may be padded."""
    samples = [(start, end - start) for start, end in itertools.pairwise(bounds)]
    runs = [(len(list(run)), length) for length, run in itertools.groupby(length for _, length in samples)]
    if len(runs) <= 3 or bounds[-1] >= _SHORT * len(runs):
        return Batches(runs)

    shapes: list[tuple[int, int]] = []
    gather: list[int] = []
    scatter = [0] * bounds[-1]
    fill = _FILL if causal else 1
    for start, length in sorted(samples, key=lambda sample: -sample[1]):
        count, longest = shapes.pop() if shapes and length >= fill * shapes[-1][1] else (0, length)
        shapes.append((count + 1, longest))
        scatter[start : start + length] = range(len(gather), len(gather) + length)
        # Padding follows the sample, where causal attention never looks, so any token will do.
        gather += [*range(start, start + length), *[start] * (longest - length)]
    return Batches(shapes, *(torch.tensor(index).to(device, non_blocking=True) for index in (gather, scatter)))


@functools.lru_cache(maxsize=64)
def bounds_on(bounds: tuple[int, ...], device: torch.device) -> Tensor:
    return torch.tensor(bounds, dtype=torch.int32).to(device, non_blocking=True)
