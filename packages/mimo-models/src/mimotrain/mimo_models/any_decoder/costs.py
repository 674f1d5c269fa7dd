"""What the blocks of one of transformers' decoders cost, judged by the shapes of their weights."""

import math
import re
from dataclasses import dataclass

from torch import nn

from ..lazy import Device, Dtype
from ..settings import LanguageSettings
from .anatomy import Decoder
from .config import first_of

_SAVED_PER_CHANNEL = 1.25
"""For each input and output of a block's matrices. It stands for the norms and activations between them too."""


@dataclass(frozen=True)
class MeasuredBlock:
    """Answers as a native block does, and as its one sublayer."""

    size: int
    active_weights: int
    pair_flops: int
    channels: float
    """The inputs and outputs of the matrices that one token passes through."""
    in_matrices: float
    """The part of `size` that is in hidden matrices."""
    state_flops = 0
    reach = None

    def parameters(self, tp: int, ep: int = 1) -> tuple[float, float]:
        return self.size, 0

    def matrix_weights(self, tp: int) -> float:
        return self.in_matrices

    def saved_values(self, tp: int, cp: int, tiled: bool) -> float:
        return _SAVED_PER_CHANNEL * self.channels

    def kernel(self, device: Device, dtype: Dtype) -> None:
        return None


def measured_blocks(decoder: Decoder, settings: LanguageSettings) -> list[MeasuredBlock]:
    """Returns one for each of `num_layers`. They share the mean, since not every model keeps a list of as many."""
    config, count = decoder.model.config.get_text_config(), settings.num_layers
    experts = first_of(config, "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts")
    visited = first_of(config, "num_experts_per_tok", "moe_topk", "top_k_experts", "moe_k")
    tables = {each.weight for each in decoder.blocks.modules() if isinstance(each, nn.Embedding)}
    weights = channels = 0.0
    for key, matrix in decoder.blocks.named_parameters():
        if matrix.dim() > 1 and matrix not in tables:
            share = visited / experts if experts and visited and ".experts." in key else 1
            weights += share * matrix.numel()
            channels += share * math.prod(matrix.shape[:-2]) * sum(matrix.shape[-2:])
    attending = sum(any(map(_attends, block.modules())) for block in decoder.blocks)
    pairs = 4 * settings.num_attention_heads * settings.head_size * attending
    size = sum(each.numel() for each in decoder.blocks.parameters())
    hidden = sum(decoder.model.get_parameter(key).numel() for key in decoder.hidden_matrices)
    mean = MeasuredBlock(size // count, round(weights / count), pairs // count, channels / count, hidden / count)
    return [mean] * count


def _attends(module: nn.Module) -> bool:
    return bool(re.search(r"(?<!Linear)(?<!Lightning)Attention", type(module).__name__))
