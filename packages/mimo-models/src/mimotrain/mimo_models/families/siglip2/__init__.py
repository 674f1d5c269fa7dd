"""SigLIP 2's NaFlex towers, which keep an image's aspect ratio. Those of fixed size are SigLIP's."""

from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

from ..base.encoder import Inputs
from ..base.media import ItemLayout, MediaSize
from ..base.transformers_tower import TransformersTower

if TYPE_CHECKING:
    from torch import Tensor


class Siglip2(TransformersTower):
    """`image_size` is the side of the square that the position embeddings were learnt for."""

    name = "siglip2"
    model_types = ("siglip2_vision_model", "siglip2")
    activation = "gelu_pytorch_tanh"
    any_size = True

    @classmethod
    def read(cls, config: Any) -> dict[str, Any]:
        side = int(config.num_patches**0.5) * config.patch_size
        return super().read(SimpleNamespace(**config.to_dict() | {"image_size": side}))

    def config(self, **more: Any) -> Any:
        return super().config(num_patches=self.settings.patches, vision_use_head=False)

    def default_processor(self) -> Any:
        import transformers

        settings = self.settings
        return transformers.Siglip2ImageProcessor(patch_size=settings.patch_size, max_num_patches=settings.patches)

    def layout(self, processor: Any, size: MediaSize) -> ItemLayout:
        from transformers.models.siglip2.image_processing_siglip2 import get_image_size_for_max_num_patches

        patch, most = self.settings.patch_size, processor.max_num_patches
        if processor.patch_size != patch or not processor.do_resize:
            raise ValueError(f"the processor must resize images, to patches of {patch} pixels")
        height, width = get_image_size_for_max_num_patches(size.height, size.width, patch, most)
        if (height // patch) * (width // patch) > most:
            raise ValueError(f"it is too thin to fit in max_num_patches, {most}")
        return ItemLayout(self.tokens(height // patch, width // patch), self.flops(most))  # Padding costs the same.

    def prepare(self, processor: Any, item: Any) -> "dict[str, Tensor]":
        return dict(self.process(processor, item))

    def unit_tokens(self, inputs: Inputs) -> list[int]:
        return [self.tokens(*shape) for shape in inputs["spatial_shapes"].tolist()]

    def build_tower(self) -> Any:
        from .modeling import Siglip2Stem

        tower = super().build_tower()
        tower.embeddings = Siglip2Stem(tower.config)
        return tower

    def encode(self, tower: Any, inputs: Inputs, lengths: list[int]) -> "Tensor":
        import torch

        pixels, shapes = inputs["pixel_values"], inputs["spatial_shapes"]
        # transformers takes a mask of four axes as it is. It would wait for the device to look at one of two.
        mask = inputs["pixel_attention_mask"].to(pixels.device, non_blocking=True).bool()[:, None, None]
        hidden = tower(pixels, mask, shapes).last_hidden_state
        grids = zip(hidden.split(1), shapes.tolist(), strict=True)
        return torch.cat([self.pool(image[:, : rows * columns], columns)[0] for image, (rows, columns) in grids])
