"""Batch size, micro-batch count and step count as functions of consumed samples."""

import math
from dataclasses import KW_ONLY, dataclass

from mimotrain.batchsize.settings import BatchSettings, BatchSizeError


@dataclass(frozen=True)
class BatchSchedule:
    """Holds no progress, so a resumed run needs only its count of consumed samples."""

    settings: BatchSettings
    _: KW_ONLY
    seq_length: int
    data_parallel_size: int

    def __post_init__(self) -> None:
        if min(self.seq_length, self.data_parallel_size) < 1:
            raise BatchSizeError(
                f"seq_length ({self.seq_length}) and data_parallel_size ({self.data_parallel_size}) must be positive."
            )

    def batch_size(self, consumed: int) -> int:
        """Samples in the step that starts after `consumed` samples."""
        return self.settings.global_batch_size

    def micro_batches(self, consumed: int) -> int:
        """Micro-batches that each data-parallel rank runs in that step."""
        return self._split(self.batch_size(consumed))

    def steps_to(self, samples: int) -> int:
        """Steps that it takes to consume at least `samples`."""
        return -(-samples // self.settings.global_batch_size)

    def samples_after(self, steps: int) -> int:
        """Samples consumed by the first `steps` steps."""
        return steps * self.settings.global_batch_size

    def samples_in(self, tokens: int) -> int:
        """Samples that hold at least `tokens`, at `seq_length` tokens each."""
        return -(-tokens // self.seq_length)

    def check(self, consumed: int = 0) -> None:
        """Raise `BatchSizeError` unless the ranks can share every step from `consumed` samples on."""
        self._split(self.batch_size(consumed))

    def _split(self, size: int) -> int:
        micro, ranks = self.settings.micro_batch_size, self.data_parallel_size
        unit = micro * ranks
        if size % unit == 0:
            return size // unit
        # The ways out that keep the global batch come first, because they do not change what is learnt.
        if size % ranks == 0:
            keep = f"Set batch.micro_batch_size={math.gcd(size // ranks, micro)}"
        else:
            keep = f"Use a number of data-parallel ranks that divides {size}"
        below = size - size % unit
        nearest = " or ".join(str(n) for n in (below, below + unit) if n)
        raise BatchSizeError(
            f"batch.global_batch_size {size} is not a multiple of {unit} "
            f"(batch.micro_batch_size {micro} x {ranks} data-parallel rank{'s' * (ranks > 1)}).\n"
            f"{keep}, or change batch.global_batch_size to {nearest}."
        )
