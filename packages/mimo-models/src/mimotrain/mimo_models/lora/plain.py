"""The pass that gives adapters to a plain torch module: a decoder or a tower of transformers'."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from ..errors import ModelError
from ..parameters.tensors import TensorSpecs, unsplit
from . import LORA_A, LORA_B, AdaptableSettings, LinearLayer, LoraSettings
from .dropout import DroppedProduct, draw_masks


class AdaptedLayer(nn.Module):
    """Adds a multiple of B A x to a layer's output. A model that reads its `weight` instead gets the merged one."""

    def __init__(self, layer: Any, kind: LinearLayer, lora: LoraSettings) -> None:
        super().__init__()
        self.layer, self._kind, self._scale, self._dropout = layer, kind, lora.scale, lora.dropout
        self.a = nn.Parameter(torch.empty(lora.rank, kind.shape[1]))
        self.b = nn.Parameter(torch.empty(kind.shape[0], lora.rank))

    @property
    def weight(self) -> Tensor:
        update = self._scale * (self.b @ self.a)
        return self.layer.weight + (update.T if self._kind.transposed else update)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("layer"), name)

    def forward(self, x: Tensor, *more: object) -> Tensor:
        drops = self.training and self._dropout > 0
        if type(self.layer) in (nn.Linear, Conv1D):
            output = self.layer(x)
            middle = self._dropped(x) if drops else F.linear(x, self.a)
            return output.add(F.linear(middle, self.b), alpha=self._scale)
        output = torch.func.functional_call(self.layer, {"weight": self.weight}, (x, *more))  # It may do anything.
        return self._with_dropout(output, x) if drops else output

    def _dropped(self, x: Tensor) -> Tensor:
        return DroppedProduct.apply(x, self.a, draw_masks(x, 1, self._dropout), self._dropout)

    def _with_dropout(self, output: object, x: Tensor) -> Tensor:
        """Takes the output under the merged weight, and adds the difference that dropout makes to the adapter's."""
        if not (isinstance(output, Tensor) and output.shape == (*x.shape[:-1], len(self.b))):
            raise ModelError(
                f"lora.dropout does not work with {self._kind.target}, because {type(self.layer).__name__} is not one "
                "product of a matrix. Leave it out of lora.targets, or remove the dropout."
            )
        return output.add(F.linear(self._dropped(x) - F.linear(x, self.a), self.b), alpha=self._scale)


def add_plain_adapters(chunk: nn.Module, specs: TensorSpecs, settings: AdaptableSettings) -> TensorSpecs:
    """Wraps a frozen chunk's target layers. Takes the specs of its tensors, and returns the new ones."""
    assert settings.lora
    lora, layers, specs = settings.lora, settings.linear_layers, dict(specs)
    keys = {name: key for key, spec in specs.items() for name in spec.shapes}
    for name, (outputs, inputs) in settings.adapted_layers.items():
        path = keys[f"{name}.weight"].removesuffix(".weight")
        layer = chunk.get_submodule(path)
        for own, _ in layer.named_parameters():
            specs[f"{path}.layer.{own}"] = specs.pop(f"{path}.{own}")
        specs[f"{path}.a"] = unsplit(name + LORA_A, lora.rank, inputs, hidden_matrices=1)
        specs[f"{path}.b"] = unsplit(name + LORA_B, outputs, lora.rank, hidden_matrices=1)
        chunk.set_submodule(path, AdaptedLayer(layer, layers[name], lora))
    return specs
