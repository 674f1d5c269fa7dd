"""Applies a config's options to transformers' processors, and samples frames where a model has no way of its own."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

from .media import MediaSize


@dataclass(frozen=True)
class FrameSampler:
    """The video processor of an encoder that takes each frame as an image."""

    fps: float = 1
    """Frames taken for each second of video."""
    num_frames: int = 16
    """The most frames taken."""

    def __post_init__(self) -> None:
        if not (self.fps > 0 and self.num_frames >= 1 and isinstance(self.num_frames, int)):
            raise ValueError("fps must be positive, and num_frames a positive whole number")

    def to_dict(self) -> dict[str, Any]:
        return asdict(self)

    def sample(self, size: MediaSize) -> list[int]:
        wanted = round(size.frames / size.fps * self.fps) if size.fps else size.frames
        return evenly_spaced(size.frames, min(wanted, self.num_frames))


def evenly_spaced(frames: int, count: int) -> list[int]:
    """Returns the middles of `count` equal parts of a video: at least one frame, and none twice."""
    count = max(1, min(count, frames))
    return [(2 * part + 1) * frames // (2 * count) for part in range(count)]


def option_names(processor: Any) -> set[str]:
    """Returns the keyword arguments that a processor's class takes."""
    declared = getattr(getattr(processor, "valid_kwargs", None), "__annotations__", {})
    return {*declared, *_values(processor)} - {"return_tensors", "device", "data_format", "input_data_format"}


def with_options(processor: Any, options: Mapping[str, Any]) -> Any:
    """Returns a processor like this one, built with the further keyword arguments `options`."""
    return type(processor)(**_values(processor) | dict(options)) if options else processor


def _values(processor: Any) -> dict[str, Any]:
    # `video_sampling` is an older spelling of other keys, over which it would win.
    left_out = ("_type", "processor_class", "video_sampling")
    return {key: value for key, value in processor.to_dict().items() if not key.endswith(left_out)}
