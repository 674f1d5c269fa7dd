"""Spells out `model.from_pretrained` for an export whose modules have folders of their own, and for a text model."""

from pathlib import Path
from typing import Any

from ..errors import ModelError
from ..lazy import huggingface_hub
from .files import ENCODER_ADAPTERS, base_of, encoder_folder, is_at_hand, raw_config
from .module_folders import ENCODERS_KEY, JOINED, recorded_classes


def module_sources(source: str) -> dict[str, str] | None:
    """Returns each module's `from_pretrained`, or None for a whole model of transformers' or an unreadable one."""
    try:
        base = base_of(source)
    except ModelError:  # Reading the module raises it again.
        return None
    # An adapter's base is the folder of the language model, which has those of the encoders beside it.
    root = str(Path(base).parent) if base != source and ENCODERS_KEY in _local_config(Path(base).parent) else base
    config = raw_config(root)
    if config.get("model_type") != JOINED:
        return {"language": source} if config and "vision_config" not in config else None
    folder = Path(root if Path(root).is_dir() else huggingface_hub.snapshot_download(root))
    names = config.get(ENCODERS_KEY)
    if not (folder / "language").is_dir() or (folder / "model.safetensors").exists():
        raise ModelError(f"{source} has been saved again by transformers. Only the folder that export wrote imports.")
    if not (isinstance(names, list) and all(str(name).replace("-", "_").isidentifier() for name in names)):
        raise ModelError(f"{source} has a value for {ENCODERS_KEY} in its config.json that no export writes.")
    language = str(folder / "language") if base == source else source
    sources = {"language": language}
    for name in names:
        adapter = Path(source, ENCODER_ADAPTERS, name)
        sources[name] = str(adapter if adapter.is_dir() else folder / name)
    return sources


def with_module_sources(model: dict[str, Any], trust_code: bool = False) -> dict[str, Any]:
    """Returns the values of a config's `model` with such a `from_pretrained` moved to the modules.

    Only under `trust_code` does an export choose a class of the user's. Otherwise the values must name it.
    """
    source, language, encoders = (model.get(key) or {} for key in ("from_pretrained", "language", "encoders"))
    if not (isinstance(language, dict) and isinstance(encoders, dict)):
        return model
    has_sizes = "num_layers" in language  # As stored settings and recipes have, which are read without a download.
    own = language.get("from_pretrained")
    if isinstance(own, str) and _local_config(Path(own)).get("model_type") == JOINED:  # Its language model alone.
        model = model | {"language": (language := language | {"from_pretrained": str(Path(own, "language"))})}
    if not isinstance(source, str) or (has_sizes and (language.get("from_pretrained") or not is_at_hand(source))):
        return model
    if not (sources := module_sources(source)):
        return model
    language = {"from_pretrained": sources.pop("language")} | language
    spelt = {name: _encoder(name, folder, encoders.get(name, {}), trust_code) for name, folder in sources.items()}
    others = {name: values for name, values in encoders.items() if name not in spelt}
    return model | {"from_pretrained": None, "language": language, "encoders": spelt | others}


def _encoder(name: str, folder: str, given: object, trust_code: bool) -> object:
    if not isinstance(given, dict) or given.get("from_pretrained", folder) != folder:
        return given
    values = {"from_pretrained": folder} | given
    if isinstance(projector := values.get("projector") or {}, dict):
        values["projector"] = dict(projector)
    folder = encoder_folder(folder)
    for part, recorded in recorded_classes(folder, raw_config(folder)).items():
        section, key = (values, "type") if part == "tower" else (values["projector"], "projector.type")
        if isinstance(section, dict) and not section.get("type"):
            is_file = recorded["type"].partition(":")[0].endswith(".py")
            section["type"] = str(Path(folder).parent / recorded["type"]) if is_file else recorded["type"]
            if not trust_code:
                raise ModelError(
                    f"{Path(folder).parent} has code that is not run unasked. If you trust it, add --trust-code, or "
                    f"name it: model.encoders.{name}.{key}={section['type']}"
                )
    return values


def _local_config(folder: Path) -> dict[str, Any]:
    return raw_config(str(folder)) if (folder / "language").is_dir() else {}
