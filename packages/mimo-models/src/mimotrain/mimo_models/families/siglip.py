"""SigLIP's vision tower, without its pooling head."""

from typing import Any

from .base.vision_transformer import VisionTransformer


class Siglip(VisionTransformer):
    name = "siglip"
    model_types = ("siglip_vision_model", "siglip")
    activation = "gelu_pytorch_tanh"

    def config(self, **more: Any) -> Any:
        return super().config(vision_use_head=False, **more)

    def default_processor(self) -> Any:
        import transformers

        return transformers.SiglipImageProcessorPil(size=dict.fromkeys(("height", "width"), self.settings.image_size))
