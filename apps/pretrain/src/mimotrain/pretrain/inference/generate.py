"""Generates text from a checkpoint."""

import sys
from collections.abc import Sequence
from typing import cast

import torch

from mimotrain.data_collate import end_of_turn_ids, prompt_batch
from mimotrain.pretrain.checkpoints.store import Checkpoint
from mimotrain.pretrain.config import Config, ConfigError
from mimotrain.pretrain.data.inputs import media_encoders
from mimotrain.pretrain.inference.loading import load_session
from mimotrain.pretrain.runtime.protocols import LanguageModel, encoder_of


def generate(
    checkpoint: Checkpoint,
    config: Config,
    prompt: str,
    images: Sequence[str],
    audios: Sequence[str],
    videos: Sequence[str],
    limit: int,
    chat: bool,
) -> str:
    """Returns the greedy continuation of `prompt`, of at most `limit` tokens. With `chat`, it is a user's turn."""
    session = load_session(checkpoint, config)
    tokenizer, device, media = session.tokenizer, session.world.device, []
    positions = None
    if chat:
        batch = prompt_batch(prompt, images, audios, config.data, tokenizer, media_encoders(config, tokenizer), videos)
        tokens, positions = batch["input_ids"][0].tolist(), batch["position_ids"].to(device)
        for name, items in batch["modality_inputs"].items():
            if lengths := items["lengths"].tolist():
                features = encoder_of(session.modules[name]).eval()(items["inputs"], lengths)
                media.append((items["positions"].to(device), features))
    else:
        tokens = tokenizer.encode(prompt.encode(errors="replace").decode()) or [tokenizer.eos_token_id]
    start, stop_ids = len(tokens), end_of_turn_ids(tokenizer)
    if start > config.data.seq_length:
        raise ConfigError(f"the prompt takes {start} tokens, more than data.seq_length, {config.data.seq_length}.")
    language_model = cast(LanguageModel, session.modules["language"].unwrapped[0])
    while len(tokens) < min(start + limit, config.data.seq_length + 1):
        token = language_model.next_token(torch.tensor([tokens], device=device), media, positions)
        if token in stop_ids:
            break
        tokens.append(token)
    if start + limit > len(tokens) > config.data.seq_length:
        print(f"warning: the answer was cut at data.seq_length, {config.data.seq_length}.", file=sys.stderr)
    return str(tokenizer.decode(tokens[start:], skip_special_tokens=True))
