"""A block: two sublayers, each behind a norm."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ..huggingface.weight_map import weights
from ..parameters.tensors import Shape, TensorSpec, TensorSpecs, nested, unsplit
from .base import AnySublayer

type NormKind = Literal["rms", "zero_centered_rms", "layer"]
"""RMSNorm; RMSNorm that multiplies by 1 + weight; or LayerNorm, which has a bias."""


@dataclass(frozen=True)
class Block:
    mixer: AnySublayer
    """The half in which tokens meet, such as attention."""
    mlp: AnySublayer
    norm: NormKind
    post_norms: bool = False
    """Whether each sublayer's output is normalised too, before it is added."""

    @property
    def sublayers(self) -> tuple[AnySublayer, AnySublayer]:
        return self.mixer, self.mlp

    def norm_tensors(self, key: str, name: str) -> dict[str, TensorSpec]:
        """Declares the module `key` as a norm of this block's kind, under the logical `name`."""
        parts = ("weight", "bias") if self.norm == "layer" else ("weight",)
        return {f"{key}.{part}": unsplit(f"{name}.{part}", self.mixer.settings.hidden_size) for part in parts}

    @cached_property
    def halves(self) -> tuple[TensorSpecs, TensorSpecs]:
        """The tensors of each half, by their keys in megatron-core's layer, with logical names inside the block."""
        mixer = nested(self.mixer.tensors(), "self_attention", self.mixer.name)
        mlp = nested(self.mlp.tensors(), "mlp", self.mlp.name)
        if self.post_norms:
            mixer |= self.norm_tensors("post_mixer_norm", "post_attention_norm")
            mlp |= self.norm_tensors("post_mlp_norm", "post_mlp_norm")
        return (
            self.norm_tensors("input_layernorm", "attention_norm") | mixer,
            self.norm_tensors("pre_mlp_layernorm", "mlp_norm") | mlp,
        )

    @property
    def tensors(self) -> TensorSpecs:
        return {**self.halves[0], **self.halves[1]}

    def saved_values(self, tp: int, cp: int, tiled: bool) -> float:
        """Returns what `Sublayer.saved_values` does, for both halves."""
        outputs = 2 * self.mixer.settings.hidden_size / tp if self.post_norms else 0
        return sum(sublayer.saved_values(tp, cp, tiled) for sublayer in self.sublayers) + outputs

    @cached_property
    def _sizes(self) -> tuple[int, int, int]:
        """The parameters that tp splits, those that it does not, and the routed experts'."""
        dense = [tensor for tensor in self.tensors.values() if not tensor.experts]
        split = sum(tensor.size for tensor in dense if tensor.axis is not None)
        whole = sum(tensor.size for tensor in dense if tensor.axis is None)
        return split, whole, sum(tensor.size * tensor.experts for tensor in self.tensors.values())

    def parameters(self, tp: int, ep: int = 1) -> tuple[float, float]:
        """Returns a rank's share without the routed experts, and its share of those."""
        split, whole, experts = self._sizes
        return split / tp + whole, experts / (tp * ep)

    def matrix_weights(self, tp: int) -> float:
        """Returns the hidden matrices' part of `parameters`' first figure."""
        matrices = [tensor for tensor in self.tensors.values() if tensor.hidden_matrices and not tensor.experts]
        return sum(tensor.size / (1 if tensor.axis is None else tp) for tensor in matrices)

    @cached_property
    def transformers_keys(self) -> dict[str, str]:
        """transformers' key for each logical parameter, both inside the block."""
        norms = {"attention_norm": "input_layernorm", "mlp_norm": "post_attention_layernorm"}
        if self.post_norms:
            norms |= {"post_attention_norm": "post_attention_layernorm", "mlp_norm": "pre_feedforward_layernorm"}
            norms["post_mlp_norm"] = "post_feedforward_layernorm"
        keys = weights(norms, bias=self.norm == "layer")
        for sublayer in self.sublayers:
            words = {**sublayer.transformers_names, **sublayer.renames}
            own = [name for tensor in sublayer.tensors().values() for name in tensor.shapes]
            for name in (f"{sublayer.name}.{name}" for name in (*own, *sublayer.buffers())):
                keys[name] = ".".join(words.get(part, part) for part in name.split("."))
        return keys

    @cached_property
    def linear_layers(self) -> dict[str, Shape]:
        """The outputs and inputs of each linear layer, but for the routers' and the routed experts'."""
        tensors = [each for each in self.tensors.values() if each.is_linear]
        shapes = (pair for tensor in tensors if not tensor.experts for pair in tensor.shapes.items())
        return {name.removesuffix(".weight"): shape for name, shape in shapes}
