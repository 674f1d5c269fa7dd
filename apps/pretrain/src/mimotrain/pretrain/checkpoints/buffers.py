"""Saves and restores the buffers of the user's classes and of transformers' decoders, and notices any change."""

import io
from collections.abc import Iterator, Mapping
from typing import Protocol, runtime_checkable

import torch

from mimotrain.mimo_models import Buffer, Buffers, has_same_bits
from mimotrain.pgroups import World
from mimotrain.pretrain.checkpoints.starting_point import StartingPoint
from mimotrain.pretrain.checkpoints.store import Checkpoint
from mimotrain.pretrain.terminal import warn
from mimotrain.schedules import ParallelModule

_FILE = "buffers.pt"

type Modules = Mapping[str, ParallelModule]


@runtime_checkable
class _HoldsBuffers(Protocol):
    """A chunk whose buffers do not follow from its settings."""

    def own_buffers(self) -> Buffers: ...

    def set_buffers(self, buffers: Buffers, /) -> None: ...


def stored_buffers(checkpoint: Checkpoint | None) -> Buffers:
    """Returns the buffers in a checkpoint. Formats 1 and 2 have none."""
    if not (checkpoint and _FILE in checkpoint.manifest.files):
        return {}
    return _decoded((checkpoint.path / _FILE).read_bytes())


def starting_buffers(start: StartingPoint) -> Buffers:
    """Returns the buffers of the modules that come from a checkpoint."""
    return {name: each for name, each in stored_buffers(start.checkpoint).items() if _module(name) in start.modules}


def restore_buffers(modules: Modules, start: StartingPoint) -> None:
    """Gives the checkpoint's buffers to this rank's modules that come from it."""
    stored = starting_buffers(start)
    for name, module in modules.items():
        if name in start.modules and isinstance(chunk := module.unwrapped[0], _HoldsBuffers):
            chunk.set_buffers(stored)
    if lacking := [name for name in _first_copies(modules) if _module(name) in start.modules and name not in stored]:
        warn(
            f"the checkpoint has no values for the buffers {', '.join(lacking)}, so they are as their class makes "
            "them. If it draws them at random, they are not those that were trained with."
        )


def gathered_buffers(modules: Modules, world: World) -> Buffers:
    """Returns host copies of all modules' buffers, as the first rank of each has them. Every rank must call this."""
    own = _first_copies(modules)
    parts = world.all_gather(_encoded(own) if own else None)  # megatron-core keeps pickle from loading tensors.
    return {name: each for part in parts.values() for name, each in _decoded(part).items()}


def buffer_files(buffers: Buffers) -> dict[str, bytes]:
    """Returns the content of a checkpoint's file of buffers by its name, if there are any."""
    return {_FILE: _encoded(buffers)} if buffers else {}


def _encoded(buffers: Buffers) -> bytes:
    # Copies, because torch saves all of the memory that a view lies in.
    plain = {name: (values.to("cpu", copy=True), persistent) for name, (values, persistent) in buffers.items()}
    torch.save(plain, content := io.BytesIO())
    return content.getvalue()


def _decoded(content: bytes) -> Buffers:
    return {name: Buffer(*each) for name, each in torch.load(io.BytesIO(content), weights_only=True).items()}


class BufferWatch:
    """Warns, once, that training has changed a buffer. Each rank then has values of its own, from its own items."""

    def __init__(self, modules: Modules, world: World, is_bitwise: bool) -> None:
        self._modules, self._world, self._is_bitwise = modules, world, is_bitwise
        self._first = {name: buffer.values.clone() for name, buffer in _held(modules)}
        self._has_warned = False

    def warnings(self) -> list[str]:
        """Every rank must call this, and all get the same answer."""
        if self._has_warned:
            return []
        own = [
            name
            for name, (values, _) in _held(self._modules)
            if name not in self._first or not has_same_bits(values, self._first[name].to(values.device))
        ]
        if not (changed := sorted({name for names in self._world.all_gather(own or None).values() for name in names})):
            return []
        self._has_warned, self._first = True, {}
        promise = "the run is not bitwise" if self._is_bitwise else "the result depends on the layout"
        return [
            f"training has changed the buffers {', '.join(changed)}. Each rank changes its own copy, and a checkpoint "
            f"has the first rank's. If the features depend on those changes, {promise}, and cached features go stale."
        ]


def _held(modules: Modules) -> Iterator[tuple[str, Buffer]]:
    for module in modules.values():
        if isinstance(chunk := module.unwrapped[0], _HoldsBuffers):
            yield from chunk.own_buffers().items()


def _first_copies(modules: Modules) -> dict[str, Buffer]:
    """Returns the buffers of which no earlier rank has a copy."""
    first = {name: each for name, each in modules.items() if each.groups.tp.rank() == each.groups.dp_cp.rank() == 0}
    return dict(_held(first))


def _module(name: str) -> str:
    return name.partition(".")[0]
