"""Copies into an export the pretrained weights that training leaves out, such as a head that servers use."""

import json
from collections.abc import Sequence
from fnmatch import fnmatchcase
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from ..errors import ModelError
from ..settings import LanguageSettings
from . import saved_folder
from .files import base_of, raw_config
from .weight_files import WeightFiles


def carry_untrained(language: LanguageSettings, sources: Sequence[str], folder: Path) -> list[str]:
    """Adds them to the model in `folder`, from the first of `sources` that the run can have started from."""
    patterns = language.family.weight_map.untrained
    if not (patterns and language.from_pretrained):
        return []
    named = ", ".join(f"{keys} ({use})" for keys, use in patterns.items())
    for source in sources:
        try:
            language.model_copy(update={"from_pretrained": source}).check_pretrained("model.language")
            files = WeightFiles(base := base_of(source))
            weights = files.as_stored(lambda key: any(fnmatchcase(key, each) for each in patterns))
        except ModelError:
            continue
        if not weights:
            return []
        _add_weights(weights, folder)
        config, wanted = raw_config(base), language.family.weight_map.untrained_config
        text = config.get("text_config") or config
        own = {key: value for key, value in text.items() if any(fnmatchcase(key, each) for each in wanted)}
        saved_folder.add_to_text_config(folder, **own)
        return [f"The weights {named} were not trained, and are those of {source}."]
    return [
        f"It lacks any weights {named}, since the model that the run started from was not found. "
        "Name that in an override of model.language.from_pretrained."
    ]


def _add_weights(weights: dict[str, Tensor], folder: Path) -> None:
    last = max(folder.glob("model*.safetensors"))
    save_file(load_file(last) | weights, larger := last.with_suffix(".larger"), {"format": "pt"})
    larger.replace(last)
    if (path := folder / "model.safetensors.index.json").exists():
        index = json.loads(path.read_bytes())
        index["weight_map"] |= dict.fromkeys(weights, last.name)
        saved_folder.write_json(path, index)
