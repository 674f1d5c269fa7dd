"""Boxes of logical tensors, to and from megatron-core's distributed checkpoint."""

import functools
import math
import pickle
import warnings
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.strategies.torch import mcore_to_pyt_state_dict
from torch import Tensor

from mimotrain.mimo_models import Piece
from mimotrain.pretrain.config import ConfigError


def boxes(kind: str, values: Tensor, start: int, shape: torch.Size, pieces: Iterable[Piece]) -> Iterator[ShardedTensor]:
    """Views of `values`, the elements from `start` on of a parameter of `shape`, as boxes of logical tensors."""
    row = shape[1:].numel()
    for piece in pieces:
        first, sizes = piece.rows.start * row, [side.stop - side.start for side in piece.box]
        begin, end = max(start, first), min(start + len(values), piece.rows.stop * row)
        for corner, size in _split_run(sizes, begin - first, end - first):
            view = values[begin - start :][: math.prod(size)].view(size)
            offset = [side.start + at for side, at in zip(piece.box, corner, strict=True)]
            yield _sharded(f"{kind}/{piece.name}", view, piece.shape, offset)
            begin += view.numel()


def _split_run(shape: Sequence[int], begin: int, end: int) -> Iterator[tuple[list[int], list[int]]]:
    """The corners and sizes of the boxes that a run of a flattened tensor's elements forms, in order."""
    row = math.prod(shape[1:])
    while begin < end:
        index, within = divmod(begin, row)
        if rows := 0 if within else (end - begin) // row:
            yield [index, *[0] * len(shape[1:])], [rows, *shape[1:]]
            begin += rows * row
        else:
            stop = min(row, within + end - begin)
            yield from (([index, *corner], [1, *size]) for corner, size in _split_run(shape[1:], within, stop))
            begin += stop - within


def _sharded(key: str, data: Tensor, shape: Sequence[int], offset: Sequence[int]) -> ShardedTensor:
    return ShardedTensor(key, data, data.dtype, tuple(data.shape), tuple(shape), tuple(offset), None)


class TensorReader:
    """Reads any box of a checkpoint's tensors, without the other ranks, and runs no code from the files."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._storage = folder, _Storage(folder)

    def fill(self, targets: Iterable[ShardedTensor]) -> None:
        stored, by_key = self._storage.read_metadata().state_dict_metadata, dict[str, list[ShardedTensor]]()
        for target in targets:
            # torch would leave what lies outside the stored tensor as it is.
            if (size := getattr(stored.get(target.key), "size", None)) != target.global_shape:
                found = f"has the shape {tuple(size)}" if size else "is missing"
                raise ConfigError(f"{self._folder}: {target.key} {found}, and the model needs {target.global_shape}.")
            by_key.setdefault(target.key, []).append(target)
        planner = dcp.DefaultLoadPlanner(flatten_state_dict=False, flatten_sharded_tensors=False)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # What no_dist asks for.
            dcp.load(mcore_to_pyt_state_dict(by_key, True), storage_reader=self._storage, planner=planner, no_dist=True)

    @property
    def names(self) -> list[str]:
        """Of the logical parameters."""
        keys = self._storage.read_metadata().state_dict_metadata
        return [key.removeprefix("weight/") for key in keys if key.startswith("weight/")]

    def whole(self, name: str) -> Tensor:
        shape = tuple(self._storage.read_metadata().state_dict_metadata[f"weight/{name}"].size)
        return self.weights(Piece(name, shape, tuple(slice(0, size) for size in shape), slice(0, shape[0])))

    def weights(self, piece: Piece) -> Tensor:
        values = torch.empty([side.stop - side.start for side in piece.box])
        self.fill([_sharded(f"weight/{piece.name}", values, piece.shape, [side.start for side in piece.box])])
        return values


class _Storage(dcp.FileSystemReader):
    """torch's reader unpickles the metadata with no limit on what it may call."""

    @functools.cached_property
    def _metadata(self) -> Any:
        with Path(self.path, ".metadata").open("rb") as file:
            return _MetadataUnpickler(file).load()

    def read_metadata(self, *args: Any, **kwargs: Any) -> Any:
        return self._metadata


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if module == "torch.distributed.checkpoint.metadata" and name in _METADATA_CLASSES:
            return super().find_class(module, name)
        if (module, name) in _OTHER_NAMES or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        if module.startswith("pathlib") and name.endswith("Path"):
            return Path
        raise ConfigError(f"the checkpoint's .metadata asks for {module}.{name}, which no checkpoint needs.")


_METADATA_CLASSES = {
    "BytesStorageMetadata",
    "ChunkStorageMetadata",
    "Metadata",
    "MetadataIndex",
    "StorageMeta",
    "TensorProperties",
    "TensorStorageMetadata",
    "_MEM_FORMAT_ENCODING",
}
_OTHER_NAMES = {
    ("torch", "Size"),
    ("torch.serialization", "_get_layout"),
    ("torch.distributed.checkpoint.filesystem", "_StorageInfo"),
}
