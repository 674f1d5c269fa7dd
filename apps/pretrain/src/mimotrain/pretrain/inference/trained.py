"""Uses a checkpoint without training: evaluation, generation and export. Nothing here writes to its run."""

import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch
import transformers

from mimotrain import pgroups
from mimotrain.data_collate import end_of_turn_ids, prompt_batch
from mimotrain.mimo_models import Export
from mimotrain.pretrain.checkpoints.state import weight_boxes
from mimotrain.pretrain.checkpoints.store import Checkpoint
from mimotrain.pretrain.checkpoints.tensors import TensorReader
from mimotrain.pretrain.config import Config, ConfigError, module_shapes
from mimotrain.pretrain.data.inputs import description_of, flops_of, media_encoders, tokenizer_of
from mimotrain.pretrain.data.loader import StepLoader, open_source
from mimotrain.pretrain.records import EvalRecord
from mimotrain.pretrain.runtime.forward_step import default_forward_step, with_state
from mimotrain.pretrain.runtime.rank_context import RankContext
from mimotrain.pretrain.runtime.session import Session
from mimotrain.pretrain.training.evaluation import evaluate

_MICRO_BATCHES_PER_PASS = 8


def evaluate_checkpoint(checkpoint: Checkpoint, config: Config) -> EvalRecord:
    assert config.data.valid
    session = _open(checkpoint, config)
    share = session.context.share()
    corpus = open_source(config.data.valid, config, session.tokenizer, media_encoders(config))
    size = _MICRO_BATCHES_PER_PASS * share.replicas * share.micro_batch_size
    return evaluate(session, StepLoader(corpus, share, session.world, flops_of(config, session.tokenizer)), size)


def generate(
    checkpoint: Checkpoint,
    config: Config,
    prompt: str,
    images: Sequence[str],
    audios: Sequence[str],
    limit: int,
    chat: bool,
) -> str:
    """The likeliest continuation, token by token, of at most `limit` tokens."""
    session = _open(checkpoint, config)
    tokenizer, device, media = session.tokenizer, session.world.device, []
    if chat:
        batch = prompt_batch(prompt, images, audios, config.data, tokenizer, media_encoders(config))
        tokens = batch["input_ids"][0].tolist()
        for name, items in batch["modality_inputs"].items():
            if lengths := items["lengths"].tolist():
                features = session.modules[name].unwrapped[0].eval()(items["inputs"], lengths)
                media.append((items["positions"].to(device), features))
    else:
        tokens = tokenizer.encode(prompt.encode(errors="replace").decode()) or [tokenizer.eos_token_id]
    start, stop_ids = len(tokens), end_of_turn_ids(tokenizer)
    if start > config.data.seq_length:
        raise ConfigError(f"the prompt takes {start} tokens, more than data.seq_length, {config.data.seq_length}.")
    while len(tokens) < min(start + limit, config.data.seq_length + 1):
        token = session.modules["language"].unwrapped[0].next_token(torch.tensor([tokens], device=device), media)
        if token in stop_ids:
            break
        tokens.append(token)
    if start + limit > len(tokens) > config.data.seq_length:
        print(f"warning: the answer was cut at data.seq_length, {config.data.seq_length}.", file=sys.stderr)
    return str(tokenizer.decode(tokens[start:], skip_special_tokens=True))


def export(checkpoint: Checkpoint, config: Config, folder: Path, dtype: torch.dtype) -> list[str]:
    """Writes a Hugging Face folder, whole or not at all, and returns notes on it."""
    transformers.logging.disable_progress_bar()
    pgroups.start()  # megatron-core's checkpoint code asks for a rank.
    reader, tokenizer = TensorReader(checkpoint.path), tokenizer_of(config)
    model = Export(
        description_of(config, tokenizer), reader.names, reader.whole, tokenizer, end_of_turn_ids(tokenizer), dtype
    )
    folder = folder.resolve()
    try:
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".export-", dir=folder.parent) as scratch:
            notes = model.write(Path(scratch, folder.name))
            Path(scratch, folder.name).rename(folder)
    except OSError as error:
        raise ConfigError(f"cannot write {folder}: {error.strerror}.") from None
    return notes


def _open(checkpoint: Checkpoint, config: Config) -> Session:
    world = pgroups.start()
    context = RankContext.create(
        config, world, pgroups.RankMap.of(config.parallel, world.size, module_shapes(config.model)), None
    )
    tokenizer = tokenizer_of(config)
    modules = context.build(description_of(config, tokenizer), lambda name: None, training=False)
    TensorReader(checkpoint.path).fill(weight_boxes(modules))
    context.finish_loading(modules)
    step, progress = with_state(default_forward_step), checkpoint.manifest.progress
    return Session(config, world, context, tokenizer, step, modules, context.runner(modules), progress)
