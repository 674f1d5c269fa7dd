"""Overlaps the distributed optimizer's gathering of updated weights with the next forward pass.

megatron-core gathers a bucket at a time: waiting for one starts the next. Reducing the gradients marks every bucket
as due again, so the first passes after a step gather, whether they train or evaluate, and no others do.
"""

from collections.abc import Iterable, Iterator
from functools import partial

import torch
from megatron.core.distributed import DistributedDataParallel
from megatron.core.distributed.param_and_grad_buffer import _ParamAndGradBucketGroup
from torch.nn import Module, ModuleList, Parameter


class OverlappingDDP(DistributedDataParallel):
    """megatron-core's DDP under `overlap_param_gather`, with one forward pre-hook per layer.

    Its own hooks sit on every module. They would cost the host time in each micro-batch, and break compiled graphs.
    """

    def enable_forward_pre_hook(self) -> None:
        for module, parameters in _declared_units(self.module) or _units(self.module):
            buckets = dict.fromkeys(self.param_to_bucket_group[p] for p in parameters if p.requires_grad)
            if buckets:
                module.register_forward_pre_hook(partial(_wait_for, list(buckets)))

    def start_param_gather(self) -> None:
        """Starts on the bucket that is needed first, so that it overlaps with encoders and earlier stages too."""
        for buckets in (self.bucket_groups, self.expert_parallel_bucket_groups):
            if buckets and not buckets[-1].param_gather_dispatched:  # They are in the order of the backward pass.
                buckets[-1].start_param_sync()

    def finish_param_gather(self) -> None:
        """Gathers whatever is still due, and waits for it."""
        _wait_for(reversed(self.expert_parallel_bucket_groups + self.bucket_groups))


def _declared_units(chunk: Module) -> list[tuple[Module, Iterable[Parameter]]]:
    """Returns a chunk's `fsdp_units`, after the chunk itself with all other parameters, which it may read anywhere."""
    if (kinds := getattr(chunk, "fsdp_units", None)) is None:
        return []
    layers = [module for module in chunk.modules() if type(module) in kinds]
    inside = {parameter for layer in layers for parameter in layer.parameters()}
    others = [parameter for parameter in chunk.parameters() if parameter not in inside]
    return [(chunk, others), *((layer, layer.parameters()) for layer in layers)]


def _units(module: Module) -> Iterator[tuple[Module, Iterable[Parameter]]]:
    """Yields each layer with all of its parameters, and each module outside the layers with its own."""
    yield module, module.parameters(recurse=False)
    for child in module.children():
        if isinstance(child, ModuleList):
            yield from ((layer, layer.parameters()) for layer in child)
        else:
            yield from _units(child)


@torch.compiler.disable
def _wait_for(buckets: Iterable[_ParamAndGradBucketGroup], *unused: object) -> None:
    for bucket in buckets:
        bucket.finish_param_sync()
