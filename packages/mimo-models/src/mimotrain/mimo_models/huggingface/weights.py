"""Reads pieces of a pretrained model's weights, straight from its files."""

import functools
import json
import pickle
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from ..parameters.pieces import Piece
from ..parameters.weights import WeightSource
from ..settings import EncoderSettings, LanguageSettings, ModelError
from .files import find_file, read_config
from .keys import Keys
from .reading import check_against_source


def pretrained_weights(name: str, settings: LanguageSettings | EncoderSettings, initial: WeightSource) -> WeightSource:
    """The weights of `settings.from_pretrained`. A projector gets `initial` ones, unless the model has one."""
    check_against_source(name, settings)
    source = str(settings.from_pretrained)
    files = _files_by_key(source)
    keys = Keys(settings.modality if isinstance(settings, EncoderSettings) else "language", files)
    has_projector = read_config(source).model_type == "llava"
    opened = functools.lru_cache(maxsize=1)(functools.partial(_open, source))  # Mapped, not read, one at a time.

    def read(piece: Piece) -> Tensor:
        if piece.name.startswith(f"{name}.projector.") and not has_projector:
            return initial(piece)
        if (key := keys.of(piece.name)) is None:
            if piece.name.endswith(".key.bias") and name != "language":
                return torch.zeros(piece.shape)[piece.box]  # Whisper has none: a softmax ignores it.
            raise ModelError(f"{source} has no weights for {piece.name}.")
        stored = opened(files[key])[key]
        shape = tuple(stored.shape if isinstance(stored, Tensor) else stored.get_shape())
        if shape != piece.shape:
            raise ModelError(f"{source}'s {key} has the shape {shape}, but {piece.name} needs {piece.shape}.")
        return stored[piece.box]

    return read


def _files_by_key(source: str) -> dict[str, str]:
    for name in ("model.safetensors", "pytorch_model.bin"):
        if find_file(source, name):
            return dict.fromkeys(_open(source, name), name)
        if index := find_file(source, f"{name}.index.json"):
            return json.loads(index.read_text())["weight_map"]
    raise ModelError(f"{source} has no weights: neither model.safetensors nor pytorch_model.bin, whole or in shards.")


def _open(source: str, name: str) -> dict[str, Any]:
    path: Path | None = find_file(source, name)
    if not path:
        raise ModelError(f"{source} lacks {name}, which its index names.")
    try:
        if path.suffix == ".bin":
            return torch.load(path, map_location="cpu", mmap=True, weights_only=True)
        file = safe_open(path, "pt")
        return {key: file.get_slice(key) for key in file.keys()}  # noqa: SIM118
    except (SafetensorError, RuntimeError, pickle.UnpicklingError) as error:
        raise ModelError(f"{path} cannot be read: {str(error).partition(chr(10))[0]}") from None
