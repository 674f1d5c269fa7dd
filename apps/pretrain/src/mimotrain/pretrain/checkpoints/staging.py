"""Copies what is to be saved into host memory, so that training can go on while it is written."""

from collections.abc import Sequence

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor


class Staging:
    """Host memory that is kept from one save to the next, because getting it takes longer than filling it."""

    def __init__(self, pin: bool) -> None:
        self._pin = pin
        self._copies: list[Tensor] = []

    def take_over(self, boxes: Sequence[ShardedTensor]) -> None:
        """Points the boxes at copies of their data. Each call needs the same shapes, and overwrites the last's."""
        if not self._copies:
            self._copies = [torch.empty(box.data.shape, dtype=box.dtype, pin_memory=self._pin) for box in boxes]
        for box, copy in zip(boxes, self._copies, strict=True):
            box.data = copy.copy_(box.data, non_blocking=self._pin)
        if self._pin:
            torch.cuda.synchronize()
