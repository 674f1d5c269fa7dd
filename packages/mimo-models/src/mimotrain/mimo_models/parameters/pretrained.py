"""Reads a module's starting weights from a pretrained model."""

from dataclasses import replace
from fnmatch import fnmatchcase

import torch
from safetensors import safe_open
from torch import Tensor

from ..errors import ModelError
from ..families.base.whole import WholeFamily
from ..families.user_encoder import UserEncoder
from ..huggingface.adapter_weights import open_weights
from ..huggingface.files import encoder_folder, find_file, read_config
from ..huggingface.module_folders import PROJECTOR_FILE
from ..huggingface.weight_map import KeyFinder
from ..settings import EncoderSettings, LanguageSettings, ModelSettings
from .pieces import Piece, WeightSource

_VOCABULARY = ("embedding.weight", "output.weight")


def pretrained_weights(model: ModelSettings, name: str, initial: WeightSource) -> WeightSource:
    """Returns the weights of a module's `from_pretrained`. A projector gets `initial` ones, unless one there fits."""
    if name == "language":
        return model.language.family.pretrained_weights(model, initial)
    return mapped_weights(model, name, initial)


def mapped_weights(model: ModelSettings, name: str, initial: WeightSource) -> WeightSource:
    """Reads them from the files, by the family's `weight_map`."""
    settings = model.module(name)
    settings.check_pretrained("model.language" if name == "language" else f"model.encoders.{name}")
    source, weight_map = str(settings.from_pretrained), settings.family.weight_map
    whole = WholeFamily.registry.get(read_config(source).model_type)
    has_projector = name != "language" and model.has_pretrained_projector(name)
    if whole and has_projector:
        weight_map = replace(weight_map, outside=whole.projector_keys)
    files = open_weights(source)
    has_projector_file = has_projector and not whole and not model.encoders[name].tower_holds_projector
    if isinstance(settings.family, UserEncoder):  # Its files have its own keys.
        finder = None
    elif unknown := (finder := KeyFinder(weight_map, files.keys)).unknown_keys():
        raise ModelError(f"{source} has the weight {unknown[0]}, for which {settings.family.name} has no place.")

    def read(piece: Piece) -> Tensor:
        own_name = piece.name.removeprefix(f"{name}.")
        if own_name.startswith("projector.") and not has_projector:
            return initial(piece)
        if own_name.startswith("projector.") and has_projector_file:
            return _exported_projector(source, own_name.removeprefix("projector."), piece)
        if weight_map.is_ours_only(own_name):
            return torch.zeros(piece.shape)[piece.box]
        key = finder.key_of(own_name) if finder else own_name.removeprefix("tower.")
        if key is None or key not in files.keys:
            raise ModelError(f"{source} has no weights for {piece.name}.")
        shape = files.shape(key)
        if own_name in _VOCABULARY and shape[0] < piece.shape[0] and shape[1:] == piece.shape[1:]:
            return grown(files.read(key, (slice(None),)), piece)
        if shape != piece.shape:
            raise ModelError(f"{source}'s {key} has the shape {shape}, but {piece.name} needs {piece.shape}.")
        return files.read(key, piece.box)

    return read


def pretrained_rows(settings: LanguageSettings) -> int:
    """Returns the rows of the embedding in `settings.from_pretrained`. An adapter may have added some."""
    return settings.family.pretrained_rows()


def mapped_rows(settings: LanguageSettings) -> int:
    files = open_weights(str(settings.from_pretrained))
    if (key := KeyFinder(settings.family.weight_map, files.keys).key_of("embedding.weight")) not in files.keys:
        raise ModelError(f"{settings.from_pretrained} has no weights for language.embedding.weight.")
    return files.shape(str(key))[0]


def untrained_weights(settings: LanguageSettings | EncoderSettings) -> list[str]:
    """Describes the weights of `settings.from_pretrained` that are left out of training."""
    patterns = settings.family.weight_map.untrained
    keys = open_weights(settings.from_pretrained).keys if settings.from_pretrained and patterns else {}
    return [f"{each} ({purpose})" for each, purpose in patterns.items() if any(fnmatchcase(key, each) for key in keys)]


def _exported_projector(source: str, key: str, piece: Piece) -> Tensor:
    if not (path := find_file(encoder_folder(source), PROJECTOR_FILE)):
        raise ModelError(f"{source} lacks the {PROJECTOR_FILE} that it was exported with.")
    file = safe_open(path, "pt")
    if key not in file.keys() or (values := file.get_tensor(key)).shape != piece.shape:  # noqa: SIM118
        raise ModelError(f"{path} has no weights of the shape {piece.shape} for {piece.name}.")
    return values[piece.box]


def grown(stored: Tensor, piece: Piece) -> Tensor:
    """Returns a piece of an embedding that has gained rows. Each is the mean row, which disturbs a softmax least."""
    rows = piece.box[0]
    added = rows.stop - max(rows.start, len(stored))
    if added <= 0:
        return stored[piece.box]
    mean = sum(part.double().sum(0) for part in stored.split(4096)) / len(stored)
    return torch.cat([stored[rows].float(), torch.as_tensor(mean).float().expand(added, -1)])[:, piece.box[1]]
