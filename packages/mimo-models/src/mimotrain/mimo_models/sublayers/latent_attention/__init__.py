"""Multi-head latent attention, whose keys and values come from one narrow vector for each token."""

from dataclasses import dataclass
from typing import Annotated, ClassVar

from pydantic import Field, PositiveInt

from ...lazy import Linears
from ...parameters.tensors import TensorSpecs, column_linear, row_linear, unsplit, whole_linear
from ...roles import ChangesFunction, ShapesWeights
from ..base import Sublayer, SublayerSettings

LATENT_KEYS = frozenset(
    {"q_lora_rank", "kv_lora_rank", "qk_head_dim", "qk_pos_emb_head_dim", "v_head_dim", "rotary_interleaved"}
)


class LatentAttentionSettings(SublayerSettings):
    q_lora_rank: ShapesWeights[PositiveInt | None] = None
    """In latent attention, the width that the queries are projected down to first. Default: they are not."""
    kv_lora_rank: ShapesWeights[PositiveInt] = 512
    """In latent attention, the width that all keys and values come from."""
    qk_head_dim: ShapesWeights[PositiveInt] = 128
    """In latent attention, the channels of a query or key that are not rotated. transformers: qk_nope_head_dim."""
    qk_pos_emb_head_dim: ShapesWeights[Annotated[int, Field(gt=0, multiple_of=2)]] = 64
    """In latent attention, those that are. All heads share this part of the key. transformers: qk_rope_head_dim."""
    v_head_dim: ShapesWeights[PositiveInt] = 128
    """In latent attention, the size of a value."""
    rotary_interleaved: ChangesFunction[bool] = True
    """In latent attention, neighbouring channels are rotated together, and not those half a head apart."""

    @property
    def latent_head_size(self) -> int | None:
        """The size of a query or key, in a family with latent attention."""
        return self.qk_head_dim + self.qk_pos_emb_head_dim if self._family_uses("kv_lora_rank") else None


@dataclass(frozen=True)
class LatentAttention(Sublayer[LatentAttentionSettings]):
    """tp splits the heads. Every rank has the narrow down-projections whole, and applies them to its own tokens."""

    name = "attention"
    transformers_names: ClassVar = {
        "attention": "self_attn",
        "query": "q_proj",
        "query_down": "q_a_proj",
        "query_norm": "q_a_layernorm",
        "query_up": "q_b_proj",
        "latent": "kv_a_proj_with_mqa",
        "latent_norm": "kv_a_layernorm",
        "key_value": "kv_b_proj",
        "output": "o_proj",
    }

    sharpness: float = 1.0
    """Multiplies the scores, beside the usual 1 / sqrt(key size)."""
    epsilon: float = 1e-6
    """That of the norms after the down-projections."""

    @property
    def key_size(self) -> int:
        return self.settings.qk_head_dim + self.settings.qk_pos_emb_head_dim

    def tensors(self) -> TensorSpecs:
        settings = self.settings
        width, heads, latent = settings.hidden_size, settings.num_attention_heads, settings.kv_lora_rank
        down, tensors = [("latent", latent + settings.qk_pos_emb_head_dim)], {}
        if rank := settings.q_lora_rank:
            down.append(("query_down", rank))
            tensors["query_norm.weight"] = unsplit("query_norm.weight", rank)
        tensors["latent_norm.weight"] = unsplit("latent_norm.weight", latent)
        queries = [("query_up" if rank else "query", heads * self.key_size)]
        keys_and_values = [("key_value", heads * (settings.qk_head_dim + settings.v_head_dim))]
        return (
            tensors
            | whole_linear("linear_down", width, down)
            | column_linear("linear_query", rank or width, queries)
            | column_linear("linear_key_value", latent, keys_and_values)
            | row_linear("linear_proj", "output", heads * settings.v_head_dim, width)
        )

    def module(self, linears: Linears, seq_length: int) -> object:
        from .modeling import latent_attention_spec

        return latent_attention_spec(self, linears, seq_length)

    @property
    def pair_flops(self) -> int:
        return 2 * self.settings.num_attention_heads * (self.key_size + self.settings.v_head_dim)

    @property
    def narrow_values(self) -> float:
        normed = self.settings.kv_lora_rank + (self.settings.q_lora_rank or 0)
        return normed + self.settings.qk_pos_emb_head_dim + self._saved_input(normed)

    def saved_values(self, tp: int, cp: int, tiled: bool) -> float:
        settings = self.settings
        width, heads = settings.hidden_size, settings.num_attention_heads
        down = width + self._saved_input(width) + self.narrow_values
        size = max(self.key_size, settings.v_head_dim)  # The kernel takes one size, and so gets a padded copy.
        kernel = 4 * heads * size
        if cp > 1:  # Each rank gathers the whole row's keys and values, and keeps them beside that copy.
            row = self.key_size + settings.v_head_dim + (size if self.key_size != settings.v_head_dim else 0)
            kernel = heads * (2 * size + cp * row)
        is_copied = cp > 1 or settings.v_head_dim < self.key_size
        return (down + kernel + (self._saved_input(heads * settings.v_head_dim) if is_copied else 0)) / tp
