"""The weights and Adam moments that a rank holds, as boxes of logical tensors."""

from collections.abc import Iterator, Mapping

from megatron.core.dist_checkpointing import ShardedTensor

from mimotrain.pretrain.checkpoints.tensors import boxes
from mimotrain.pretrain.optimizer import Optimizer
from mimotrain.schedules import ParallelModule


def state_boxes(
    modules: Mapping[str, ParallelModule], optimizer: Optimizer, *, saving: bool
) -> Iterator[ShardedTensor]:
    """For saving, what no other rank saves. For loading, what the optimizer owns; the model has its weights."""
    for name, module in modules.items():
        for shard in optimizer.shards[name]:
            if shard.primary if saving else shard.trainable:
                pieces = module.unwrapped[shard.chunk].pieces[shard.name]
                for kind, values in {"weight": shard.weight, **optimizer.moments(shard)}.items():
                    yield from boxes(kind, values, shard.start, shard.shape, pieces)
