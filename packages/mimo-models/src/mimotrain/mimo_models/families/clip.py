"""CLIP's vision tower."""

from typing import Any

from .base.vision_transformer import VisionTransformer


class Clip(VisionTransformer):
    name = "clip"
    model_types = ("clip_vision_model", "clip")
    keys = VisionTransformer.keys | {"keep_class_token"}
    activation = "quick_gelu"
    class_token = True

    def default_processor(self) -> Any:
        import transformers

        side = self.settings.image_size
        square = {"height": side, "width": side}
        return transformers.CLIPImageProcessorPil(size={"shortest_edge": side}, crop_size=square)
