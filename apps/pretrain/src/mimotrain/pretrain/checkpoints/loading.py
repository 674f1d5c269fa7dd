"""Builds a rank's modules, with weights from a checkpoint or else from where the config says."""

from dataclasses import dataclass, replace

from megatron.core.dist_checkpointing import ShardedTensor
from transformers import PreTrainedTokenizerFast

from mimotrain.mimo_models import ModelDescription, Piece, WeightSource, starting_weights
from mimotrain.pretrain.checkpoints.starting_point import StartingPoint
from mimotrain.pretrain.checkpoints.state import weight_boxes
from mimotrain.pretrain.checkpoints.tensors import TensorReader
from mimotrain.pretrain.data.inputs import description_of
from mimotrain.pretrain.runtime.rank_context import RankContext
from mimotrain.schedules import ParallelModule


@dataclass(frozen=True)
class LoadedModel:
    """A rank's modules, with what they were built from."""

    description: ModelDescription
    modules: dict[str, ParallelModule]
    storages_read: set[int]
    """The addresses of the storages that were filled from the checkpoint."""


def load_model(
    context: RankContext, tokenizer: PreTrainedTokenizerFast, start: StartingPoint, *, training: bool
) -> LoadedModel:
    """Returns this rank's modules, ready to run. A resumed run's optimizer has yet to get its state."""
    config, reader = context.config, TensorReader(start.checkpoint.path) if start.checkpoint else None
    description = description_of(config, tokenizer, reader.names if reader and "language" in start.modules else None)

    def weights(name: str) -> WeightSource | None:
        return None if name in start.modules else starting_weights(description, name, config.seed)

    modules, boxes = context.build(description, weights, training), list[ShardedTensor]()
    if reader and start.checkpoint:
        stored = {name: module for name, module in modules.items() if name in start.modules}
        boxes = weight_boxes(stored)
        if config.model.language.lora and not start.checkpoint.manifest.config.model.language.lora:
            boxes = _start_adapters(boxes, description, config.seed)
        reader.fill(boxes)
        context.finish_loading(stored)
    return LoadedModel(description, modules, {box.data.untyped_storage().data_ptr() for box in boxes})


def _start_adapters(boxes: list[ShardedTensor], description: ModelDescription, seed: int) -> list[ShardedTensor]:
    """Gives the adapters among `boxes` their initial weights, and returns the other boxes."""
    language = description.settings.language.model_copy(update={"from_pretrained": None})
    unsourced = replace(description, settings=description.settings.model_copy(update={"language": language}))
    initial, others = starting_weights(unsourced, "language", seed), []
    for box in boxes:
        name = box.key.removeprefix("weight/")
        if name.rpartition(".")[2].startswith("lora_"):
            sides = tuple(slice(at, at + size) for at, size in zip(box.global_offset, box.local_shape, strict=True))
            box.data.copy_(initial(Piece(name, box.global_shape, sides, slice(0, len(box.data)))))
        else:
            others.append(box)
    return others
