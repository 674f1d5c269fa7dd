"""Copies logical parameters into one of transformers' models."""

import re
from collections.abc import Callable, Collection, Mapping

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..errors import ModelError
from .weight_map import KeyFinder, WeightMap


@torch.no_grad()
def fill_model(
    model: PreTrainedModel, maps: Mapping[str, WeightMap], names: Collection[str], read: Callable[[str], Tensor]
) -> dict[str, Tensor]:
    """Gives the model the modules that `maps` names, and returns its weights by the keys of the published files."""
    theirs, filled = model.state_dict(), set()
    for key, _ in model.named_buffers():
        if key in theirs and theirs[key].is_floating_point():  # An expert bias moves by less than bf16's steps.
            theirs[key] = theirs[key].float()
    for module, weight_map in maps.items():
        finder = KeyFinder(weight_map, theirs)
        for key, value in weight_map.constants.items():
            filled.add(theirs[finder.prefix + key].fill_(value).data_ptr())
        for name in names:
            own_name = name.removeprefix(f"{module}.")
            if own_name != name and not weight_map.is_ours_only(own_name):
                filled.add(_place(name, read(name), finder.key_of(own_name), theirs).data_ptr())
    # By address, because a tied weight has two keys.
    if unfilled := [key for key, values in theirs.items() if values.data_ptr() not in filled]:
        raise ModelError(f"{type(model).__name__} has the weight {unfilled[0]}, which the trained model lacks.")
    for weight_map in maps.values():
        _add_published_prefix(theirs, weight_map)
    return theirs


def _add_published_prefix(theirs: dict[str, Tensor], weight_map: WeightMap) -> None:
    prefix = KeyFinder(weight_map, theirs).prefix
    if not prefix.endswith(weight_map.published_prefix):
        for key in [key for key in theirs if key.startswith(prefix)]:
            theirs[prefix + weight_map.published_prefix + key.removeprefix(prefix)] = theirs.pop(key)


def _place(name: str, values: Tensor, key: str | None, theirs: dict[str, Tensor]) -> Tensor:
    """Copies a logical parameter into transformers' model, and returns the tensor that holds it there."""
    if key and (expert := re.fullmatch(r"(.*\.experts)\.(\d+)\.(gate|up|down)_proj\.weight", key)):
        # transformers stacks a layer's experts, with gate and up one above the other.
        layer, index, part = expert.groups()
        stack = theirs[f"{layer}.{'down' if part == 'down' else 'gate_up'}_proj"]
        matrix = stack[int(index)] if part == "down" else stack[int(index)].chunk(2)[part == "up"]
        matrix.zero_()[: values.size(0), : values.size(1)] = values  # The export may have widened it.
        return stack
    if key is None or key not in theirs:
        raise ModelError(f"transformers' model has no place for {name}.")
    theirs[key][: len(values)] = values
    theirs[key][len(values) :] = values.mean(0)  # The row of a token that the export has added.
    return theirs[key]
