"""Decides what a relative path in a config is relative to."""

import glob
import os
import re
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any

from mimotrain.pretrain.config.errors import ConfigError

_DATA_PATH = re.compile(r"data\.(media_root|(train|valid)(\.\d+)?(\.(path|media_root|data_files(\.\d+)?))?)")
# Formats that `datasets` knows by name, whether or not a folder has the same one.
_BUILDERS = ("json", "csv", "parquet", "arrow", "text", "webdataset", "imagefolder", "audiofolder")


def locate_paths(values: dict[str, Any], folder: Path, overridden: Collection[str]) -> None:
    """Points the paths that a file in `folder` names at what lies beside it, where there is anything.

    Everything else is left to the working directory or the hub: overrides, and what a run's saved config.yaml names.
    """
    if isinstance(values.get("data"), dict):
        _locate_data(values["data"], folder, overridden)
    for key, holder, name in _strings(values, ""):
        is_model = key.startswith("model.") and name == "from_pretrained"
        if is_model or (key == "tokenizer" and holder[name] != "bytes"):
            base = _base(key, folder, overridden)
            if holder[name].startswith("~") or os.path.isdir(base / holder[name]):
                holder[name] = _locate(holder[name], base, key)
        elif key.startswith("model.") and name == "type" and (parts := holder[name].rpartition(":"))[0].endswith(".py"):
            holder[name] = f"{_locate(parts[0], _base(key, folder, overridden), key)}:{parts[2]}"


def _locate_data(data: dict[str, Any], folder: Path, overridden: Collection[str]) -> None:
    """Does what `locate_paths` does, for the `data` section."""
    for key, holder, name in _strings(data, "data."):
        if key.startswith("data.chat_template_kwargs."):  # Their names are the template's.
            continue
        base = _base(key, folder, overridden)
        if _DATA_PATH.fullmatch(key):
            holder[name] = _locate(holder[name], base, key)
        elif key == "data.cache_dir" and base != Path():  # It need not exist yet.
            holder[name] = str((base / os.path.expanduser(holder[name])).absolute())
        elif name == "dataset" and holder[name] not in _BUILDERS and os.path.isdir(base / holder[name]):
            holder[name] = _locate(holder[name], base, key)
        elif name == "preprocess" and (parts := holder[name].rpartition(":"))[0].endswith(".py"):
            holder[name] = f"{_locate(parts[0], base, key)}:{parts[2]}"


def _strings(holder: Any, prefix: str) -> Iterator[tuple[str, Any, Any]]:
    """Yields the dotted key of each string at any depth, the mapping or list that holds it, and its name there."""
    for name, value in holder.items() if isinstance(holder, dict) else enumerate(holder):
        if isinstance(value, dict | list):
            yield from _strings(value, f"{prefix}{name}.")
        elif value and isinstance(value, str):
            yield f"{prefix}{name}", holder, name


def _base(key: str, folder: Path, overridden: Collection[str]) -> Path:
    return Path() if any(f"{key}.".startswith(f"{other}.") for other in overridden) else folder


def _locate(path: str, folder: Path, key: str) -> str:
    path = os.path.expanduser(path)
    if "\\" in path and not _matches(path, folder) and _matches(path.replace("\\", "/"), folder):
        path = path.replace("\\", "/")
    beside = folder / path
    if os.path.realpath(beside) == os.path.realpath(path) or not _matches(path, folder):
        return path
    # `.` and `..` exist everywhere, so finding them in the working directory is no sign that it was meant.
    if _matches(path, Path()) and set(Path(path).parts) - {".."}:
        raise ConfigError(
            f"{key} is {path!r}, which exists both beside the config file and in the working directory.\n"
            f"Write {beside.absolute()} or {Path(path).absolute()}."
        )
    return str(beside.absolute())


def _matches(pattern: str, folder: Path) -> bool:
    # A .bin/.idx pair is named by its prefix.
    exists = os.path.exists(folder / pattern) or os.path.isfile(folder / f"{pattern}.idx")
    return exists or any(glob.iglob(pattern, root_dir=folder, recursive=True))
