"""Samples that fork: a prompt and one answer, and then another answer, which sees the prompt and not the first."""

import functools
from itertools import accumulate, pairwise
from typing import NamedTuple

import torch
from torch import Tensor

type Forks = tuple[tuple[int, int], ...]
"""For each of a row's samples: where its shared tokens end, and where its second branch starts, in the row."""


class Unforked(NamedTuple):
    """A row in which each branch is a whole sample, for a mixer that cannot share their start."""

    bounds: tuple[int, ...]
    order: Tensor
    """Each token's place in the forked row."""
    back: Tensor
    """The first place here of each token of the forked row."""


@functools.lru_cache(maxsize=64)  # Every layer asks for the same row.
def unforked(bounds: tuple[int, ...], forks: Forks, device: torch.device) -> Unforked:
    samples, back = list[list[int]](), list[int]()
    for number, (start, end) in enumerate(pairwise(bounds)):
        shared, second = forks[number] if number < len(forks) else (end, end)
        before = sum(map(len, samples))
        samples.append([*range(start, second)])
        back += range(before, before + second - start)
        if second < end:
            samples.append([*range(start, shared), *range(second, end)])
            back += range(before + second - start + shared - start, before + end - start + shared - start)
    indices = [place for sample in samples for place in sample], back
    on_device = (torch.tensor(index).to(device, non_blocking=True) for index in indices)
    return Unforked(tuple(accumulate(map(len, samples), initial=0)), *on_device)
