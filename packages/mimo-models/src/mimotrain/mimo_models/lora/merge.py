"""Adds LoRA's adapters into the weights that they adapt, for an export or a new stage."""

import functools
import math
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..description import ModelDescription
from ..errors import ModelError
from ..parameters.pieces import Piece, WeightSource
from ..settings import ModelSettings
from . import LORA_A, LORA_B, LORA_ROWS
from .convert import with_new_adapters


@dataclass(frozen=True)
class StoredWeights:
    """A run's logical parameters, with what it takes to merge its adapters."""

    model: ModelSettings
    new_tokens: tuple[int, ...]
    names: Collection[str]
    read: Callable[[str], Tensor]
    """Returns a whole logical parameter by its name."""

    def merged(self, name: str) -> Tensor:
        """Returns a whole parameter, with what LoRA has learnt for it."""
        layer, values = name.removesuffix(".weight"), self.read(name)
        module, _, own_name = layer.partition(".")
        settings = self.model.module(module)
        if (lora := settings.lora) and layer + LORA_A in self.names:
            a, b = self.read(layer + LORA_A), self.read(layer + LORA_B)
            transposed = settings.linear_layers[own_name].transposed
            return values.addmm(*((a.T, b.T) if transposed else (b, a)), alpha=lora.scale)
        if layer + LORA_ROWS in self.names:
            return values.index_copy(0, torch.tensor(self.new_tokens), self.read(layer + LORA_ROWS))
        return values

    def rounding_notes(self, dtype: torch.dtype) -> list[str]:
        """Tells how much of the adapters' update is lost when the merged weights are rounded to `dtype`."""
        if dtype.itemsize >= 4:
            return []
        squared_update = squared_error = changed = unmoved = 0.0
        for name in (each.removesuffix(LORA_A) + ".weight" for each in self.names if each.endswith(LORA_A)):
            before, after = self.read(name), self.merged(name)
            update, kept = after - before, after.to(dtype).float() - before.to(dtype).float()
            squared_update += float(update.square().sum())
            squared_error += float((kept - update).square().sum())
            changed += int(update.count_nonzero())
            unmoved += int(((update != 0) & (kept == 0)).sum())
        if not squared_update:
            return []
        return [
            f"Rounding to {str(dtype).removeprefix('torch.')} undid LoRA's update in {unmoved / changed:.0%} of the "
            f"weights that it changed, and the error is {math.sqrt(squared_error / squared_update):.0%} of the "
            "update's size. To keep all of it, export with --adapter, or with --dtype float32 and load it in float32."
        ]

    def for_new_stage(self, description: ModelDescription, module: str, seed: int) -> WeightSource:
        """Returns the weights of a module that starts from these, whatever LoRA settings either has."""
        go_on = set[str]()
        if self.model.module(module).has_same_adapters(description.settings.module(module)):
            go_on = {name for name in self.names if name.endswith((LORA_A, LORA_B))}
        source = {"from_pretrained": description.settings.language.from_pretrained}  # Any remote code is there now.
        model = self.model.model_copy(update={"language": self.model.language.model_copy(update=source)})
        merging = replace(self, model=model, names=set(self.names) - go_on)
        whole = functools.lru_cache(maxsize=3)(merging.merged)  # The pieces of query, key and value take turns.
        buffers = description.settings.language.family.buffer_names if module == "language" else ()

        def stored(piece: Piece) -> Tensor:
            if piece.name in buffers:  # They are restored afterwards.
                return torch.zeros(piece.shape)
            if (shape := tuple(whole(piece.name).shape) if piece.name in self.names else None) != piece.shape:
                raise ModelError(f"the checkpoint's {piece.name} has the shape {shape}, and not {piece.shape}.")
            return whole(piece.name)[piece.box]

        fresh = with_new_adapters(stored, seed, description)
        return lambda piece: stored(piece) if piece.name in go_on else fresh(piece)
