"""What is particular to CLIP and SigLIP: pixels in, tokens out."""

from collections.abc import Mapping

import torch
from megatron.core.transformer import TransformerConfig
from torch import Tensor

from .layers.norms import Norm
from .settings import EncoderSettings


class VisionStem(torch.nn.Module):
    """Cuts images into patches and embeds them. CLIP adds a class token and a norm."""

    def __init__(self, settings: EncoderSettings, config: TransformerConfig) -> None:
        super().__init__()
        clip, width, patch = settings.type == "clip", settings.hidden_size, settings.patch_size
        self.blank_shapes = {"pixel_values": (3, settings.image_size, settings.image_size)}
        self.patch_embedding = torch.nn.Conv2d(3, width, patch, stride=patch, bias=not clip)
        self.position_embedding = torch.nn.Parameter(torch.empty(settings.patches + clip, width))
        self.class_token = torch.nn.Parameter(torch.empty(width)) if clip else None
        self.norm = Norm(config, width, settings.layernorm_epsilon) if clip else torch.nn.Identity()

    def forward(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Returns [images, tokens, width]."""
        pixels = inputs["pixel_values"].to(self.position_embedding.dtype)
        tokens = self.patch_embedding(pixels).flatten(2).mT
        if self.class_token is not None:
            tokens = torch.cat([self.class_token.expand(len(pixels), 1, -1), tokens], dim=1)
        return self.norm((tokens + self.position_embedding).contiguous())
