"""Describes which part of each step's data one rank needs."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import torch


@dataclass(frozen=True)
class EncoderShare:
    """A rank's part in an encoder that has a layout of its own."""

    replicas: int
    """The encoder's data-parallel size."""
    replica: int | None
    """The one that this rank belongs to, if any."""
    decodes: bool
    """Whether this rank needs its replica's inputs, as only the first pipeline stage does."""

    def __post_init__(self) -> None:
        if not 0 <= (self.replica or 0) < self.replicas:
            raise ValueError(f"replicas must be positive, and replica None or one of them: got {self}")


@dataclass(frozen=True)
class Share:
    """A rank's part in the language model, and in each encoder."""

    replicas: int = 1
    """The language model's data-parallel size."""
    replica: int | None = 0
    """None on a rank that holds no part of the language model."""
    micro_batch_size: int = 1
    pad_multiple: int = 1
    """What the length of every row must be a multiple of."""
    count_multiple: int = 1
    """What the number of micro-batches must be a multiple of. Empty ones make it up."""
    decode: frozenset[str] = frozenset()
    """The encoders whose media this rank decodes ahead for its own micro-batches, and reports failures for."""
    routed: Mapping[str, EncoderShare] = field(default_factory=dict)
    """The encoders with a layout of their own, on every rank. `decode` does not apply to them."""
    gpu: bool | None = None
    """Whether this rank trains on a GPU, and so gets pinned tensors. Default: whether it has started CUDA."""
    fixed_micro_batches: bool = False
    """Whether a step's micro-batches must be the same for any number of replicas, which balances those less well."""
    micro_batch_tokens: int | None = None
    """Replaces `micro_batch_size`: rows are filled up to this length, before padding. A longer sample is alone."""
    media_dtype: torch.dtype | None = None
    """The type that floating-point media are given as they are decoded. By default, they stay as `prepare` has them."""
    mark_repeats: frozenset[str] = frozenset()
    """The encoders whose items come with `repeats`, so that one which occurs again in the step can be encoded once."""

    def __post_init__(self) -> None:
        sizes = (self.micro_batch_size, self.pad_multiple, self.count_multiple)
        if self.micro_batch_tokens is not None and self.micro_batch_tokens < 1:
            raise ValueError(f"micro_batch_tokens must be positive: got {self}")
        if not 0 <= (self.replica or 0) < self.replicas or min(sizes) < 1:
            raise ValueError(f"sizes must be positive, and replica one of the replicas: got {self}")
