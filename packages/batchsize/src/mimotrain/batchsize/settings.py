"""The `batch` section of a config."""

from pydantic import BaseModel, ConfigDict, PositiveInt


class BatchSizeError(ValueError):
    """A batch size that the ranks cannot share."""


class BatchSettings(BaseModel):
    """How many samples a step takes, and how many of them a rank computes at a time."""

    model_config = ConfigDict(frozen=True, extra="forbid", use_attribute_docstrings=True)

    micro_batch_size: PositiveInt
    """Samples in one forward pass of one data-parallel rank. It sets memory and speed, never the result."""
    global_batch_size: PositiveInt
    """Samples in one step, over all ranks."""
