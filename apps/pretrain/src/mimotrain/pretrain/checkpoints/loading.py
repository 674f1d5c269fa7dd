"""Builds a rank's modules, with weights from a checkpoint or else from where the config says."""

import math
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from megatron.core.dist_checkpointing import ShardedTensor
from torch import Tensor
from transformers import PreTrainedTokenizerFast

from mimotrain.mimo_models import (
    ModelDescription,
    Piece,
    StoredWeights,
    WeightSource,
    reporting_downloads,
    starting_weights,
)
from mimotrain.pgroups import World
from mimotrain.pretrain.activity import Activity, activity
from mimotrain.pretrain.checkpoints import store
from mimotrain.pretrain.checkpoints.buffers import restore_buffers
from mimotrain.pretrain.checkpoints.frozen import WeightReader
from mimotrain.pretrain.checkpoints.kept_files import with_sources
from mimotrain.pretrain.checkpoints.manifest import Manifest
from mimotrain.pretrain.checkpoints.new_tokens import new_tokens
from mimotrain.pretrain.checkpoints.starting_point import StartingPoint
from mimotrain.pretrain.checkpoints.state import state_boxes, weight_boxes
from mimotrain.pretrain.checkpoints.tensors import TensorReader
from mimotrain.pretrain.data.inputs import description_of
from mimotrain.pretrain.runtime.optimizer import Optimizer
from mimotrain.pretrain.runtime.rank_context import RankContext
from mimotrain.schedules import ParallelModule


@dataclass(frozen=True)
class LoadedModel:
    """A rank's modules, with what they were built from."""

    description: ModelDescription
    modules: dict[str, ParallelModule]
    reader: TensorReader | None
    storages_read: set[int]
    """The addresses of the storages that `reader` has filled."""

    def load_optimizer_state(self, optimizer: Optimizer) -> None:
        """Reads a resumed run's master weights and moments."""
        assert self.reader
        # Where the optimizer updates the model's own weights and not a copy, they have been read already.
        unread = (box for box in state_boxes(self.modules, optimizer) if _address(box) not in self.storages_read)
        with activity("Loading the optimizer's state") as work:
            self.reader.fill(unread, partial(work.report, "Loading the optimizer's state, MB"))


def shared_content_check(world: World) -> store.ContentCheck:
    """Returns a check in which each rank reads a share of a checkpoint's files. Every rank must then run it."""

    def check_content(manifest: Manifest, folder: Path) -> list[str]:
        if len(set(world.all_gather(folder.name).values())) > 1:  # A live run has saved between two ranks' looks.
            raise store.Replaced
        with activity("Checking the checkpoint's files"):
            found = world.all_gather(manifest.altered_files(folder, world.rank, world.size) or None)
        return [name for names in found.values() for name in names]

    return check_content


def load_model(
    context: RankContext, tokenizer: PreTrainedTokenizerFast, start: StartingPoint, *, training: bool
) -> LoadedModel:
    """Returns this rank's modules, ready to run. A resumed run's optimizer has yet to get its state."""
    config, reader = context.config, WeightReader(start.checkpoint, context.config) if start.checkpoint else None

    def weights(name: str) -> WeightSource | None:
        if name in converted:
            return _counted(converted[name], f"Loading {name} from the checkpoint", work)
        if name in start.modules:
            return None
        source = config.model.module(name).from_pretrained
        what = f"Loading {name} from {source}" if source else f"Drawing the weights of {name}"
        return _counted(starting_weights(description, name, config.seed), what, work)

    with activity("Building the model") as work, reporting_downloads(work.report):
        names = reader.names if reader and "language" in start.modules else None
        with_copies = with_sources(config, start.copies)
        description = description_of(with_copies, tokenizer, names, new_tokens(with_copies, tokenizer, start))
        converted = _with_other_adapters(start, reader, description, config.seed) if reader else {}
        modules, boxes = context.build(description, weights, training), list[ShardedTensor]()
        if reader and start.checkpoint:
            copied = set(start.modules) - converted.keys()
            stored = {name: module for name, module in modules.items() if name in copied}
            boxes = weight_boxes(stored)
            reader.fill(boxes, partial(work.report, "Loading the checkpoint's weights, MB"))
            restore_buffers(modules, start)
            context.finish_loading(stored)
    return LoadedModel(description, modules, reader, set(map(_address, boxes)))


def _with_other_adapters(
    start: StartingPoint, reader: TensorReader, description: ModelDescription, seed: int
) -> dict[str, WeightSource]:
    """Returns the weights of each module whose adapters are not the checkpoint's, and which cannot then be copied."""
    if not start.checkpoint:
        return {}
    manifest, converted = start.checkpoint.manifest, {}
    stored = StoredWeights(manifest.config.model, manifest.new_tokens, reader.names, reader.whole)
    for name in start.modules:
        ours = description.settings.module(name)
        has_other_rows = name == "language" and ours.lora and manifest.new_tokens != description.new_tokens
        if has_other_rows or not stored.model.module(name).has_same_adapters(ours):
            converted[name] = stored.for_new_stage(description, name, seed)
    return converted


def _address(box: ShardedTensor) -> int:
    return box.data.untyped_storage().data_ptr()


def _counted(source: WeightSource, what: str, work: Activity) -> WeightSource:
    parameters = 0

    def read(piece: Piece) -> Tensor:
        nonlocal parameters
        values = source(piece)
        parameters += values.numel()
        work.report(f"{what}, million parameters", math.ceil(parameters / 1e6))
        return values

    return read
