"""Which settings name files, and where a config file's relative ones are looked for."""

import glob
import os
import re
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import cast

from pydantic import BaseModel

from mimotrain.pretrain.config.errors import ConfigError

_SOURCE = r"data\.(train|valid)(\.\d+)?"
_DATA = re.compile(rf"data\.media_root|{_SOURCE}(\.(path|media_root|data_files(\.\d+)?))?")
_DATASET = re.compile(rf"{_SOURCE}\.dataset")
_MODEL = re.compile(r"tokenizer|objective\.teacher|model\.(language\.|encoders\.[^.]+\.)?from_pretrained")
_CODE = re.compile(rf"{_SOURCE}\.preprocess|model\.encoders\.[^.]+\.(projector\.)?type")
_FOLDERS = ("output_dir", "checkpoint.pretrained_checkpoint", "data.cache_dir", "performance.feature_cache")
# Formats that `datasets` knows by name, whether or not a folder has the same one.
_BUILDERS = ("json", "csv", "parquet", "arrow", "text", "webdataset", "imagefolder", "audiofolder")

type PathChange = Callable[[str, str], str]
"""Takes a dotted key and its path, and returns the path to put there."""


def with_paths[V](value: V, change: PathChange, key: str = "") -> V:
    """Returns a config, or the values for one, with `change` applied to all that may be a path or a name on the hub."""
    prefix = f"{key}." if key else ""
    if isinstance(value, BaseModel):
        fields = with_paths(dict(value), change, key)
        return value.model_copy(update={name: new for name, new in fields.items() if new != getattr(value, name)})
    if isinstance(value, dict):
        return cast(V, {name: with_paths(inner, change, f"{prefix}{name}") for name, inner in value.items()})
    if isinstance(value, list | tuple):
        return cast(V, type(value)(with_paths(inner, change, f"{prefix}{i}") for i, inner in enumerate(value)))
    if value and isinstance(value, str | Path):
        return cast(V, type(value)(_changed(key, str(value), change)))
    return value


def _changed(key: str, text: str, change: PathChange) -> str:
    file, _, member = text.rpartition(":")
    if _CODE.fullmatch(key) and file.endswith(".py"):
        return f"{change(key, file)}:{member}"
    is_data = _DATA.fullmatch(key) and not text.startswith("builtin:")
    is_dataset = _DATASET.fullmatch(key) and text not in _BUILDERS
    is_model = names_model(key) and (key, text) != ("tokenizer", "bytes")
    return change(key, text) if is_data or is_dataset or is_model or key in _FOLDERS else text


def paths_in(value: object) -> dict[str, str]:
    """Returns what `with_paths` would visit, by key."""
    found: dict[str, str] = {}
    with_paths(value, found.setdefault)
    return found


def names_model(key: str) -> bool:
    return bool(_MODEL.fullmatch(key))


def names_code(key: str) -> bool:
    return bool(_CODE.fullmatch(key))


def is_overridden(key: str, overridden: Collection[str]) -> bool:
    return any(f"{key}.".startswith(f"{other}.") for other in overridden)


def matches(pattern: str, folder: Path = Path()) -> Iterator[Path]:
    """Yields what a path or a glob names. A .bin/.idx pair is named by its prefix, and shards by their first."""
    pattern = re.sub(r"\{(\d+)\.\.\d+\}", r"\1", os.path.expanduser(pattern))
    if os.path.exists(folder / pattern):
        yield folder / pattern
    elif os.path.isfile(folder / f"{pattern}.idx"):
        yield folder / f"{pattern}.idx"
    else:
        yield from (folder / name for name in glob.iglob(pattern, root_dir=folder, recursive=True))


def exists(pattern: str, folder: Path = Path()) -> bool:
    return any(matches(pattern, folder))


def absolute(path: str | Path) -> str:
    """Returns a path that means the same from any directory. It keeps its links, unless a `..` leads out of one."""
    path = os.path.expanduser(path)
    plain, real = os.path.abspath(path), os.path.realpath(path)
    return plain if os.path.realpath(plain) == real else real


def anchored[V](config: V) -> V:
    """Returns a config with absolute paths. What is not on the disk, such as a name on the hub, stays as it is."""
    return with_paths(config, lambda _, path: absolute(path) if exists(path) else path)


def locate_paths[V](values: V, folder: Path, overridden: Collection[str]) -> V:
    """Returns `values` with the paths that a file in `folder` names pointing at what lies beside it, if anything does.

    Overrides, and everything else, are left to the working directory or the hub.
    """

    def located(key: str, path: str) -> str:
        base = Path() if is_overridden(key, overridden) else folder
        if key == "data.cache_dir" and base != Path():  # It need not exist yet.
            return str((base / os.path.expanduser(path)).absolute())
        may_be_name = _DATASET.fullmatch(key) or (names_model(key) and not path.startswith("~"))
        if key in _FOLDERS or (may_be_name and not os.path.isdir(base / path)):
            return path
        return _locate(path, base, key)

    return with_paths(values, located)


def _locate(path: str, folder: Path, key: str) -> str:
    path = os.path.expanduser(path)
    if "\\" in path and not exists(path, folder) and exists(path.replace("\\", "/"), folder):
        path = path.replace("\\", "/")
    beside = folder / path
    if os.path.realpath(beside) == os.path.realpath(path) or not exists(path, folder):
        return path
    # `.` and `..` exist everywhere, so finding them in the working directory is no sign that it was meant.
    if exists(path) and set(Path(path).parts) - {".."}:
        raise ConfigError(
            f"{key} is {path!r}, which exists both beside the config file and in the working directory.\n"
            f"Write {beside.absolute()} or {Path(path).absolute()}."
        )
    return str(beside.absolute())
