"""An encoder that tp and pp can split, from megatron-core's `TransformerBlock`."""

from collections.abc import Sequence
from typing import Any

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from torch import Tensor

from ..description import ModelDescription, layers_by_stage
from ..families.base.media import Inputs, units_per_item
from ..families.base.towers import MegatronTower
from ..layers.block import PreNormLayer
from ..layers.kernels import Kernels
from ..layers.norms import Norm
from ..parameters.tensors import TensorSpecs, column_linear, nested, row_linear, unsplit
from .encoder import Encoder, Repeats
from .specs import BuildOptions, block_config, layer_parts, tiling_of, transformer_config
from .split_projector import SplitProjector


class MegatronEncoder(Encoder):
    """One pipeline stage of a family's stem and blocks."""

    family: MegatronTower

    def __init__(
        self, description: ModelDescription, name: str, groups: ProcessGroupCollection, options: BuildOptions
    ) -> None:
        super().__init__(description, name, groups, options.seed)
        settings = self.settings
        stage, stages = (groups.pp.rank(), groups.pp.size()) if options.split_encoder else (0, 1)
        self.pre_process, self.post_process = stage == 0, stage == stages - 1
        *earlier, count = layers_by_stage(settings.used_layers, stages)[: stage + 1]
        self._first_block = sum(earlier)

        block = self.family.block
        specific = block_config([block], settings.derived["activation"])
        tiling = tiling_of(name, settings.hidden_size, groups, options)
        self.config = transformer_config(settings, groups, options, tiling, num_layers=count, **specific)
        if self.pre_process:
            self.stem = self.family.build_stem()
        layer = ModuleSpec(PreNormLayer, submodules=layer_parts(Kernels().linears, mixer=block.mixer, mlp=block.mlp))
        layers = TransformerBlockSubmodules([layer] * count)
        self.decoder = TransformerBlock(self.config, layers, post_process=False, pg_collection=groups)
        normed = self.post_process and self.family.has_final_norm
        self.final_norm = Norm(self.config, settings.hidden_size, settings.layernorm_epsilon) if normed else None
        if not settings.trains_own_weights:
            self.requires_grad_(False)

        if self.post_process and settings.projector.type not in ("linear", "mlp"):
            self._add_unsplit_projector()
        elif self.post_process:
            sizes = {"num_layers": 1, "hidden_size": self.width, "ffn_hidden_size": self.width}
            bias = settings.projector.bias
            config = transformer_config(settings, groups, options, tiling, **sizes, add_bias_linear=bias)
            self.projector = SplitProjector(config, settings.projector.type, self.family.feature_size, groups)
            self.projector.requires_grad_(not settings.projector.frozen)

    def numbered_layers(self) -> list[tuple[int, torch.nn.Module]]:
        return list(enumerate(self.decoder.layers, self._first_block))

    def tensor_specs(self) -> TensorSpecs:
        tensors = {**super().tensor_specs(), **self.family.block.norm_tensors("final_norm", "final_norm")}
        if self.pre_process:
            for key, parameter in self.stem.named_parameters():
                tensors[f"stem.{key}"] = unsplit(f"input_{key}" if key.startswith("norm.") else key, *parameter.shape)
        for place, (index, _) in enumerate(self.numbered_layers()):
            tensors |= nested(self.family.block.tensors, f"decoder.layers.{place}", f"layers.{index}")
        inputs, width, bias = self.family.feature_size, self.width, self.settings.projector.bias
        if self.settings.projector.type == "linear":
            tensors |= column_linear("projector.encoder", inputs, [("projector.linear", width)], bias=bias)
        elif self.settings.projector.type == "mlp":
            tensors |= column_linear("projector.encoder.linear_fc1", inputs, [("projector.up", width)], bias=bias)
            tensors |= row_linear("projector.encoder.linear_fc2", "projector.down", width, width, bias=bias)
        return tensors

    def forward(self, inputs: Any, lengths: list[int], repeats: Repeats = ()) -> Tensor:
        """After the first stage, `inputs` are hidden states. So is the result before the last."""
        return super().forward(inputs, lengths, repeats) if self.post_process else self._blocks(inputs)

    def split_items(self, inputs: Inputs | Tensor, lengths: list[int]) -> Sequence[Inputs | Tensor]:
        if not isinstance(inputs, Tensor):
            return super().split_items(inputs, lengths)
        per_unit = self.family.pool(inputs[:1].detach()).size(1)
        return inputs.split(units_per_item([per_unit] * len(inputs), lengths))

    def _blocks(self, inputs: Inputs | Tensor) -> Tensor:
        if isinstance(inputs, Tensor):
            hidden = inputs.detach() if self.settings.frozen else inputs
        else:
            hidden = self.stem({key: x.to(self._device, non_blocking=True) for key, x in inputs.items()})
        if self.settings.lora and torch.is_grad_enabled():
            hidden.requires_grad_()  # Or a recomputed block would have no backward pass, even for its adapters.
        return self.decoder(hidden, attention_mask=None)

    def _encode(self, inputs: Inputs | Tensor, lengths: list[int]) -> Tensor:
        hidden = self._blocks(inputs)
        units = self.family.pool(self.final_norm(hidden) if self.final_norm else hidden)
        if sum(lengths) == len(units) * units.size(1):
            return units.flatten(0, 1)
        items = units.split(units_per_item([units.size(1)] * len(units), lengths))
        return torch.cat([item.flatten(0, 1)[:length] for item, length in zip(items, lengths, strict=True)])
