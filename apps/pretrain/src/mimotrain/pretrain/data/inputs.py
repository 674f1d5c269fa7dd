"""What the data and the model must know of each other."""

from transformers import PreTrainedTokenizerFast

from mimotrain.data_collate import MediaEncoder, load_tokenizer
from mimotrain.mimo_models import Flops, ModelDescription, Preprocessor, training_flops
from mimotrain.pretrain.config import Config


def tokenizer_of(config: Config) -> PreTrainedTokenizerFast:
    return load_tokenizer(config.tokenizer, config.data.chat_template)


def description_of(config: Config, tokenizer: PreTrainedTokenizerFast) -> ModelDescription:
    return ModelDescription.of(config.model, tokenizer_size=len(tokenizer), seq_length=config.data.seq_length)


def flops_of(config: Config, tokenizer: PreTrainedTokenizerFast) -> Flops:
    return training_flops(config.model, description_of(config, tokenizer).vocab_size)


def media_encoders(config: Config) -> dict[str, MediaEncoder]:
    preprocessors = {name: Preprocessor(settings) for name, settings in config.model.encoders.items()}
    return {
        name: MediaEncoder(p.settings.modality, p.count, p.prepare, sampling_rate=p.sampling_rate, max_size=p.max_size)
        for name, p in preprocessors.items()
    }
