"""megatron-core's self-attention, with a shorter way from the projection to the kernel."""

from collections.abc import Sequence
from functools import partial
from typing import TYPE_CHECKING

import torch
from megatron.core.transformer.attention import SelfAttention, SelfAttentionSubmodules
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from megatron.core.utils import ensure_params_ready
from torch import Tensor

from ...layers.attention.cache import attend_with_past, first_past
from ...layers.attention.core import FusedAttention
from ...layers.attention.rotary import SplitAndRotate
from ...layers.block import Branch, only
from ...layers.fusion import Fusion
from ...layers.norms import Norm
from ...layers.tiling.tiles import Tiled, each, recomputed

if TYPE_CHECKING:
    from . import Attention


def attention_spec(attention: "Attention", linears: MLPSubmodules, seq_length: int) -> ModuleSpec:
    qk_norm = attention.qk_norm
    submodules = SelfAttentionSubmodules(
        linear_qkv=linears.linear_fc1,
        core_attention=partial(FusedAttention, seq_length=seq_length, scale=attention.scale, window=attention.window),
        linear_proj=linears.linear_fc2,
        q_layernorm=Norm if qk_norm else None,
        k_layernorm=Norm if qk_norm else None,
    )
    kind = CausalAttention if attention.causal else BidirectionalAttention
    return ModuleSpec(kind, params={"attn_mask_type": AttnMaskType.arbitrary}, submodules=submodules)


class _Attention(SelfAttention):
    def _attend(self, query: Tiled, key: Tiled, value: Tiled, cu_seqlens: Tensor | None, **masks: object) -> Tiled:
        attend = partial(self.core_attention, **masks)
        if self.checkpoint_core_attention and self.training:
            return recomputed(attend, query, key, value, cu_seqlens)
        return attend(query, key, value, cu_seqlens)


class CausalAttention(_Attention):
    """The language model's attention, over a packed row of [tokens, 1, hidden]."""

    def __init__(self, *args: object, **kwargs: object) -> None:
        super().__init__(*args, **kwargs)
        self.split_and_rotate = SplitAndRotate()
        self.output_gate = _OutputGate()
        self._sharing = max(1, self.config.tiling.slices.size // self.config.num_query_groups)
        """The slices that share a key head. Each takes their whole group, and then its own queries."""
        self.past: Sequence[Tiled] | None = None
        """In generation, each sample's keys and values so far, padded on the left, and which slots are not padding."""

    def forward(
        self,
        hidden_states: Tiled,
        attention_mask: Tensor,
        rotary_pos_emb: Tensor,
        rows: Tiled | None = None,
        **masks: object,
    ) -> Branch:
        """The mask is the row's `cu_seqlens`, on the host, and the rotary embedding is its `rotation_table`.

        With `rows`, the result is that of those tokens alone.
        """
        tiling, options = self.config.tiling, self.core_attention.options
        mixed, _ = self.linear_qkv(hidden_states)
        if self._sharing > 1:
            mixed = tiling.pooled(mixed, self._sharing)
        table, norms = tiling.cut(rotary_pos_emb), self._norm_weights()
        query, key, value, *gates = each(self._heads, mixed, table, tiling.slice_index, *norms)
        if self.past:
            output, *self.past = each(attend_with_past, query, key, value, options, *self.past)
        else:
            output = self._attend(query, key, value, attention_mask, **masks)
            if self.past is not None:
                self.past = each(first_past, key, value, attention_mask.diff().tolist(), options.window)
        if gates:
            output = self.output_gate(output, *gates)
        return self.linear_proj(each(lambda heads: heads.flatten(1).unsqueeze(1), only(rows, output)))

    def _norm_weights(self) -> tuple[Tensor, ...]:
        if self.q_layernorm is None:
            return ()
        weights = self.q_layernorm.weight, self.k_layernorm.weight
        ensure_params_ready(weights)  # Their modules are not called, so no hook waits for an overlapped gather.
        return weights

    def _heads(self, mixed: Tensor, table: Tensor, slice_index: int, *weights: Tensor) -> tuple[Tensor, ...]:
        """Returns a slice's queries, keys, values and any gates."""
        config, sharing = self.config, self._sharing
        gated, queries = config.attention_output_gate, config.num_attention_heads // config.num_query_groups
        mixed = mixed.view(len(mixed), -1, (2 if gated else 1) * queries + 2, config.kv_channels)
        if config.layernorm_zero_centered_gamma:
            weights = tuple(1 + weight.float() for weight in weights)
        norms = (*weights, config.layernorm_epsilon) if weights else None
        query, key, value, *gates = self.split_and_rotate(mixed, table, norms, gated)
        if sharing > 1:
            query, *gates = (x.chunk(sharing, dim=1)[slice_index % sharing] for x in (query, *gates))
        return query, key, value, *gates


class _OutputGate(Fusion):
    @staticmethod
    def formula(heads: Tensor, gates: Tensor) -> Tensor:
        return heads * gates.sigmoid()


class BidirectionalAttention(_Attention):
    """An encoder's attention, over [items, tokens, hidden]. In that order, the kernel needs no copy in or out."""

    def forward(self, hidden_states: Tiled, **unused: object) -> Branch:
        query, key, value = each(self._heads, self.linear_qkv(hidden_states)[0])
        return self.linear_proj(each(torch.flatten, self._attend(query, key, value, None), 2))

    def _heads(self, mixed: Tensor) -> tuple[Tensor, ...]:
        return mixed.unflatten(2, (-1, 3, self.config.kv_channels)).unbind(3)
