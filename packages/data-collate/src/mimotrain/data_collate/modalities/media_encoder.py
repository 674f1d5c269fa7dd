"""Describes an encoder of the model to the data pipeline."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Literal, NamedTuple, Protocol, Self

if TYPE_CHECKING:
    from numpy.typing import ArrayLike
    from torch import Tensor

type ModalityName = Literal["image", "audio", "video"]


class _Sizes(NamedTuple):
    height: int = 0
    """Of the upright picture."""
    width: int = 0
    samples: int = 0
    """A clip's length at the encoder's sampling rate."""
    frames: int = 0
    """A video's length."""
    fps: float = 0
    """A video file's frame rate, or its mean if it varies. A list of frames has none."""


class MediaSize(_Sizes):
    """What an item's header says. Whatever does not apply to it is 0.

    It is a tuple of five, as it was released. So the later fields are attributes alone, like those of os.stat_result.
    """

    times: tuple[float, ...] = ()
    """Where the rate varies: when each frame is first shown, in seconds from the start of the part that is meant."""
    list_fps: float = 0
    """The rate that a record gives for its list of frames."""

    def __new__(
        cls,
        height: int = 0,
        width: int = 0,
        samples: int = 0,
        frames: int = 0,
        fps: float = 0,
        times: Sequence[float] = (),
        list_fps: float = 0,
    ) -> Self:
        size = super().__new__(cls, height, width, samples, frames, fps)
        size.times, size.list_fps = tuple(times), list_fps
        return size

    def _replace(self, **changes: Any) -> Self:
        return type(self)(**self._asdict() | vars(self) | changes)

    def __eq__(self, other: object) -> bool:
        theirs = getattr(other, "times", ()), getattr(other, "list_fps", 0)
        return (self.times, self.list_fps) == theirs and super().__eq__(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    __hash__ = tuple.__hash__


class ItemLayoutLike(Protocol):
    """Any class with the members of `ItemLayout`, such as that of a package which does not import this one."""

    @property
    def count(self) -> int: ...
    @property
    def cost(self) -> float: ...
    @property
    def text(self) -> str | None: ...
    @property
    def placeholder(self) -> str | None: ...
    @property
    def frames(self) -> Sequence[int]: ...
    @property
    def positions(self) -> "ArrayLike | None": ...


@dataclass(frozen=True)
class ItemLayout:
    """What one item becomes in a sample."""

    count: int
    """The placeholders, each of which takes one row of features."""
    cost: float = 1
    """The work of encoding it, in any unit. An encoder's replicas are balanced by it."""
    text: str | None = None
    """What replaces the item's marker, with special tokens spelt out. None stands for the placeholders alone."""
    placeholder: str | None = None
    """The special token that `text` has `count` times, where the features go."""
    frames: Sequence[int] = ()
    """The frames of a video that are decoded. By default, all."""
    positions: "ArrayLike | None" = None
    """For M-RoPE, an array [3, count]: each placeholder's time, row and column, from the first of its unbroken run."""
    box_pixels: tuple[int, int] | None = None
    """The resized image's width and height, if the model counts boxes in its pixels. None stands for 0 to 1000."""
    box_markup: Mapping[str, str] | None = None
    """Format strings for a `ref`, a `point` and a `box`, with special tokens spelt out. None stands for plain lists."""


@dataclass(frozen=True)
class MediaEncoder:
    """Says which tokens an item takes for one encoder, and how its input tensors are made.

    Where two encoders share a modality, a marker expands to each one's tokens in turn. `count` is a short form of
    `layout`, and only the methods of this class tell the two apart.
    """

    modality: Literal["image", "audio"]
    count: Callable[[int], int] | None
    """None, or in place of `layout`: gives an item's placeholders from a clip's samples, or from 0 for an image. Such
    an encoder takes no videos, and its `prepare` leaves out the first axis."""
    prepare: Callable[[Any], dict[str, "Tensor"]]
    """Gives the input tensors of an RGB Pillow image, a list of such frames, or a clip as a mono float32 array.
    Picklable, because loader workers call it. Items' tensors are joined along their first axis."""
    sampling_rate: int | None = None
    """Samples per second. An audio encoder must have one."""
    max_size: int | None = None
    """The longest clip, in samples. A longer one is a bad record."""
    layout: Callable[[MediaSize], ItemLayoutLike] | None = None
    """Gives what an item becomes, or raises ValueError to refuse it. An image encoder also gets videos."""
    any_size: bool = True
    """Whether `layout` needs an image's size. If not, no image is opened for the index."""
    mrope: bool = False
    """Whether micro-batches have M-RoPE's three positions for each token, which follow the layouts' `positions`."""
    identity: str = ""
    """Text that changes whenever `layout` could, so that a cached index is not taken for another encoder's."""
    assumed_fps: float = 0
    """If set, `layout` guesses this rate for a list of frames without one, and the index warns of such lists."""
    warnings: tuple[str, ...] = ()
    """What a user should know of its options, for the trainer to print."""

    def __post_init__(self) -> None:
        if self.modality == "audio" and (self.sampling_rate or 0) < 1:
            raise ValueError(f"an audio encoder needs a positive sampling_rate: got {self.sampling_rate}")
        if (self.count is None) == (self.layout is None):
            raise ValueError("an encoder needs either count or layout, and None for the other")

    @property
    def needs_image_size(self) -> bool:
        return self.any_size and not self.count

    def takes(self, modality: ModalityName) -> bool:
        return modality == self.modality or (modality == "video" and self.modality == "image" and not self.count)

    def layout_of(self, size: MediaSize) -> ItemLayoutLike:
        if self.layout:
            return self.layout(size)
        assert self.count
        return ItemLayout(int(self.count(size.samples)))

    def tensors_of(self, item: object) -> dict[str, "Tensor"]:
        """Returns a decoded item's tensors, with the first axis along which those of several items are joined."""
        tensors = self.prepare(item)
        return {key: tensor.unsqueeze(0) for key, tensor in tensors.items()} if self.count else tensors
