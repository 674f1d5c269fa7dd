"""What the data needs to know of an encoder: how to prepare an item, and how many tokens it becomes."""

import math
from typing import Any

from torch import Tensor

from .huggingface.files import find_file, read_config
from .settings import EncoderSettings, ModelError

_SAMPLING_RATE = 16_000
_SAMPLES_PER_TOKEN = 320


class Preprocessor:
    """Prepares media for one encoder, with its pretrained processor or else transformers' default for its type."""

    def __init__(self, settings: EncoderSettings) -> None:
        self.settings, source = settings, settings.from_pretrained
        self.pretrained = bool(source and _has_processor(source))
        self.processor = _pretrained(settings) if self.pretrained else _default(settings)
        self.sampling_rate: int | None = None
        self.max_size: int | None = None
        """The longest clip, in samples."""
        if settings.type == "whisper":
            self.sampling_rate, self.max_size = _SAMPLING_RATE, settings.max_source_positions * _SAMPLES_PER_TOKEN
        elif settings.pad_to_square:
            self.processor = _padding(self.processor)

    def count(self, size: int) -> int:
        """Placeholders for one item: one per 20 ms of a clip of `size` samples, or the same for every image."""
        return max(1, math.ceil(size / _SAMPLES_PER_TOKEN)) if self.sampling_rate else self.settings.image_tokens

    def prepare(self, item: Any) -> dict[str, Tensor]:
        """The input tensors for one RGB image, or for one mono clip at `sampling_rate`."""
        if self.sampling_rate:
            batch = self.processor(
                item, sampling_rate=self.sampling_rate, max_length=self.max_size, return_tensors="pt"
            )
            return {"input_features": batch["input_features"][0]}
        # Left to guess, the processor takes the height of an image 1 or 3 pixels high for its channels.
        pixels = self.processor(item, return_tensors="pt", input_data_format="channels_last")["pixel_values"][0]
        if pixels.shape[1:] != (self.settings.image_size,) * 2:
            raise ModelError(
                f"the image processor of {self.settings.from_pretrained} gives {tuple(pixels.shape[1:])} pixels, "
                f"but its model takes {self.settings.image_size} x {self.settings.image_size}."
            )
        return {"pixel_values": pixels}


def _has_processor(source: str) -> bool:
    read_config(source)  # A model that has moved must not pass for one without a processor.
    return any(find_file(source, name) for name in ("preprocessor_config.json", "processor_config.json"))


def _pretrained(settings: EncoderSettings) -> Any:
    import transformers
    from transformers.image_processing_base import ImageProcessingMixin

    source = settings.from_pretrained
    if settings.type == "whisper":
        extractor = transformers.WhisperFeatureExtractor.from_pretrained(source)
        if (extractor.sampling_rate, 2 * extractor.hop_length) != (_SAMPLING_RATE, _SAMPLES_PER_TOKEN):
            raise ModelError(f"{source} has another sampling_rate or hop_length than Whisper's, the only ones here.")
        return extractor
    values, _ = ImageProcessingMixin.get_image_processor_dict(source)
    kind = values.get("image_processor_type") or values.get("feature_extractor_type") or settings.type
    classes = {"clip": "CLIP", "siglip": "Siglip", "llava": "Llava"}
    family = kind.lower().partition("imageprocessor")[0].removesuffix("featureextractor")
    if family not in classes:
        raise ModelError(f"{source} has the image processor {kind}, which is not implemented here.")
    return getattr(transformers, f"{classes[family]}ImageProcessorPil").from_pretrained(source)


def _default(settings: EncoderSettings) -> Any:
    import transformers

    square = {"height": settings.image_size, "width": settings.image_size}
    if settings.type == "whisper":
        return transformers.WhisperFeatureExtractor(feature_size=settings.num_mel_bins)
    if settings.type == "clip":
        return transformers.CLIPImageProcessorPil(size={"shortest_edge": settings.image_size}, crop_size=square)
    return transformers.SiglipImageProcessorPil(size=square)


def _padding(processor: Any) -> Any:
    import transformers

    values = {key: value for key, value in processor.to_dict().items() if key != "image_processor_type"}
    return transformers.LlavaImageProcessorPil(**{"do_center_crop": False} | values | {"do_pad": True})
