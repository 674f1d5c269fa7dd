"""What the data needs to know of an encoder: how to prepare an item, and how many tokens it becomes."""

from typing import Any

from torch import Tensor

from .huggingface.files import find_file, read_config
from .settings import EncoderSettings


class Preprocessor:
    """Prepares media for one encoder, with its pretrained processor or else transformers' default for its type."""

    def __init__(self, settings: EncoderSettings) -> None:
        self.settings, self._family, source = settings, settings.family, settings.from_pretrained
        self.pretrained = bool(source and _has_processor(source))
        self.processor = self._family.load_processor(source if self.pretrained else None)
        self.sampling_rate = self._family.sampling_rate
        self.max_size = self._family.max_size
        """The longest clip, in samples."""

    def count(self, size: int) -> int:
        """Returns the placeholders of one item: a clip of `size` samples, or any image."""
        return self._family.count(size)

    def prepare(self, item: Any) -> dict[str, Tensor]:
        """Returns the input tensors for one RGB image, or for one mono clip at `sampling_rate`."""
        return self._family.prepare(self.processor, item)


def _has_processor(source: str) -> bool:
    read_config(source)  # A model that has moved must not pass for one without a processor.
    return any(find_file(source, name) for name in ("preprocessor_config.json", "processor_config.json"))
