"""Loads a checkpoint's model onto the ranks, without an optimizer."""

from transformers import PreTrainedTokenizerFast

from mimotrain import pgroups
from mimotrain.pretrain.checkpoints.state import weight_boxes
from mimotrain.pretrain.checkpoints.store import Checkpoint
from mimotrain.pretrain.checkpoints.tensors import TensorReader
from mimotrain.pretrain.config import Config, ConfigError, module_shapes
from mimotrain.pretrain.data.inputs import description_of, tokenizer_of
from mimotrain.pretrain.runtime.forward_step import default_forward_step, with_state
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


def load_session(checkpoint: Checkpoint, config: Config) -> Session:
    """Builds this rank's part of the model in `config`'s layout, and reads the checkpoint's weights into it."""
    world = pgroups.start()
    context = RankContext.create(
        config, world, pgroups.RankMap.of(config.parallel, world.size, module_shapes(config.model)), None
    )
    tokenizer, reader = trained_tokenizer(checkpoint, config), TensorReader(checkpoint.path)
    modules = context.build(description_of(config, tokenizer, reader.names), lambda name: None, training=False)
    reader.fill(weight_boxes(modules))
    context.finish_loading(modules)
    return Session(
        config=config,
        world=world,
        context=context,
        tokenizer=tokenizer,
        forward_step=with_state(default_forward_step),
        modules=modules,
        runner=context.runner(modules),
        progress=checkpoint.manifest.progress,
    )
