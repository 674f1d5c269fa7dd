"""An encoder and its projector, from megatron-core's `TransformerBlock` and `MultimodalProjector`."""

import warnings
from collections.abc import Mapping
from functools import partial

import torch
import torch.nn.functional as F
from megatron.core.models.vision.multimodal_projector import MultimodalProjector
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from torch import Tensor

from .description import ModelDescription
from .layers import LINEARS, BuildOptions, attention_parts, layer_spec, mlp_parts, transformer_config
from .vision import VisionStem


def _quick_gelu(x: Tensor) -> Tensor:
    # megatron-core's is compiled, which on a CPU takes a C++ compiler.
    return x * torch.sigmoid(1.702 * x)


_ACTIVATIONS = {"clip": _quick_gelu, "siglip": partial(F.gelu, approximate="tanh")}


class Encoder(torch.nn.Module):
    """Media items in, one row of the language model's width per placeholder out."""

    def __init__(
        self, description: ModelDescription, name: str, groups: ProcessGroupCollection, options: BuildOptions
    ) -> None:
        super().__init__()
        self.settings = settings = description.settings.encoders[name]
        self.pg_collection = groups
        self.config = transformer_config(
            settings, groups, options, num_layers=settings.used_layers, activation_func=_ACTIVATIONS[settings.type]
        )
        self.stem = VisionStem(settings, self.config)
        layers = TransformerBlockSubmodules([layer_spec(**attention_parts(), **mlp_parts())] * settings.used_layers)
        self.decoder = TransformerBlock(self.config, layers, post_process=False, pg_collection=groups)
        self.requires_grad_(not settings.frozen)

        width = description.settings.language.hidden_size
        config = transformer_config(settings, groups, options, num_layers=1, hidden_size=width, ffn_hidden_size=width)
        kind = "affine" if settings.projector.type == "linear" else "mlp"
        with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # It calls MLP in an old way.
            self.projector = MultimodalProjector(config, LINEARS, kind, settings.hidden_size, pg_collection=groups)
        self.projector.requires_grad_(not settings.projector.frozen)

    def block_of(self, layer: int) -> int:
        """The block of the whole encoder that this stage's `layer` is."""
        return layer

    def blank_inputs(self) -> tuple[dict[str, Tensor], list[int]]:
        """Arguments for one item of no content."""
        return {key: torch.zeros(1, *shape) for key, shape in self.stem.blank_shapes.items()}, [1]

    def forward(self, inputs: Mapping[str, Tensor], lengths: list[int]) -> Tensor:
        """Returns [sum(lengths), width], item by item."""
        hidden = self.decoder(self.stem(inputs), attention_mask=None)
        # CLIP's class token comes first and has no placeholder.
        return self.projector(hidden[-lengths[0] :].transpose(0, 1).flatten(0, 1))
