"""Reads a module's starting weights from a pretrained model."""

from dataclasses import replace
from fnmatch import fnmatchcase

import torch
from torch import Tensor

from ..errors import ModelError
from ..families.base.whole import WholeFamily
from ..huggingface.files import read_config
from ..huggingface.stacked_experts import UnstackedFiles
from ..huggingface.weight_files import WeightFiles
from ..huggingface.weight_map import KeyFinder
from ..settings import EncoderSettings, LanguageSettings
from .filling import WeightSource
from .pieces import Piece

_FREE_KEYS = {"feature_layer", "keep_class_token", "max_position_embeddings"}
"""A pretrained model gives defaults for these, which a config may change."""


def pretrained_weights(name: str, settings: LanguageSettings | EncoderSettings, initial: WeightSource) -> WeightSource:
    """Returns the weights of `settings.from_pretrained`. A projector gets `initial` ones, unless the model has one."""
    check_against_source(name, settings)
    source, weight_map = str(settings.from_pretrained), settings.family.weight_map
    whole = WholeFamily.by_model_type().get(read_config(source).model_type)
    if whole and name != "language":
        weight_map = replace(weight_map, outside=whole.projector_keys)
    files = UnstackedFiles(source)
    finder = KeyFinder(weight_map, files.keys)
    if unknown := finder.unknown_keys():
        raise ModelError(f"{source} has the weight {unknown[0]}, for which {settings.family.name} has no place.")

    def read(piece: Piece) -> Tensor:
        own_name = piece.name.removeprefix(f"{name}.")
        if own_name.startswith("projector.") and not whole:
            return initial(piece)
        if weight_map.lacks(own_name):
            return torch.zeros(piece.shape)[piece.box]
        if (key := finder.key_of(own_name)) is None or key not in files.keys:
            raise ModelError(f"{source} has no weights for {piece.name}.")
        if (shape := files.shape(key)) != piece.shape:
            raise ModelError(f"{source}'s {key} has the shape {shape}, but {piece.name} needs {piece.shape}.")
        return files.read(key, piece.box)

    return read


def untrained_weights(settings: LanguageSettings | EncoderSettings) -> list[str]:
    """Describes the weights of `settings.from_pretrained` that are left out of training, and so of an export."""
    patterns = settings.family.weight_map.untrained
    keys = WeightFiles(settings.from_pretrained).keys if settings.from_pretrained and patterns else {}
    return [f"{each} ({purpose})" for each, purpose in patterns.items() if any(fnmatchcase(key, each) for key in keys)]


def check_against_source(name: str, settings: LanguageSettings | EncoderSettings) -> None:
    """Raises unless the settings describe the model that they name as `from_pretrained`."""
    source, key = str(settings.from_pretrained), "model.language" if name == "language" else f"model.encoders.{name}"
    ours, theirs = dict(settings) | settings.derived, settings.read_pretrained(source)
    if theirs.get("rope_scaling", True) is None:  # Adding it is how a model's context is made longer.
        del theirs["rope_scaling"]
    for field in sorted(theirs.keys() - _FREE_KEYS):
        if ours[field] != theirs[field]:
            raise ModelError(f"{key}.{field} is {ours[field]}, but {source} has {theirs[field]}. Give that value.")
