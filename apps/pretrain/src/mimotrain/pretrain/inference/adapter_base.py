"""Decides which pretrained model, if any, an exported adapter may name as its base."""

import os
from collections.abc import Callable

from mimotrain.mimo_models import ModelDescription, ModelError
from mimotrain.pretrain.checkpoints.frozen import UNREADABLE, WeightReader, pretrained_names, starting_source
from mimotrain.pretrain.checkpoints.store import Checkpoint
from mimotrain.pretrain.config import Config
from mimotrain.pretrain.config.paths import absolute


def pretrained_base(
    checkpoint: Checkpoint, config: Config, reader: WeightReader, progress: Callable[[int, int], None]
) -> tuple[str | None, list[str]]:
    """Returns the pretrained model that has all of the run's frozen weights, or else None and notes on why not."""
    notes: list[str] = []
    if not all(encoder.from_pretrained for encoder in config.model.encoders.values()):
        return None, notes
    for source in pretrained_names(checkpoint, config, "language"):
        if not (cause := _other_settings(source, config, reader) or _other_weights(source, config, reader, progress)):
            return absolute(source) if os.path.isdir(source) else source, []
        notes.append(f"{source} is not named as the base: {cause}")
    return None, notes


def _other_settings(source: str, config: Config, reader: WeightReader) -> str | None:
    model = config.model
    try:
        for name in ("language", *model.encoders):
            module = model.module(name)
            try:
                stated = module.stated_by(source)
            except ModelError as error:
                return str(error) if name == "language" else f"it does not hold the encoder {name}."
            if stated != module.stated_by(str(module.from_pretrained)):
                return f"its config is not the one that {name} started from."
            try:
                module.check_pretrained(name)
            except ModelError:
                return f"the run has other settings for {name}."
        theirs = model.model_copy(update={"language": model.language.model_copy(update={"from_pretrained": source})})
        is_untied = ModelDescription.of(theirs, tokenizer_size=0, seq_length=0).own_output_layer
    except ModelError as error:
        return str(error)
    if is_untied and "language.output.weight" not in reader.names:
        return "it has an output layer of its own, and the run has none."
    return None


def _other_weights(
    source: str, config: Config, reader: WeightReader, progress: Callable[[int, int], None]
) -> str | None:
    modules, names = ("language", *config.model.encoders), reader.frozen_names
    theirs = {module: starting_source(config.model, module, source, config.seed) for module in modules}
    for done, name in enumerate(names):
        progress(done, len(names))
        ours = reader.whole(name)
        try:
            if not any(map(ours.equal, theirs[name.partition(".")[0]].versions(name, ours.shape))):
                return f"its {name} differs from the run's."
        except UNREADABLE as error:
            return str(error)
    return None
