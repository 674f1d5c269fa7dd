"""Gives a session the frozen models that its objective names. A checkpoint keeps the starting model's own weights."""

from collections.abc import Iterable

from megatron.core.dist_checkpointing import ShardedTensor

from mimotrain.pretrain.checkpoints.same_objective import check_same_teachers
from mimotrain.pretrain.checkpoints.starting_point import StartingPoint
from mimotrain.pretrain.checkpoints.store import Checkpoint
from mimotrain.pretrain.checkpoints.teacher import load_teacher
from mimotrain.pretrain.checkpoints.tensors import TensorReader, boxes
from mimotrain.pretrain.config import ConfigError
from mimotrain.pretrain.runtime.frozen import (
    FrozenModel,
    StartingModel,
    StartingValues,
    starting_values,
    teachers_among,
)
from mimotrain.pretrain.runtime.session import Session

_KIND = "start"
"""What the keys of the starting values begin with, in a checkpoint."""


def frozen_models_of(session: Session, start: StartingPoint, *, training: bool) -> dict[str, FrozenModel]:
    """Every rank must call this, once the modules have their weights and before there is an optimizer."""
    own = start.checkpoint if not start.is_new_stage else None
    sources = session.objective.frozen_models
    models: dict[str | None, FrozenModel] = {}
    for name, source in sources.items():
        if source in models:
            continue
        if source is None:
            models[source] = _starting_model(session, own, training)
        else:
            models[source] = load_teacher(session, start, name, source)
    named = {name: models[source] for name, source in sources.items()}
    if own:
        check_same_teachers(own.manifest, session.config, teachers_among(named), training=training)
    return named


def starting_boxes(models: Iterable[FrozenModel]) -> list[ShardedTensor]:
    """Returns views of this rank's share of the starting values. No other rank has the same boxes."""
    kept = next((model.kept for model in models if isinstance(model, StartingModel)), ())
    return _boxes(each for each in kept if each.is_first_copy)


def _starting_model(session: Session, checkpoint: Checkpoint | None, training: bool) -> StartingModel:
    """`checkpoint` is the run's own. Without one, the model is still as it starts."""
    config, modules = session.config, session.modules
    reader = TensorReader(checkpoint.path) if checkpoint else None
    if checkpoint and reader:
        if not reader.names_of(_KIND):
            raise ConfigError(
                f"{checkpoint.path} was trained without its starting model, and so does not hold that. "
                "Start a new run from it, with checkpoint.pretrained_checkpoint. `eval` needs none with objective=null."
            )
        if damaged := reader.files_of(_KIND).intersection(checkpoint.damaged_frozen):
            raise ConfigError(
                f"{checkpoint.path} is damaged in {min(damaged)}, which holds the model that the run started from. "
                "Restore the file from a copy, or start a new run with checkpoint.pretrained_checkpoint."
            )
    stored = reader.names_of(_KIND) if reader else set()

    def is_kept(trains: bool, name: str) -> bool:
        return name in stored if reader else training and trains

    if config.parallel.data_parallel == "megatron_fsdp":
        raise ConfigError("megatron_fsdp cannot run the starting model. Use parallel.data_parallel=torch_fsdp2.")
    kept = [each for module in modules.values() for each in starting_values(module, is_kept)]
    if reader and kept:
        reader.fill(_boxes(kept))
    names = session.context.skipping_towers() if session.objective.only_calls_model else ()
    return StartingModel(modules, session.runner, kept, [modules[n].unwrapped[0] for n in names if n in modules])


def _boxes(kept: Iterable[StartingValues]) -> list[ShardedTensor]:
    return [box for x in kept for box in boxes(_KIND, x.values.view(-1), x.start, x.shape, x.pieces)]
