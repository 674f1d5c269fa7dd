"""The weights and the optimizer's moments that a rank holds, as boxes of logical tensors, and a hash of the weights."""

import hashlib
import heapq
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Protocol, cast

import torch
from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor

from mimotrain.mimo_models import LanguageSettings, Piece, expert_biases
from mimotrain.pgroups import World
from mimotrain.pretrain.checkpoints.tensors import boxes, whole_box
from mimotrain.pretrain.runtime.optimizer import Optimizer
from mimotrain.schedules import ParallelModule, Shard, flat, shards_of

_PART_ELEMENTS = 1 << 23
"""A larger shard is dealt out in several parts."""
_ODD = (-0x61C8864680B583EB, -0x40A7B892E31B1A47, -0x6B2FB644ECCEEE15)
"""SplitMix64's multipliers, as int64."""


class _Chunk(Protocol):
    """A chunk whose parameters can be saved and loaded under any layout."""

    pieces: Mapping[str, Sequence[Piece]]
    """For each parameter, by name, the parts of logical parameters that it holds."""


class _LanguageChunk(Protocol):
    settings: LanguageSettings


def held_shards(
    modules: Mapping[str, ParallelModule], optimizer: Optimizer, *, trainable: bool
) -> Iterator[tuple[str, Shard, Sequence[Piece]]]:
    """Yields this rank's trained or else frozen shards, each with its module's name and its parameter's pieces."""
    for name, module in modules.items():
        for shard in optimizer.shards[name]:
            if shard.trainable == trainable:
                yield name, shard, _pieces(module, shard)


def weight_boxes(modules: Mapping[str, ParallelModule]) -> list[ShardedTensor]:
    """Returns views of the weights that the modules hold. Call this before the optimizer adds its master weights."""
    found: list[ShardedTensor] = []
    for module in modules.values():
        found += _bias_boxes(module)
        if module.sharded:
            for shard in shards_of(module):
                found += boxes("weight", shard.weight, shard.start, shard.shape, _pieces(module, shard))
        else:
            for chunk in module.unwrapped:
                for name, parameter in chunk.named_parameters():
                    found += boxes("weight", flat(parameter), 0, parameter.shape, cast(_Chunk, chunk).pieces[name])
    return found


def state_boxes(modules: Mapping[str, ParallelModule], optimizer: Optimizer) -> Iterator[ShardedTensor]:
    """Yields views of all the master weights and moments that this rank's optimizer updates."""
    for _, shard, pieces in held_shards(modules, optimizer, trainable=True):
        for kind, values in _tensors(shard, optimizer).items():
            yield from boxes(kind, values, shard.start, shard.shape, pieces)


def own_boxes(
    modules: Mapping[str, ParallelModule], optimizer: Optimizer, *, trainable: bool, with_moments: bool = True
) -> list[ShardedTensor]:
    """Returns views of this rank's share of the trained weights and their moments, or else of the frozen weights.

    No other rank has the same boxes in its share. Replicas of a shard deal its rows out among themselves.
    """
    found: list[ShardedTensor] = []
    loads: dict[tuple[str, int], list[tuple[int, int]]] = {}  # Experts have another number of replicas.
    for name, shard, pieces in held_shards(modules, optimizer, trainable=trainable):
        if shard.replica is None:
            continue
        (own, replicas), length, row = shard.replica, len(shard.weight), shard.shape[1:].numel()
        lightest = loads.setdefault((name, replicas), [(0, replica) for replica in range(replicas)])
        size = length if replicas == 1 else max(1, _PART_ELEMENTS // row) * row
        for start in range(0, length, size):
            load, replica = lightest[0]
            heapq.heapreplace(lightest, (load + min(size, length - start), replica))
            if replica == own:
                for kind, values in (_tensors(shard, optimizer) if with_moments else {"weight": shard.weight}).items():
                    found += boxes(kind, values[start : start + size], shard.start + start, shard.shape, pieces)
    # Expert biases take no gradient, but frozen weights are stored once for all of a run's checkpoints.
    for module in modules.values():
        is_first = module.groups.tp.rank() == module.groups.dp_cp.rank() == 0
        if is_first and (biases := _bias_boxes(module)):
            settings = cast(_LanguageChunk, module.unwrapped[0]).settings
            found += biases if settings.trains_own_weights == trainable else []
    return found


def _bias_boxes(module: ParallelModule) -> list[ShardedTensor]:
    return [whole_box(name, bias) for name, bias in expert_biases(module.unwrapped).items()]


def _tensors(shard: Shard, optimizer: Optimizer) -> dict[str, Tensor]:
    return {"weight": shard.weight, **optimizer.moments(shard)}


def _pieces(module: ParallelModule, shard: Shard) -> Sequence[Piece]:
    return cast(_Chunk, module.unwrapped[shard.chunk]).pieces[shard.name]


def weights_hash(own: Iterable[ShardedTensor], world: World) -> str:
    """Returns 16 hexadecimal digits, the same in any layout. Every rank calls this, with weights that no other has.

    It is the sum, modulo 2^64, of a mix of each weight's bits, name and position. So it tells runs apart, but is no
    defence against a forgery.
    """
    return _digits(world.all_gather(sum(map(_box_hash, own))).values())


def tensor_hashes(own: Iterable[ShardedTensor], world: World) -> dict[str, str]:
    """Returns the `weights_hash` of each logical parameter alone, by its name. Every rank calls this."""
    parts: dict[str, list[int]] = {}
    for theirs in world.all_gather([(box.key, _box_hash(box)) for box in own]).values():
        for key, part in theirs:
            parts.setdefault(key.removeprefix("weight/"), []).append(part)
    return {name: _digits(parts[name]) for name in sorted(parts)}


def tensor_hash(name: str, values: Tensor) -> str:
    """Returns what `tensor_hashes` does, for a whole logical parameter."""
    return _digits([_box_hash(whole_box(name, values))])


def _digits(parts: Iterable[int]) -> str:
    return f"{sum(parts) % 2**64:016x}"


def _box_hash(box: ShardedTensor) -> int:
    total = torch.zeros((), dtype=torch.int64, device=box.data.device)
    name = int.from_bytes(hashlib.sha256(box.key.encode()).digest()[:7])
    values, first, *inner = torch.atleast_1d(box.data), *_positions(box)
    within_row = sum(inner, torch.zeros_like(first[:1]))
    rows = max(1, (1 << (24 if values.is_cuda else 16)) // max(1, math.prod(values.shape[1:])))
    for part, starts in zip(values.split(rows), first.split(rows), strict=True):
        words = (starts + within_row).add_(name).mul_(_ODD[0]).add_(part.float().view(torch.int32))
        for multiplier in _ODD[1:]:
            words.bitwise_xor_(words >> 31).mul_(multiplier)
        total += words.sum()
    return int(total)


def _positions(box: ShardedTensor) -> list[Tensor]:
    """Returns a tensor for each axis. Their broadcast sum is each element's index in the flattened logical tensor."""
    shape, axes = box.global_shape or (1,), []
    for axis, (start, size) in enumerate(zip(box.global_offset or (0,), box.local_shape or (1,), strict=True)):
        indices = torch.arange(start, start + size, device=box.data.device) * math.prod(shape[axis + 1 :])
        axes.append(indices.view(-1, *[1] * (len(shape) - axis - 1)))
    return axes
