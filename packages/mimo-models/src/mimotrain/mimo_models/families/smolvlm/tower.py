"""SmolVLM's tower, which sees an image as square tiles and a view of the whole, and a video as single frames."""

import math
from datetime import timedelta
from typing import TYPE_CHECKING, Any, ClassVar

from ..base.encoder import Inputs
from ..base.media import ItemLayout, MediaSize
from ..base.processing import evenly_spaced
from ..base.transformers_tower import TransformersTower

if TYPE_CHECKING:
    from torch import Tensor

PLACEHOLDER = "<image>"
_AROUND, _WHOLE_VIEW = "<fake_token_around_image>", "<global-img>"
_FPS_OF_A_LIST = 24
"""What the processor assumes of frames that come without a rate."""


class Idefics3Tower(TransformersTower):
    name = "idefics3"
    model_types = ("idefics3_vision", "idefics3")
    activation = "gelu_pytorch_tanh"
    any_size = True
    special_tokens = (PLACEHOLDER, _AROUND)
    prefix: ClassVar[str] = "Idefics3"
    """What the names of transformers' classes start with."""

    def build_exported(self) -> Any:
        import transformers

        return getattr(transformers, f"{self.prefix}VisionTransformer")._from_config(self.config())

    def build_tower(self) -> Any:
        import torch
        from transformers.initialization import no_init_weights

        from .modeling import FrozenBlock

        tower = super().build_tower()
        if self.settings.frozen and tower.config.hidden_act == "gelu_pytorch_tanh":
            with no_init_weights():
                tower.encoder.layers = torch.nn.ModuleList(FrozenBlock(tower.config) for _ in tower.encoder.layers)
        return tower

    def default_processor(self) -> Any:
        import transformers

        side = self.settings.image_size
        sizes = {"size": {"longest_edge": 4 * side}, "max_image_size": {"longest_edge": side}}
        return getattr(transformers, f"{self.prefix}ImageProcessor")(**sizes)

    def tile(self, processor: Any) -> ItemLayout:
        """Returns the placeholders and the cost of one tile."""
        side, step = processor.max_image_size["longest_edge"], self.settings.patch_size * self.settings.projector.pool
        if side % step:
            raise ValueError(
                f"max_image_size is {side}, which is not a multiple of patch_size x projector.pool, {step}"
            )
        return ItemLayout((side // step) ** 2, self.flops((side // self.settings.patch_size) ** 2))

    def layout(self, processor: Any, size: MediaSize) -> ItemLayout:
        tile, (rows, columns) = self.tile(processor), _grid(processor, size)
        tiles = rows * columns + 1
        return ItemLayout(tiles * tile.count, tiles * tile.cost, _text(rows, columns, tile.count), PLACEHOLDER)

    def prepare(self, processor: Any, item: Any) -> "dict[str, Tensor]":
        return {"pixel_values": self.process(processor, item)["pixel_values"][0]}

    def encode(self, tower: Any, inputs: Inputs, lengths: list[int]) -> "Tensor":
        import torch

        pixels = inputs["pixel_values"]
        side = pixels.size(3) // self.settings.patch_size
        # No tile is padded. The tower's own `forward` would wait for the device to find that out.
        mask = torch.ones(len(pixels), side, side, dtype=torch.bool, device=pixels.device)
        # The stem's output is transposed in memory. Every residual sum would keep that order, and every norm undo it.
        hidden = tower.encoder(inputs_embeds=tower.embeddings(pixels, mask).contiguous()).last_hidden_state
        return self.pool(tower.post_layernorm(hidden), side).flatten(0, 1)


class SmolVlmTower(Idefics3Tower):
    name = "smolvlm"
    model_types = ("smolvlm_vision", "smolvlm")
    prefix = "SmolVLM"

    def load_video_processor(self, source: str | None) -> Any:
        import transformers

        if source:
            return transformers.SmolVLMVideoProcessor.from_pretrained(source)
        side = {"longest_edge": self.settings.image_size}
        return transformers.SmolVLMVideoProcessor(size=side, max_image_size=side, num_frames=64, fps=1)

    def video_layout(self, processor: Any, video_processor: Any, size: MediaSize) -> ItemLayout:
        from num2words import num2words
        from transformers.models.smolvlm import processing_smolvlm as words
        from transformers.video_utils import VideoMetadata

        tile, fps = self.tile(processor), size.fps or _FPS_OF_A_LIST
        if video_processor.max_image_size != processor.max_image_size:
            raise ValueError("images and videos need the same max_image_size. Give it in `processor`")
        metadata = VideoMetadata(size.frames, fps, duration=size.frames / fps)
        if size.fps:
            frames = video_processor.sample_frames(metadata).tolist()
        else:
            frames = evenly_spaced(size.frames, video_processor.num_frames)
        duration = timedelta(seconds=int(metadata.duration))
        text = words.DEFAULT_VIDEO_INTRO.format(frame_count=num2words(len(frames)), video_duration=str(duration))
        for frame in frames:
            minutes, seconds = divmod(int(frame / fps), 60)
            text += words.FRAME_TIMESTAMP_MESSAGE.format(timestamp=f"{minutes:02d}:{seconds:02d}")
            text += _text(0, 0, tile.count)
        text += words.DEFAULT_MEDIA_OUTTRO
        return ItemLayout(len(frames) * tile.count, len(frames) * tile.cost, text, PLACEHOLDER, frames)

    def prepare_video(self, processor: Any, video_processor: Any, frames: list[Any]) -> "dict[str, Tensor]":
        return {"pixel_values": self.process_video(video_processor, frames)["pixel_values"][0]}


def _grid(processor: Any, size: MediaSize) -> tuple[int, int]:
    """Returns the rows and columns of tiles, or zeros if there is only the whole view.

    The processor's `get_number_of_image_patches` rounds otherwise than the processor does, and differs on some sizes.
    """
    import torch
    from transformers.models.idefics3.image_processing_idefics3 import get_resize_output_image_size

    if not processor.do_image_splitting:
        return 0, 0
    height, width, side, wanted = (
        size.height,
        size.width,
        processor.max_image_size["longest_edge"],
        dict(processor.size),
    )
    if processor.do_resize and wanted.get("longest_edge"):
        height, width = get_resize_output_image_size(torch.empty(0, height, width), wanted["longest_edge"])
    elif processor.do_resize:
        height, width = wanted["height"], wanted["width"]
    # The longer side is stretched to whole tiles, and the other follows it before it is rounded up too.
    if width >= height:
        columns = math.ceil(width / side)
        rows = math.ceil(int(columns * side / (width / height)) / side)
    else:
        rows = math.ceil(height / side)
        columns = math.ceil(int(rows * side * (width / height)) / side)
    if not rows * columns:
        raise ValueError("it is too thin for the processor")
    return (rows, columns) if rows * columns > 1 else (0, 0)


def _text(rows: int, columns: int, count: int) -> str:
    from transformers.models.smolvlm.processing_smolvlm import get_image_prompt_string

    return get_image_prompt_string(rows, columns, count, _AROUND, PLACEHOLDER, _WHOLE_VIEW)
