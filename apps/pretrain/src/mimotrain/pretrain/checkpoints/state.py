"""The weights and Adam moments that a rank holds, as boxes of logical tensors."""

from collections.abc import Iterator, Mapping

from megatron.core.dist_checkpointing import ShardedTensor

from mimotrain.pretrain.checkpoints.tensors import boxes
from mimotrain.pretrain.runtime.optimizer import Optimizer
from mimotrain.pretrain.runtime.protocols import checkpointed_chunks
from mimotrain.schedules import ParallelModule, flat, shards_of


def weight_boxes(modules: Mapping[str, ParallelModule]) -> list[ShardedTensor]:
    """Returns views of the weights that the modules hold. Call this before the optimizer adds its master weights."""
    found: list[ShardedTensor] = []
    for module in modules.values():
        if module.sharded:
            for shard in shards_of(module):
                pieces = checkpointed_chunks(module)[shard.chunk].pieces[shard.name]
                found += boxes("weight", shard.weight, shard.start, shard.shape, pieces)
        else:
            for chunk in checkpointed_chunks(module):
                for name, pieces in chunk.pieces.items():
                    parameter = chunk.get_parameter(name)
                    found += boxes("weight", flat(parameter), 0, parameter.shape, pieces)
    return found


def state_boxes(
    modules: Mapping[str, ParallelModule], optimizer: Optimizer, *, saving: bool
) -> Iterator[ShardedTensor]:
    """Yields views of the master weights and Adam's moments.

    For saving, they are those that no other rank saves. For loading, they are all that this rank's optimizer updates.
    """
    for name, module in modules.items():
        for shard in optimizer.shards[name]:
            if shard.primary if saving else shard.trainable:
                pieces = checkpointed_chunks(module)[shard.chunk].pieces[shard.name]
                for kind, values in {"weight": shard.weight, **optimizer.moments(shard)}.items():
                    yield from boxes(kind, values, shard.start, shard.shape, pieces)


def is_weight(box: ShardedTensor) -> bool:
    """Tells whether a box holds weights, and not moments."""
    return bool(box.key.startswith("weight/"))
