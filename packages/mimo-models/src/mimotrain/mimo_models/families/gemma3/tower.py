"""Gemma 3's tower: SigLIP with its final norm, and a projector that averages patches."""

from functools import partial
from typing import ClassVar

from ...errors import ModelError
from ...lazy import ImageProcessor, PreTrainedConfig, Tensor, torch, transformers
from ...standalone.items import ItemProcessor
from ..base.towers import EncoderWithProjector
from ..base.vision_transformer import VisionTransformer
from ..base.visual_media import TransformersMedia
from ..clip import Siglip, SquareMedia, SquareTower

START, PLACEHOLDER, END = "<start_of_image>", "<image_soft_token>", "<end_of_image>"


class Gemma3Media(SquareMedia):
    special_tokens = (START, PLACEHOLDER, END)

    def default_processor(self) -> ImageProcessor:
        return transformers.Gemma3ImageProcessor(size=dict.fromkeys(("height", "width"), self.settings.image_size))

    def load_processor(self) -> ImageProcessor:
        if any(value for key, value in self.settings.processor.items() if "pan_and_scan" in key):
            raise ModelError("pan and scan is not implemented: each image is one square. Remove its processor keys.")
        processor = TransformersMedia.load_processor(self)
        processor.do_pan_and_scan = False  # As in the whole model's processor, whatever the file says.
        return processor

    def item_processor(self) -> ItemProcessor:
        from .standalone import Gemma3Items

        return Gemma3Items(**self.item_fields(), image_size=self.settings.image_size, tokens=self.special_tokens)


class Gemma3Tower(SquareTower, EncoderWithProjector):
    """Its config is SigLIP's, so only a whole model or an export tells that a tower is this one."""

    name = "gemma3"
    keys = VisionTransformer.keys
    media_class = Gemma3Media
    activation = Siglip.activation
    projector_type = "average"
    defaults: ClassVar = {"layernorm_epsilon": 1e-6, "projector": {"type": projector_type, "bias": False}}

    @property
    def has_final_norm(self) -> bool:  # type: ignore[override]
        return self.settings.used_layers == self.settings.num_layers

    def config(self, **more: object) -> PreTrainedConfig:
        return Siglip(self.settings).config(**more)

    def check(self) -> None:
        super().check()
        side, projector = self.settings.image_size // self.settings.patch_size, self.settings.projector
        if self.uses_own_projector and projector.bias:
            raise ValueError(f"a projector of type {self.projector_type} has no bias. Remove projector.bias")
        if self.uses_own_projector and side % projector.pool:
            raise ValueError(f"projector.pool {projector.pool} does not divide the {side} patches of an image's side")

    def projector_weights(self, width: int) -> int:
        return self.settings.hidden_size * width if self.uses_own_projector else super().projector_weights(width)

    def standalone_projector(self, width: int) -> partial:
        from .standalone import AveragingProjector

        settings = self.settings
        return partial(AveragingProjector, inputs=settings.hidden_size, width=width, eps=settings.layernorm_epsilon)

    def initial_weight(self, name: str, shape: tuple[int, ...]) -> Tensor | None:
        return torch.zeros(shape) if name.endswith(".projector.norm_offset") else None
