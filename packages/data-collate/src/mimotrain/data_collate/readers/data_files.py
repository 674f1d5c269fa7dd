"""Resolves a source into the files or data set that it reads, and what identifies their contents."""

import os
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ..records.preprocess import Preprocess
from ..settings import DataError, DataSettings, Source
from .files import find_files, format_of, stamp
from .hugging_face import load_dataset, read_rows, saved_folder
from .json_records import Records, read_json
from .tables import read_csv, read_parquet
from .webdataset import read_shard


@dataclass(frozen=True)
class Origin:
    name: str
    format: str
    media_root: str
    identity: object
    dataset: Any = None
    preprocess: Preprocess | None = None

    def records(self, known_columns: Collection[str], limit: int) -> Records:
        path = Path(self.name)
        match self.format:
            case "JSON":
                records = read_json(path, limit)
            case "CSV":
                records = read_csv(path, () if self.preprocess else known_columns, limit)
            case "Parquet":
                records = read_parquet(path)
            case "WebDataset":
                records = read_shard(path, limit)
            case _:
                records = read_rows(self.dataset)
        return self.preprocess(records) if self.preprocess else records


def find_origins(source: Source, settings: DataSettings) -> list[Origin]:
    if source.synthetic:
        return []
    preprocess = Preprocess(source.preprocess) if source.preprocess else None

    def origin(name: str, kind: str, folder: str | Path, files: list, dataset: Any = None) -> Origin:
        root = os.path.abspath(os.path.expanduser(source.media_root or settings.media_root or folder))
        # The change time, because a copy that keeps modification times can leave the size alike too.
        stamps = [[os.path.abspath(f), *stamp(f), os.stat(f).st_ctime_ns] for f in files if os.path.exists(f)]
        version = getattr(dataset, "_fingerprint", None)
        return Origin(
            name, kind, root, [name, root, stamps, version, preprocess and preprocess.identity], dataset, preprocess
        )

    if source.dataset or saved_folder(source):
        dataset = load_dataset(source)
        files = [file["filename"] for file in dataset.cache_files]
        return [origin(f"{source} ({source.split or 'train'})", "dataset", _folder_of(source), files, dataset)]
    if source.split:
        raise DataError(f"{source} has no splits, because `save_to_disk` did not write it. Remove split.")
    origins = []
    for path in find_files(str(source)):
        kind = format_of(path)
        if kind in ("text", "Megatron") and (preprocess or source.columns):
            raise DataError(f"{path} holds no records, so it takes neither preprocess nor columns.")
        files = [path, path.with_suffix(".bin")] if kind == "Megatron" else [path]
        origins.append(origin(str(path), kind, path.parent, files))
    return origins


def _folder_of(source: Source) -> str:
    """The data set's own folder, or else that of its first file."""
    if os.path.isdir(folder := os.path.expanduser(str(source))):
        return folder
    first = source.data_files if isinstance(source.data_files, str) else next(iter(source.data_files or ()), "")
    return os.path.dirname(first.partition("*")[0])
