"""Resizes learnt position embeddings by matrix products.

torch's own interpolation has no deterministic backward pass on a GPU before torch 2.16.
"""

import functools

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.dinov2.modeling_dinov2 import Dinov2Embeddings
from transformers.models.siglip2.modeling_siglip2 import Siglip2VisionEmbeddings


class Dinov2Stem(Dinov2Embeddings):
    def interpolate_pos_encoding(self, embeddings: Tensor, height: int, width: int) -> Tensor:
        side, rows, columns = (size // self.config.patch_size for size in (self.config.image_size, height, width))
        if rows == columns == side:
            return self.position_embeddings
        class_token, patches = self.position_embeddings[0].split([1, side * side])
        resized = _resized(patches.unflatten(0, (side, side)), rows, columns, "bicubic", antialias=False)
        return torch.cat([class_token, resized]).unsqueeze(0)


class Siglip2Stem(Siglip2VisionEmbeddings):
    @staticmethod
    def resize_positional_embeddings(grid: Tensor, spatial_shapes: Tensor, max_length: int) -> Tensor:
        shapes = [(rows, columns) for rows, columns in spatial_shapes.tolist()]
        padded = {}
        for rows, columns in dict.fromkeys(shapes):
            resized = _resized(grid, rows, columns, "bilinear", antialias=True)
            padded[rows, columns] = F.pad(resized, (0, 0, 0, max_length - len(resized)))  # Nothing attends to padding.
        return torch.stack([padded[shape] for shape in shapes])


def _resized(grid: Tensor, rows: int, columns: int, mode: str, antialias: bool) -> Tensor:
    """Turns [side, side, width] into [rows * columns, width], as `F.interpolate` does in fp32."""
    down, across = (_shares(len(grid), size, mode, antialias, grid.device) for size in (rows, columns))
    taller = (down @ grid.float().flatten(1)).unflatten(1, grid.shape[1:])
    return (across @ taller).flatten(0, 1).to(grid.dtype)


@functools.lru_cache(maxsize=1024)
def _shares(old: int, new: int, mode: str, antialias: bool, device: torch.device) -> Tensor:
    """Returns [new, old]: the share of each old position in each new one. Resizing the identity shows it."""
    shares = F.interpolate(torch.eye(old)[None, None], (new, old), mode=mode, antialias=antialias)
    return shares[0, 0].to(device, non_blocking=True)
