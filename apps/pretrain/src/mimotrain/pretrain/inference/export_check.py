"""Gives a made-up conversation to an export's processor and to the data loader, and compares what they make of it."""

import tempfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np
import soundfile
import torch
from PIL import Image
from transformers import AutoProcessor, AutoTokenizer, PreTrainedTokenizerFast

from mimotrain.data_collate import DataError, MicroBatch, conversation_batch
from mimotrain.mimo_models import Buffers, Preprocessor
from mimotrain.pretrain.config import Config
from mimotrain.pretrain.data.inputs import media_encoders
from mimotrain.pretrain.inference.model_card import Contents

type Message = Mapping[str, object]

_TURNS = [("user", "What is in 12 cafés?"), ("assistant", "Tea, and cake."), ("user", "What else?")]
_SHOWN_TOKENS = 8


def check_export(
    folder: Path, config: Config, tokenizer: PreTrainedTokenizerFast, buffers: Buffers, contents: Contents
) -> list[str]:
    """Returns a note if the tokenizer or the processor in `folder` departs from training, which had `tokenizer`."""
    encoders = media_encoders(config, tokenizer, buffers) if contents.has_processor else {}
    with tempfile.TemporaryDirectory() as scratch:
        files: dict[str, str] = {each.modality: _made_up(each.modality, Path(scratch)) for each in encoders.values()}
        try:
            batch = conversation_batch(_messages(files), config.data, tokenizer, encoders)
        except DataError as error:
            return [f"Its tokens were not checked, since the data loader refuses the made-up conversation: {error}"]
        difference = _difference(folder, contents, _messages(files), batch)
    if not difference:
        return []
    return [f"Its {'processor' if encoders else 'tokenizer'} departs from training on a sample: {difference}"]


def image_backends(config: Config) -> dict[str, str]:
    """Returns, for each encoder with one of transformers' image processors, what it resized with in training."""
    processors = {name: Preprocessor(encoder).processor for name, encoder in config.model.encoders.items()}
    return {name: backend for name, each in processors.items() if (backend := getattr(each, "backend", None))}


def _made_up(modality: str, folder: Path) -> str:
    """Writes a file of noise, and returns its path."""
    noise = np.random.default_rng(0)
    if modality == "audio":
        soundfile.write(path := folder / "sound.wav", noise.uniform(-1, 1, 4000), 22_050)
    else:
        Image.fromarray(noise.integers(256, size=(64, 96, 3), dtype=np.uint8)).save(path := folder / "picture.png")
    return str(path)


def _messages(files: Mapping[str, str]) -> list[Message]:
    """Returns the conversation, in typed parts if it has media."""
    if not files:
        return [{"role": role, "content": text} for role, text in _TURNS]
    contents: list[list[Message]] = [[{"type": "text", "text": text}] for _, text in _TURNS]
    contents[0][:0] = [{"type": modality, modality: path} for modality, path in files.items()]
    return [{"role": role, "content": content} for (role, _), content in zip(_TURNS, contents, strict=True)]


def _difference(folder: Path, contents: Contents, messages: list[Message], batch: MicroBatch) -> str | None:
    expected, media = batch["input_ids"][0], batch["modality_inputs"]
    try:
        if contents.has_processor:  # Any code that it has was written a moment ago.
            options = {"backend": contents.backend} if contents.backend else {}
            exported = AutoProcessor.from_pretrained(folder, trust_remote_code=contents.has_own_processor, **options)
        else:
            exported = AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
        inputs = exported.apply_chat_template(
            messages, add_generation_prompt=True, tokenize=True, return_dict=True, return_tensors="pt"
        )
    except Exception as error:  # A template is code and may raise anything, which must not cost the export.
        return f"it fails with {error!r:.200}."
    tensors = {f"{name}.{key}": x for name, each in media.items() for key, x in each["inputs"].items()}
    if media and not contents.is_joined:
        [images] = media.values()
        tensors = {"pixel_values": images["inputs"]["pixel_values"]}
        own, places = exported.tokenizer, images["positions"]
        if expected[places[0]] in (own.pad_token_id, own.eos_token_id):  # Training needs no token for a placeholder.
            expected[places] = own.convert_tokens_to_ids("<image>")
    ours, theirs = expected.tolist(), inputs["input_ids"][0].tolist()
    if ours != theirs:
        first = next(at for at in range(len(ours) + 1) if ours[at : at + 1] != theirs[at : at + 1])
        wrote, writes = (exported.decode(ids[first : first + _SHOWN_TOKENS]) for ids in (ours, theirs))
        return f"after {first} tokens it writes {writes!r}, where training wrote {wrote!r}."
    if other := [key for key, x in tensors.items() if not torch.equal(inputs[key].flatten(), x.flatten())]:
        return f"it gives other values for {other[0]}."
    return None
