"""megatron-core's data-parallel wrappers. Under each, a step's gradients are summed over ranks, never averaged."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.process_groups_config import ProcessGroupCollection


@dataclass(frozen=True)
class ParallelModule:
    """This rank's part of the language model or of an encoder."""

    chunks: list[Any]
    """Wrapped: what is called, and what the optimizer is given."""
    unwrapped: list[Any]
    groups: ProcessGroupCollection

    @property
    def trainable(self) -> bool:
        return any(parameter.requires_grad for chunk in self.unwrapped for parameter in chunk.parameters())


def wrap(chunks: Sequence[Any], groups: ProcessGroupCollection) -> ParallelModule:
    """Wraps a module's chunks, each of which has a `TransformerConfig` as its `config`."""
    config = DistributedDataParallelConfig(grad_reduce_in_fp32=True)
    wrapped = [DistributedDataParallel(chunk.config, config, chunk, pg_collection=groups) for chunk in chunks]
    return ParallelModule(wrapped, list(chunks), groups)
