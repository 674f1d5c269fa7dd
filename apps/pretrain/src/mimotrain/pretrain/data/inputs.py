"""Derives from a config what the data and the model must know of each other."""

from collections.abc import Collection

from transformers import PreTrainedTokenizerFast

from mimotrain.data_collate import MediaEncoder, load_tokenizer
from mimotrain.mimo_models import Flops, ModelDescription, Preprocessor, training_flops
from mimotrain.pretrain.config import Config


def tokenizer_of(config: Config) -> PreTrainedTokenizerFast:
    """Loads the config's tokenizer, with its chat template."""
    return load_tokenizer(config.tokenizer, config.data.chat_template)


def description_of(
    config: Config, tokenizer: PreTrainedTokenizerFast, stored: Collection[str] | None = None
) -> ModelDescription:
    """Returns the model's settings together with the sizes that come from the tokenizer and the data.

    `stored` names the logical parameters of a checkpoint that gives the language model. Without it, a pretrained
    model's files are asked whether it has an output layer of its own.
    """
    own = None if stored is None else "language.output.weight" in stored
    sizes = {"tokenizer_size": len(tokenizer), "seq_length": config.data.seq_length}
    return ModelDescription.of(config.model, **sizes, own_output_layer=own)


def flops_of(config: Config, tokenizer: PreTrainedTokenizerFast) -> Flops:
    """Returns the model's training cost in FLOPs, by which samples are balanced and throughput is logged."""
    return training_flops(config.model, description_of(config, tokenizer, stored=()).vocab_size)


def media_encoders(config: Config) -> dict[str, MediaEncoder]:
    """Returns, by encoder name, how the loader counts an item's placeholders and prepares its tensors."""
    preprocessors = {name: Preprocessor(settings) for name, settings in config.model.encoders.items()}
    return {
        name: MediaEncoder(p.settings.modality, p.count, p.prepare, sampling_rate=p.sampling_rate, max_size=p.max_size)
        for name, p in preprocessors.items()
    }
