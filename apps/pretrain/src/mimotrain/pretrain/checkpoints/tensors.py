"""Reads and writes logical tensors in megatron-core's distributed checkpoint format.

A logical tensor is a parameter, or a moment of it, as it is without any parallelism. A box is a rectangular part of
one.
"""

import math
import pickle
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from megatron.core.dist_checkpointing import ShardedTensor
from megatron.core.dist_checkpointing.core import CheckpointingConfig, save_config
from megatron.core.dist_checkpointing.mapping import ShardedObject
from megatron.core.dist_checkpointing.strategies.torch import MCoreSavePlanner, mcore_to_pyt_state_dict
from torch import Tensor

from mimotrain.mimo_models import Piece
from mimotrain.pretrain.config import ConfigError


def boxes(kind: str, values: Tensor, start: int, shape: torch.Size, pieces: Iterable[Piece]) -> Iterator[ShardedTensor]:
    """Yields `values` as views that are each a box of a logical tensor.

    `values` is flat, and holds the elements from `start` on of a parameter that has `shape` and is made of `pieces`.
    """
    row = shape[1:].numel()
    for piece in pieces:
        first, sizes = piece.rows.start * row, [side.stop - side.start for side in piece.box]
        begin, end = max(start, first), min(start + len(values), piece.rows.stop * row)
        for corner, size in _range_as_boxes(sizes, begin - first, end - first):
            view = values[begin - start :][: math.prod(size)].view(size)
            offset = [side.start + at for side, at in zip(piece.box, corner, strict=True)]
            yield _sharded(f"{kind}/{piece.name}", view, piece.shape, offset)
            begin += view.numel()


def part_of(box: ShardedTensor, begin: int, end: int) -> Iterator[ShardedTensor]:
    """Yields the elements `begin` to `end` of a flattened box, as boxes."""
    for corner, size in _range_as_boxes(box.local_shape, begin, end):
        view = box.data[tuple(slice(at, at + side) for at, side in zip(corner, size, strict=True))]
        offset = [start + at for start, at in zip(box.global_offset, corner, strict=True)]
        yield _sharded(box.key, view, box.global_shape, offset)


def whole_box(name: str, values: Tensor) -> ShardedTensor:
    """Returns the box that is all of the logical parameter `name`."""
    return _sharded(f"weight/{name}", values, values.shape, [0] * values.dim())


def place_of(box: ShardedTensor) -> tuple[slice, ...]:
    """Returns the part of its logical tensor that a box is."""
    return tuple(slice(start, start + size) for start, size in zip(box.global_offset, box.local_shape, strict=True))


def _range_as_boxes(shape: Sequence[int], begin: int, end: int) -> Iterator[tuple[list[int], list[int]]]:
    """Yields the corner and size of each box that the elements `begin` to `end` of a flattened tensor form."""
    row = math.prod(shape[1:])
    while begin < end:
        index, within = divmod(begin, row)
        if rows := 0 if within else (end - begin) // row:
            yield [index, *[0] * len(shape[1:])], [rows, *shape[1:]]
            begin += rows * row
        else:
            stop = min(row, within + end - begin)
            yield from (([index, *corner], [1, *size]) for corner, size in _range_as_boxes(shape[1:], within, stop))
            begin += stop - within


def _sharded(key: str, data: Tensor, shape: Sequence[int], offset: Sequence[int]) -> ShardedTensor:
    return ShardedTensor(key, data, data.dtype, tuple(data.shape), tuple(shape), tuple(offset), None)


def write_tensors(folder: Path, sources: Iterable[ShardedTensor], group: dist.ProcessGroup) -> None:
    """Writes the files that `dist_checkpointing.save` would. Every rank calls this, with boxes that no other has.

    That function gathers the ranks' plans over the default group, for which NCCL takes GPU memory on rank 0 for every
    peer. Here they travel over `group`.
    """
    by_key: dict[str, list[ShardedTensor | ShardedObject]] = {}
    for source in sources:
        by_key.setdefault(source.key, []).append(source)
    if group.rank() == 0:  # megatron-core's loader expects this entry, empty or not.
        common = ShardedObject("common_state", {}, global_shape=(1,), global_offset=(0,))
        by_key[common.unique_key] = [common]
    dcp.save(
        mcore_to_pyt_state_dict(by_key),
        # Copying ahead would take a GPU even in a job on the CPU.
        storage_writer=dcp.FileSystemWriter(folder, per_thread_copy_ahead=0),
        planner=MCoreSavePlanner(flatten_state_dict=False, flatten_sharded_tensors=False),
        process_group=group,
    )
    if group.rank() == 0:
        save_config(CheckpointingConfig("torch_dist", 1), str(folder))


def include_subfolder(folder: Path, name: str) -> None:
    """Makes the tensors that were written to the subfolder `name` a part of those that were written to `folder`."""
    whole, part = _Storage(folder).read_metadata(), _Storage(folder / name).read_metadata()
    moved = {key: replace(at, relative_path=f"{name}/{at.relative_path}") for key, at in part.storage_data.items()}
    whole.state_dict_metadata = part.state_dict_metadata | whole.state_dict_metadata
    whole.storage_data = moved | whole.storage_data
    (folder / ".metadata").write_bytes(pickle.dumps(whole))


class TensorReader:
    """Reads any box of a checkpoint's tensors, without the other ranks, and runs no code from the files."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._storage = folder, _Storage(folder)
        stored = self._storage.read_metadata().state_dict_metadata
        self._shapes = {key: each.size for key, each in stored.items() if isinstance(each, dcp.TensorStorageMetadata)}

    def fill(self, targets: Iterable[ShardedTensor], progress: Callable[[int, int], None] | None = None) -> None:
        """Reads into all of `targets` in one load, which passes one stored box at a time through host memory.

        `progress` is called with the megabytes that have been filled, and their total.
        """
        by_key: dict[str, list[ShardedTensor]] = {}
        for target in targets:
            self.check_shape(target)
            by_key.setdefault(target.key, []).append(target)
        planner = _CountingPlanner(sum(box.data.nbytes for same in by_key.values() for box in same), progress)
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", "torch.distributed is disabled")  # What no_dist asks for.
            state = mcore_to_pyt_state_dict(by_key, True)
            try:
                dcp.load(state, storage_reader=self._storage, planner=planner, no_dist=True)
            except dcp.CheckpointException as wrapper:  # It is no Exception, and hides its cause.
                raise next(iter(wrapper.failures.values()))[0] from None

    def check_shape(self, target: ShardedTensor) -> None:
        """Raises unless the stored tensor has the shape that `target` is a part of. torch would fill what it can."""
        if (size := self._shapes.get(target.key)) != target.global_shape:
            found = f"has the shape {tuple(size)}" if size else "is missing"
            raise ConfigError(f"{self._folder}: {target.key} {found}, and the model needs {target.global_shape}.")

    @property
    def names(self) -> list[str]:
        """The names of the stored logical parameters."""
        return [key.removeprefix("weight/") for key in self._shapes if key.startswith("weight/")]

    def names_of(self, kind: str) -> set[str]:
        """Returns the names of the logical parameters that have a tensor of this kind, such as `exp_avg`."""
        return {key.removeprefix(f"{kind}/") for key in self._shapes if key.startswith(f"{kind}/")}

    def files_of(self, kind: str) -> set[str]:
        places = self._storage.read_metadata().storage_data
        return {place.relative_path for index, place in places.items() if index.fqn.startswith(f"{kind}/")}

    def names_in(self, files: Collection[str]) -> set[str]:
        """Returns the names of the logical parameters that have a box in any of `files`."""
        places = self._storage.read_metadata().storage_data
        keys = {index.fqn for index, place in places.items() if place.relative_path in files}
        return {name for name in self.names if f"weight/{name}" in keys}

    def shape(self, name: str) -> torch.Size:
        return self._shapes[f"weight/{name}"]

    def whole(self, name: str) -> Tensor:
        """Reads one logical parameter in full, as fp32 on the host."""
        values = torch.empty(self.shape(name))
        self.fill([whole_box(name, values)])
        return values


class _CountingPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, total_bytes: int, progress: Callable[[int, int], None] | None) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self._done, self._total, self._progress = 0, total_bytes, progress

    def commit_tensor(self, read_item: dcp.ReadItem, tensor: Tensor) -> None:
        self._done += tensor.nbytes
        if self._progress:
            self._progress(math.ceil(self._done / 1e6), math.ceil(self._total / 1e6))


class _Storage(dcp.FileSystemReader):
    """torch's reader, with a restricted unpickler: its own would let the metadata call any function."""

    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        with (folder / ".metadata").open("rb") as file:
            self._metadata: dcp.Metadata = _MetadataUnpickler(file).load()

    def read_metadata(self, *args: object, **kwargs: object) -> dcp.Metadata:
        return self._metadata


class _MetadataUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> object:
        if name in _ALLOWED.get(module, ()) or (module == "torch" and isinstance(vars(torch).get(name), torch.dtype)):
            return super().find_class(module, name)
        if module.startswith("pathlib") and name.endswith("Path"):
            return Path
        raise ConfigError(f"the checkpoint's .metadata asks for {module}.{name}, which no checkpoint needs.")


_ALLOWED = {
    "torch": {"Size"},
    "torch.serialization": {"_get_layout"},
    "torch.distributed.checkpoint.filesystem": {"_StorageInfo"},
    "torch.distributed.checkpoint.metadata": {
        "BytesStorageMetadata",
        "ChunkStorageMetadata",
        "Metadata",
        "MetadataIndex",
        "StorageMeta",
        "TensorProperties",
        "TensorStorageMetadata",
        "_MEM_FORMAT_ENCODING",
    },
}
