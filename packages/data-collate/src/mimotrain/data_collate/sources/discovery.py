"""Finds the data files that a path, a folder or a glob names."""

import glob
import os
import re
from pathlib import Path

from ..modalities.registry import modality_of
from ..readers.registry import BY_SUFFIX, suffix_of
from ..settings import DataError


def find_files(source: str) -> list[Path]:
    """Lists the files of a file, folder or glob, sorted so that sample ids are the same on every machine."""
    if not source.strip():
        raise DataError("the data path is empty. Give a file, a folder or a glob.")
    for spelling in (source, source.replace("\\", "/")):
        path = Path(spelling).expanduser()
        if os.path.isdir(path):
            return _files_in(path)
        for file in (path, Path(f"{path}.idx")):
            if os.path.isfile(file):
                return [_idx_of_pair(file)]
        if files := {_idx_of_pair(Path(name)) for name in glob.glob(str(path), recursive=True) if os.path.isfile(name)}:
            return sorted(files)
    # WebDataset's way to name shards. Each must exist.
    if span := re.fullmatch(r"(.*)\{(\d{1,9})\.\.(\d{1,9})\}(.*)", source):
        before, first, last, after = span.groups()
        if numbers := range(int(first), int(last) + 1):
            return [file for number in numbers for file in find_files(f"{before}{number:0{len(first)}}{after}")]
    hub_name = re.fullmatch(r"[\w-]+/[\w-]+", source)
    raise DataError(
        f"{source}: no such file or folder, and no file matches it (looked for {path.absolute()})."
        + (f" A Hugging Face data set is written {{dataset: {source}}}." if hub_name else "")
    )


def file_stamp(path: str | Path) -> list[int]:
    """Returns a file's size and modification time, which change when it is written, replaced or removed."""
    try:
        status = os.stat(path)
    except (OSError, ValueError):
        return [-1, -1]
    return [status.st_size, status.st_mtime_ns]


def _idx_of_pair(path: Path) -> Path:
    """Returns the .idx for the .bin of a Megatron pair, and any other path as it is."""
    return path.with_suffix(".idx") if path.suffix == ".bin" and path.with_suffix(".idx").is_file() else path


def _files_in(folder: Path) -> list[Path]:
    """Returns a folder's data files at any depth. Raises DataError unless they have one format."""
    # Unlike Path.rglob, glob leaves out hidden files, such as the ._train.json that macOS writes.
    paths = (folder / name for name in glob.iglob("**", root_dir=folder, recursive=True))
    files = sorted(
        path
        for path in paths
        if suffix_of(path) in BY_SUFFIX and path.stem.lower() not in ("readme", "license") and path.is_file()
    )
    if not files:
        raise DataError(f"{folder} holds no file that ends in {', '.join(sorted(BY_SUFFIX))}.")
    kinds = {BY_SUFFIX[suffix_of(path)].title: path for path in files}
    if len(kinds) > 1:
        (first, example), (second, other), *_ = sorted(kinds.items())
        raise DataError(
            f"{folder} holds both {first} ({example.name}) and {second} ({other.name}). "
            f"Say which files are data with a glob, such as '{folder / '*'}{example.suffix}'."
        )
    if suffix_of(files[0]) == ".txt":
        for beside in files[0].parent.glob(f"{glob.escape(files[0].stem)}.*"):
            if modality_of(beside.name):
                raise DataError(
                    f"{files[0]} seems to be the caption of {beside.name}. Pack such pairs into a .tar with "
                    f"`tar --sort=name`, or name documents with a glob, such as '{files[0].parent / '*'}.txt'."
                )
    return files
