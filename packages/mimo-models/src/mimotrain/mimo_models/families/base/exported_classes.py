"""Gives a class of the user's the options and buffers that it has in the export which an encoder starts from."""

from typing import TYPE_CHECKING, Any

from ...errors import ModelError
from ...huggingface.files import encoder_folder, find_file, is_at_hand, raw_config, read_config
from ...huggingface.module_folders import OWN_CLASS, PART_FILES, RecordedEncoder, buffers_file, recorded_classes
from ...module_settings import merged
from ...parameters.buffers import Buffer
from .user_code import is_class_name, name_of

if TYPE_CHECKING:
    from .encoder_settings import EncoderSettings


def with_exported_options(values: dict[str, Any]) -> dict[str, Any]:
    """Completes an encoder's values by what its `from_pretrained` records for the classes that they name."""
    if not ((source := values.get("from_pretrained")) and isinstance(source, str)):
        return values
    config = raw_config(encoder_folder(source))
    classes, is_own = recorded_classes(source, config), is_class_name(str(name_of(values.get("type"))))
    if is_own and config.get("model_type") != OWN_CLASS:
        raise ModelError("from_pretrained does nothing for your own class, unless it names that class in an export")
    if not is_own and config.get("model_type") == OWN_CLASS:
        raise ModelError(f"{source} has the weights of a class of your own. Name that class in type")
    if is_own:
        options = {"options": classes["tower"]["options"]} if "tower" in classes else {}
        values = merged(RecordedEncoder.read(read_config(source)) | options, values)
    given, projector = values.get("projector"), classes.get("projector")
    if projector and isinstance(given, dict) and _is_same(str(name_of(given.get("type"))), projector):
        values = values | {"projector": merged({key: projector[key] for key in ("options", "pool")}, given)}
    return values


def has_exported_projector(settings: "EncoderSettings") -> bool:
    """Tells whether the projector is a class of the user's whose weights are in the encoder's `from_pretrained`."""
    ours = settings.projector
    theirs = _classes(str(settings.from_pretrained)).get("projector") if is_class_name(ours.type) else None
    return bool(
        theirs and _is_same(ours.type, theirs) and (ours.options, ours.pool) == (theirs["options"], theirs["pool"])
    )


def exported_buffers(settings: "EncoderSettings", name: str) -> dict[str, Buffer]:
    """Returns them by their names in a model. A checkpoint's copy of an export has none, since it has its own."""
    from safetensors import safe_open

    source, found = settings.from_pretrained, {}
    if not (source and any(map(is_class_name, (settings.type, settings.projector.type))) and is_at_hand(source)):
        return {}
    for part, recorded in _classes(source).items():
        if part == "tower" or has_exported_projector(settings):
            for key, persistent in recorded["buffers"].items():
                file = PART_FILES[part] if persistent else buffers_file(PART_FILES[part])
                if path := find_file(encoder_folder(source), file):
                    found[f"{name}.{part}.{key}"] = Buffer(safe_open(path, "pt").get_tensor(key), persistent)
    return found


def _classes(source: str) -> dict[str, dict[str, Any]]:
    return recorded_classes(source, raw_config(encoder_folder(source)))


def _is_same(kind: str, recorded: dict[str, Any]) -> bool:
    """The class may be in its original file, or in the export's copy."""
    return is_class_name(kind) and kind.rpartition(":")[2] == recorded["type"].rpartition(":")[2]
