"""Tells the data what the model's encoders need."""

from mimotrain.data_collate import MediaEncoder
from mimotrain.mimo_models import Preprocessor
from mimotrain.pretrain.config import Config


def media_encoders(config: Config) -> dict[str, MediaEncoder]:
    preprocessors = {name: Preprocessor(settings) for name, settings in config.model.encoders.items()}
    return {
        name: MediaEncoder(p.settings.modality, p.count, p.prepare, sampling_rate=p.sampling_rate, max_size=p.max_size)
        for name, p in preprocessors.items()
    }
