"""Gemma 3 sees an image as one square between two tokens, and averages its patches."""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from PIL.Image import Image
from torch import Tensor

from ...standalone.images import PatchItems
from ...standalone.items import ItemLayout, MediaSize


@dataclass(frozen=True, kw_only=True)
class Gemma3Items(PatchItems):
    image_size: int
    tokens: tuple[str, ...]
    """The one before an image, the placeholder, and the one after."""

    def image_layout(self, size: MediaSize) -> ItemLayout:
        (start, placeholder, end), side = self.tokens, self.image_size // self.patch_size
        layout = self.grid_layout(side, side)
        return replace(layout, text=f"\n\n{start}{placeholder * layout.count}{end}\n\n", placeholder=placeholder)

    def prepare_image(self, image: Image) -> dict[str, Tensor]:
        return {"pixel_values": self.process_image(image)["pixel_values"]}


class AveragingProjector(torch.nn.Module):
    """Takes rows of patches side by side. Their mean passes an RMSNorm with 1 + weight, and a matrix."""

    matrix_parameters = ("matrix",)

    def __init__(self, inputs: int, width: int, eps: float) -> None:
        super().__init__()
        self.norm_offset, self.eps = torch.nn.Parameter(torch.zeros(inputs)), eps
        self.matrix = torch.nn.Parameter(torch.zeros(inputs, width))

    def forward(self, rows: Tensor) -> Tensor:
        means = rows.unflatten(1, (-1, len(self.matrix))).mean(1)
        normed = F.rms_norm(means.float(), self.norm_offset.shape, 1 + self.norm_offset.float(), self.eps)
        return normed.to(rows.dtype) @ self.matrix
