"""What the data needs to know of an encoder: how to prepare an item, and how many tokens it becomes."""

import math
from typing import Any

from torch import Tensor

from .settings import EncoderSettings

_SAMPLING_RATE = 16_000
_SAMPLES_PER_TOKEN = 320


class Preprocessor:
    """Prepares media for one encoder, with transformers' processor for its architecture."""

    def __init__(self, settings: EncoderSettings) -> None:
        import transformers

        self.settings = settings
        self.sampling_rate: int | None = None
        self.max_size: int | None = None
        """The longest clip, in samples."""
        square = {"height": settings.image_size, "width": settings.image_size}
        if settings.type == "whisper":
            self.sampling_rate, self.max_size = _SAMPLING_RATE, settings.max_source_positions * _SAMPLES_PER_TOKEN
            self.processor = transformers.WhisperFeatureExtractor(feature_size=settings.num_mel_bins)
        elif settings.type == "clip":
            size = {"shortest_edge": settings.image_size}
            self.processor = transformers.CLIPImageProcessorPil(size=size, crop_size=square)
        else:
            self.processor = transformers.SiglipImageProcessorPil(size=square)

    def count(self, size: int) -> int:
        """Placeholders for one item: one per 20 ms of a clip of `size` samples, or one per patch of any image."""
        return max(1, math.ceil(size / _SAMPLES_PER_TOKEN)) if self.sampling_rate else self.settings.patches

    def prepare(self, item: Any) -> dict[str, Tensor]:
        """The input tensors for one RGB image, or for one mono clip at `sampling_rate`."""
        if self.sampling_rate:
            batch = self.processor(
                item, sampling_rate=self.sampling_rate, max_length=self.max_size, return_tensors="pt"
            )
            return {"input_features": batch["input_features"][0]}
        # Left to guess, the processor takes the height of an image 1 or 3 pixels high for its channels.
        batch = self.processor(item, return_tensors="pt", input_data_format="channels_last")
        return {"pixel_values": batch["pixel_values"][0]}
