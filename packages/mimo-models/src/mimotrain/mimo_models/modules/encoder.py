"""An encoder and its projector, from megatron-core's `TransformerBlock` and `MultimodalProjector`."""

import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
import torch.nn.functional as F
from megatron.core.models.vision.multimodal_projector import MultimodalProjector
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.transformer_block import TransformerBlock, TransformerBlockSubmodules
from torch import Tensor

from ..description import ModelDescription, layers_by_stage
from ..layers.norms import Norm
from .feature_cache import FeatureCache
from .specs import LINEARS, BuildOptions, attention_parts, layer_spec, mlp_parts, transformer_config


def _quick_gelu(x: Tensor) -> Tensor:
    # megatron-core's is compiled, which on a CPU takes a C++ compiler.
    return x * torch.sigmoid(1.702 * x)


def _tanh_gelu(x: Tensor) -> Tensor:
    return F.gelu(x, approximate="tanh")


_ACTIVATIONS = {"quick_gelu": _quick_gelu, "gelu_pytorch_tanh": _tanh_gelu, "gelu": F.gelu}


class Encoder(torch.nn.Module):
    """One pipeline stage of an encoder: media items in, one row of the language model's width per placeholder out."""

    def __init__(
        self, description: ModelDescription, name: str, groups: ProcessGroupCollection, options: BuildOptions
    ) -> None:
        super().__init__()
        self.settings = settings = description.settings.encoders[name]
        self.pg_collection, self.width = groups, description.settings.feature_width(name)
        stage, stages = (groups.pp.rank(), groups.pp.size()) if options.split_encoder else (0, 1)
        self.pre_process, self.post_process = stage == 0, stage == stages - 1
        *earlier, count = layers_by_stage(settings.used_layers, stages)[: stage + 1]
        self._first_block = sum(earlier)
        self.cache: FeatureCache | None = None

        activation = _ACTIVATIONS[settings.derived["activation"]]
        self.config = transformer_config(settings, groups, options, num_layers=count, activation_func=activation)
        if self.pre_process:
            self.stem = settings.family.build_stem()
        layers = TransformerBlockSubmodules([layer_spec(**attention_parts(), **mlp_parts())] * count)
        self.decoder = TransformerBlock(self.config, layers, post_process=False, pg_collection=groups)
        normed = self.post_process and settings.family.has_final_norm
        self.final_norm = Norm(self.config, settings.hidden_size, settings.layernorm_epsilon) if normed else None
        if settings.frozen:
            self.requires_grad_(False)

        if self.post_process:
            sizes = {"num_layers": 1, "hidden_size": self.width, "ffn_hidden_size": self.width}
            config = transformer_config(settings, groups, options, **sizes)
            kind = "affine" if settings.projector.type == "linear" else "mlp"
            with warnings.catch_warnings(action="ignore", category=DeprecationWarning):  # It calls MLP in an old way.
                self.projector = MultimodalProjector(config, LINEARS, kind, settings.hidden_size, pg_collection=groups)
            self.projector.requires_grad_(not settings.projector.frozen)

    def block_of(self, layer: int) -> int:
        """Returns the index, in the whole encoder, of this stage's `layer`."""
        return self._first_block + layer

    def blank_inputs(self) -> dict[str, Tensor]:
        """Returns the inputs of one item of zeros, for a replica that has no items but must run."""
        return {key: torch.zeros(1, *shape) for key, shape in self.stem.blank_shapes.items()}

    def forward(self, inputs: Mapping[str, Tensor] | Tensor, lengths: list[int]) -> Tensor:
        """Returns [sum(lengths), width], item by item. `inputs` may be on the host, or be a stage's hidden states."""
        if self.cache and not isinstance(inputs, Tensor):
            items = self.cache.features(inputs, lengths, self._encode, self._device, count=self.training)
        elif self.post_process:
            items = self._encode(inputs, lengths)
        else:
            return self._blocks(inputs)
        rows = torch.cat(items)
        return self.projector(self.final_norm(rows) if self.final_norm else rows)

    def keep_features(self, folder: Path) -> None:
        """Starts to cache features in `folder`. Call this on all tensor-parallel ranks, once the weights are final."""
        # What only the projector or the placement of files depends on must not part two runs' entries.
        shape = self.settings.model_dump_json(exclude={"projector", "from_pretrained", "init_method_std"})
        weights = [*self.stem.parameters(), *self.decoder.parameters()]
        self.cache = FeatureCache(folder, f"{shape} {self._device.type}", weights, self.pg_collection.tp)

    @property
    def _device(self) -> torch.device:
        return next(self.parameters()).device

    def _blocks(self, inputs: Mapping[str, Tensor] | Tensor) -> Tensor:
        if isinstance(inputs, Tensor):
            hidden = inputs.detach() if self.settings.frozen else inputs
        else:
            hidden = self.stem({key: x.to(self._device, non_blocking=True) for key, x in inputs.items()})
        return self.decoder(hidden, attention_mask=None)

    def _encode(self, inputs: Mapping[str, Tensor] | Tensor, lengths: list[int]) -> list[Tensor]:
        first = self.settings.family.dropped_tokens
        items = self._blocks(inputs)[:, first : first + max(lengths)].unbind()
        return [item[:length] for item, length in zip(items, lengths, strict=True)]
