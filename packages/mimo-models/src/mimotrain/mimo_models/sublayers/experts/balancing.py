"""A rank's routers over a training step: what they note, and the biases that follow from it."""

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from ...parameters.pieces import Piece, WeightSource
from . import EXPERT_BIAS, Experts, ExpertSettings
from .router import Router, StepNotes


def expert_biases(chunks: Iterable[Any]) -> dict[str, Tensor]:
    """Returns the biases in a module's chunks by their logical names. Each is whole, in fp32, on all of its ranks."""
    return {
        f"language.layers.{router.block}.{Experts.name}.{EXPERT_BIAS}": router.expert_bias
        for router in _routers(chunks)
        if router.expert_bias is not None
    }


def fill_expert_biases(chunk: Any, source: WeightSource, device: torch.device) -> None:
    for name, bias in expert_biases([chunk]).items():
        everything = slice(0, len(bias))
        bias.data = source(Piece(name, (len(bias),), (everything,), everything)).to(device, torch.float32, copy=True)


def _routers(chunks: Iterable[Any]) -> list[Router]:
    return [module for chunk in chunks for module in chunk.modules() if isinstance(module, Router)]


class Balancing:
    """Every rank has one, even if it holds no router, since all must add values of the same sizes to a reduction."""

    def __init__(self, settings: ExpertSettings, chunks: Iterable[Any], device: torch.device) -> None:
        self._settings, self._routers, self._device = settings, _routers(chunks), device
        self.begin_passes()

    def begin_passes(self) -> None:
        """Starts new `notes`, so that a step which is run again counts once."""
        shape = self._settings.num_layers, self._settings.num_experts or 0
        load = torch.zeros(shape, dtype=torch.long, device=self._device) if self._settings.bias_update_rate else None
        self.notes = StepNotes({}, load)

    @contextlib.contextmanager
    def noting(self, chunk: Any, real_tokens: int) -> Iterator[None]:
        """Is for a chunk's forward pass over a row, in training. A row of nothing but padding is not noted."""
        chunk.real_tokens = real_tokens
        for router in self._routers:
            router.notes = self.notes if real_tokens else None
        try:
            yield
        finally:
            chunk.real_tokens = None
            for router in self._routers:
                router.notes = None

    def update_biases(self, load: Tensor) -> None:
        """Moves each expert's bias one step towards an even load. `load` is that of `notes`, summed over all ranks."""
        direction = torch.sign(load.sum(1, keepdim=True) - load * load.size(1))
        steps = (direction.float() * self._settings.bias_update_rate).to(self._device, non_blocking=True)
        for router in self._routers:
            router.expert_bias.add_(steps[router.block])
