"""Softmax attention, with grouped queries."""

from dataclasses import dataclass
from typing import ClassVar

from pydantic import PositiveFloat, PositiveInt

from ...lazy import Linears
from ...module_settings import TransformerSettings
from ...parameters.tensors import TensorSpecs, column_linear, row_linear, unsplit
from ...roles import ChangesFunction
from ..base import LayerFrequency, Sublayer, SublayerSettings


class AttentionSettings(SublayerSettings):
    sliding_window: ChangesFunction[PositiveInt | None] = None
    """The tokens that a query sees, itself included. Default: the family's, which for most is all."""
    window_attn_skip_freq: ChangesFunction[LayerFrequency | None] = None
    """Every Nth block has no window. Or a list, with 1 for a window and 0 for none. Default: the family's."""
    rotary_base_local: ChangesFunction[PositiveFloat] = 10000.0
    """Base of the rotary embedding in blocks with a window, if the family gives those their own. It is not scaled."""
    query_pre_attn_scalar: ChangesFunction[PositiveInt | None] = None
    """Scores are divided by the root of this. Default: the size of a head."""

    @property
    def derived(self) -> dict[str, object]:
        return super().derived | {"query_pre_attn_scalar": self.query_pre_attn_scalar or self.head_size}


@dataclass(frozen=True)
class Attention(Sublayer[TransformerSettings]):
    name = "attention"
    transformers_names: ClassVar = {
        "attention": "self_attn",
        "query": "q_proj",
        "key": "k_proj",
        "value": "v_proj",
        "output": "o_proj",
        "query_norm": "q_norm",
        "key_norm": "k_norm",
    }

    causal: bool = True
    """A language model's, with rotary positions over a packed row. Otherwise every token sees its whole item."""
    qkv_bias: bool = False
    output_bias: bool = False
    """It must equal the MLP's `bias`, since megatron-core has one setting for both."""
    qk_norm: bool = False
    """Whether an RMSNorm follows each query and key head."""
    output_gate: bool = False
    """Whether a sigmoid gates each head's output. In `query`, each head's rows are then followed by its gate's."""
    window: int | None = None
    """The tokens that a query sees, itself included."""
    scale: float | None = None
    """Multiplies the scores. Default: 1 / sqrt(head size)."""

    @property
    def _widths(self) -> tuple[int, int, int]:
        """Those of the queries, the output gates and the keys."""
        settings = self.settings
        queries = settings.num_attention_heads * settings.head_size
        return queries, queries if self.output_gate else 0, settings.kv_heads * settings.head_size

    def tensors(self) -> TensorSpecs:
        settings, (queries, gates, keys) = self.settings, self._widths
        parts = [("query", queries + gates), ("key", keys), ("value", keys)]
        tensors = column_linear("linear_qkv", settings.hidden_size, parts, bias=self.qkv_bias, groups=settings.kv_heads)
        tensors |= row_linear("linear_proj", "output", queries, settings.hidden_size, bias=self.output_bias)
        if self.qk_norm:
            tensors["q_layernorm.weight"] = unsplit("query_norm.weight", settings.head_size)
            tensors["k_layernorm.weight"] = unsplit("key_norm.weight", settings.head_size)
        return tensors

    def module(self, linears: Linears, seq_length: int) -> object:
        from .modeling import attention_spec

        return attention_spec(self, linears, seq_length)

    def megatron_config(self) -> dict[str, bool]:
        return {"add_qkv_bias": self.qkv_bias, "qk_layernorm": self.qk_norm, "attention_output_gate": self.output_gate}

    @property
    def reach(self) -> int | None:
        return self.window

    @property
    def pair_flops(self) -> int:
        return 4 * self._widths[0]

    def saved_values(self, tp: int, cp: int, tiled: bool) -> float:
        width, (queries, gates, keys) = self.settings.hidden_size, self._widths
        grouped = queries + 2 * keys * cp  # Each rank gathers the whole row's keys and values.
        if self.qk_norm:  # The norms keep the whole projection.
            grouped += queries + gates + 2 * keys
        outputs = queries + gates + self._saved_input(gates)
        if cp > 1:  # The outputs of the row's spans are joined in a copy.
            outputs += queries if gates else self._saved_input(queries)
        # Ranks that share a key head each hold its whole group.
        return (width + self._saved_input(width) + outputs) / tp + grouped / min(tp, self.settings.kv_heads)
