"""Decides what a relative data path is relative to."""

import glob
import os
from collections.abc import Collection
from pathlib import Path
from typing import Any

from mimotrain.pretrain.config.errors import ConfigError


def locate_data(data: dict[str, Any], folder: Path, overridden: Collection[str]) -> None:
    """Point the paths that a file in `folder` names at the data beside it, where there is any.

    Everything else is left to the working directory: overrides, and what a run's saved config.yaml names.
    """
    for name in ("train", "valid", "media_root"):
        key = f"data.{name}"
        base = Path() if key in overridden or "data" in overridden else folder
        if (path := data.get(name)) and isinstance(path, str):
            data[name] = _locate(path, base, key)


def _locate(path: str, folder: Path, key: str) -> str:
    path = os.path.expanduser(path)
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
    return os.path.exists(folder / pattern) or any(glob.iglob(pattern, root_dir=folder, recursive=True))
