"""Saves a trained decoder with transformers' own code, which gives the files their published form."""

from pathlib import Path

import torch

from ..export import Export
from ..huggingface import saved_folder
from .anatomy import Decoder, undisturbed


@torch.no_grad()
def save(decoder: Decoder, export: Export, folder: Path) -> None:
    """Gives a decoder that has no weights yet those of the export, and writes it."""
    model, language = decoder.model, export.description.settings.language
    decoder.materialize(lambda name, like: export.read(f"language.{name}").to(export.dtype).view(like.shape))
    for key in decoder.buffer_keys:
        model.get_buffer(key).copy_(export.buffers[f"language.{key}"].values)
    if export.description.own_output_layer:
        model.config.tie_word_embeddings = False
    if model.can_generate():  # Not in its config, where the padding's id may decide what the model computes.
        for key in ("bos_token_id", "pad_token_id"):
            setattr(model.generation_config, key, getattr(export.tokenizer, key))
    with undisturbed():
        model.save_pretrained(folder)
    if (folder / "generation_config.json").exists():
        saved_folder.set_generation_defaults(folder, export.stop_ids, language.from_pretrained, export.tokenizer)
