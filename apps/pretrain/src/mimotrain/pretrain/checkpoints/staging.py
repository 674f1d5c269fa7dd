"""Copies what is to be saved into host memory, so that training can go on while it is written."""

from collections.abc import Sequence

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor

from mimotrain.pretrain.checkpoints.tensors import part_of


class Staging:
    """Host memory that is kept from one save to the next, because getting it takes longer than filling it.

    torch rounds each pinned allocation up to a power of two. So the memory comes in slabs of such a size, and a box is
    cut where a slab ends.
    """

    def __init__(self, pin: bool, slab_bytes: int = 1 << 26) -> None:
        self._pin, self._slab_bytes = pin, slab_bytes
        self._slabs: dict[tuple[torch.dtype, int], Tensor] = {}

    def copies_of(self, boxes: Sequence[ShardedTensor]) -> list[ShardedTensor]:
        """Returns boxes that hold the same values. Each call needs the same shapes, and overwrites the last's."""
        copies = []
        for dtype in dict.fromkeys(box.dtype for box in boxes):
            copies += self._copies_of([box for box in boxes if box.dtype == dtype], dtype)
        if self._pin:
            torch.cuda.synchronize()
        return copies

    def _copies_of(self, boxes: Sequence[ShardedTensor], dtype: torch.dtype) -> list[ShardedTensor]:
        capacity, total = self._slab_bytes // dtype.itemsize, sum(box.data.numel() for box in boxes)
        for number, start in enumerate(range(0, total, capacity)):
            if (dtype, number) not in self._slabs:
                size = min(capacity, total - start) * dtype.itemsize
                self._slabs[dtype, number] = torch.empty(size, dtype=torch.uint8, pin_memory=self._pin)

        copies, used = [], 0
        for box in boxes:
            first, size = used, box.data.numel()
            while used < first + size:
                end = min(first + size, (used // capacity + 1) * capacity)
                for part in part_of(box, used - first, end - first):
                    number, offset = divmod(used, capacity)
                    memory, count = self._slabs[dtype, number].numpy(), part.data.numel()
                    # Not a view of the slab: torch's writer would clone each view, and keep all the clones to the end.
                    copy = torch.frombuffer(memory, dtype=dtype, count=count, offset=offset * dtype.itemsize)
                    part.data = copy.view(part.local_shape).copy_(part.data, non_blocking=self._pin)
                    copies.append(part)
                    used += count
        return copies
