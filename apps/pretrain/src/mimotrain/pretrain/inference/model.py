"""Loads a checkpoint's model onto the ranks, without an optimizer."""

from transformers import PreTrainedTokenizerFast

from mimotrain import pgroups
from mimotrain.data_collate import MediaEncoder
from mimotrain.pretrain.activity import activity
from mimotrain.pretrain.checkpoints.buffers import gathered_buffers
from mimotrain.pretrain.checkpoints.frozen_models import frozen_models_of
from mimotrain.pretrain.checkpoints.kept_files import with_sources
from mimotrain.pretrain.checkpoints.loading import load_model
from mimotrain.pretrain.checkpoints.manifest import Manifest
from mimotrain.pretrain.checkpoints.starting_point import StartingPoint
from mimotrain.pretrain.checkpoints.store import Checkpoint
from mimotrain.pretrain.config import Config, ConfigError, module_shapes
from mimotrain.pretrain.data.inputs import media_encoders, tokenizer_of
from mimotrain.pretrain.records import Progress
from mimotrain.pretrain.runtime.objectives import objective_of
from mimotrain.pretrain.runtime.rank_context import RankContext
from mimotrain.pretrain.runtime.session import Session


def trained_tokenizer(checkpoint: Checkpoint, config: Config) -> PreTrainedTokenizerFast:
    """Loads the config's tokenizer. Raises if the checkpoint shows that the run had another vocabulary."""
    tokenizer, trained = tokenizer_of(config), checkpoint.manifest.data_fingerprint
    if not isinstance(trained, str) and not trained.has_vocabulary(tokenizer.get_vocab()):
        raise ConfigError(
            f"tokenizer {config.tokenizer} has another vocabulary than {checkpoint.path} was trained with."
        )
    return tokenizer


def load_session(checkpoint: Checkpoint | None, config: Config, *, for_loss: bool = False) -> Session:
    """Builds this rank's part of the model in `config`'s layout. Without a checkpoint, it is as a run would start.

    Only `for_loss` does it get the frozen models that the objective needs.
    """
    with activity("Waiting for all ranks to join"):
        world = pgroups.start()
    rank_map = pgroups.RankMap.of(config.parallel, world.size, module_shapes(config.model))
    if checkpoint:
        tokenizer = trained_tokenizer(checkpoint, config)
        start = StartingPoint(checkpoint, ("language", *config.model.encoders))
    else:
        start = StartingPoint.of_new_run(config, Manifest.altered_files)
        config = with_sources(config, start.copies)
        tokenizer = tokenizer_of(config)
    context = RankContext(config, world, rank_map, None)
    if len(set(world.all_gather(start.checkpoint and start.checkpoint.path.name).values())) > 1:
        raise ConfigError("a live run has saved while the ranks opened it, so they found different steps. Try again.")
    modules = load_model(context, tokenizer, start, training=False).modules
    progress = checkpoint.manifest.progress if checkpoint else Progress()
    session = Session(context, tokenizer, objective_of(config), modules, progress)
    if for_loss:
        session.frozen_models = frozen_models_of(session, start, training=False)
    return session


def session_encoders(session: Session) -> dict[str, MediaEncoder]:
    """Returns how media are prepared for a session's model, with its buffers. Every rank must call this."""
    return media_encoders(session.config, session.tokenizer, gathered_buffers(session.modules, session.world))
