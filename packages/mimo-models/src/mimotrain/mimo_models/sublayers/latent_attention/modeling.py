"""Latent attention on packed rows. megatron-core's needs Transformer Engine for those, and cannot run on tiles."""

from collections.abc import Sequence
from functools import partial

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.transformer.mlp import MLPSubmodules
from megatron.core.transformer.spec_utils import ModuleSpec
from torch import Tensor

from ...layers.attention.cache import attend_with_past, first_past
from ...layers.attention.core import FusedAttention
from ...layers.block import Branch, only
from ...layers.fusion import Fusion
from ...layers.linear import WholeLinear
from ...layers.norms import Norm
from ...layers.numerics import LayerConfig
from ...layers.tiling.tiles import Tiled, each, recomputed
from . import LatentAttention


def latent_attention_spec(attention: LatentAttention, linears: MLPSubmodules, seq_length: int) -> ModuleSpec:
    return ModuleSpec(
        LatentSelfAttention, params={"attention": attention, "linears": linears, "seq_length": seq_length}
    )


class LatentSelfAttention(torch.nn.Module):
    def __init__(
        self,
        config: LayerConfig,
        attention: LatentAttention,
        linears: MLPSubmodules,
        seq_length: int,
        pg_collection: ProcessGroupCollection,
        **unused: object,
    ) -> None:
        super().__init__()
        settings = self.settings = attention.settings
        self.config, width, heads = config, config.hidden_size, config.num_attention_heads
        latent, rank = settings.kv_lora_rank, settings.q_lora_rank
        self._widths = [latent, settings.qk_pos_emb_head_dim, rank or 0]
        common = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": True}
        common |= {"is_expert": False, "tp_group": pg_collection.tp}
        self.linear_down = WholeLinear(width, sum(self._widths), config, pg_collection.tp)
        self.latent_norm = Norm(config, latent, attention.epsilon)
        self.query_norm = Norm(config, rank, attention.epsilon) if rank else None
        self.linear_query = linears.linear_fc1(rank or width, heads * attention.key_size, gather_output=False, **common)
        both = heads * (settings.qk_head_dim + settings.v_head_dim)
        self.linear_key_value = linears.linear_fc1(latent, both, gather_output=False, **common)
        self.linear_proj = linears.linear_fc2(heads * settings.v_head_dim, width, input_is_parallel=True, **common)
        self.heads = _Heads()
        self.core_attention = FusedAttention(config, seq_length, scale=attention.sharpness * attention.key_size**-0.5)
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
        tiling, settings = self.config.tiling, self.settings
        latent, shared_key, narrow_query = each(Tensor.split, self.linear_down(hidden_states)[0], self._widths, -1)
        query, _ = self.linear_query(self.query_norm(narrow_query) if self.query_norm else hidden_states)
        both, _ = self.linear_key_value(self.latent_norm(latent))
        shared_key, table = tiling.spread(each(Tensor.contiguous, shared_key)), tiling.cut(rotary_pos_emb)
        query, key, value = self.heads(
            query, both, shared_key, table, settings.qk_head_dim, settings.rotary_interleaved
        )
        output = self._attend(query, key, value, attention_mask, **masks)
        return self.linear_proj(each(lambda heads: heads.flatten(1).unsqueeze(1), only(rows, output)))

    def _attend(self, query: Tiled, key: Tiled, value: Tiled, cu_seqlens: Tensor, **masks: object) -> Tiled:
        if self.past:
            output, *self.past = each(attend_with_past, query, key, value, self.core_attention.options, *self.past)
            return output
        if self.past is not None:
            self.past = each(first_past, key, value, cu_seqlens.diff().tolist(), None)
        if self.training and self.config.recompute_granularity == "selective":
            return recomputed(partial(self.core_attention, **masks), query, key, value, cu_seqlens)
        return self.core_attention(query, key, value, cu_seqlens, **masks)


class _Heads(Fusion):
    """Returns the queries, keys and values, each [tokens, heads, size]. The first `still` channels are not rotated."""

    @staticmethod
    def formula(
        query: Tensor, both: Tensor, shared_key: Tensor, table: Tensor, still: int, interleaved: bool
    ) -> tuple[Tensor, ...]:
        cos, sin = table[:, :, None].unbind(1)

        def rotated(x: Tensor) -> list[Tensor]:
            # Pairs end up half a head apart either way. Queries and keys agree in that, so no score changes.
            first, second = x.unflatten(2, (-1, 2)).unbind(3) if interleaved else x.chunk(2, dim=2)
            return [first * cos - second * sin, second * cos + first * sin]

        turning = shared_key.size(2)
        query, turning_query = query.view(len(query), -1, still + turning).split([still, turning], dim=2)
        heads = query.size(1)
        both = both.view(len(both), heads, -1)
        key, value = both.split([still, both.size(2) - still], dim=2)
        key = torch.cat([key, *(half.expand(-1, heads, -1) for half in rotated(shared_key))], dim=2)
        # A view of the values would keep the whole projection until the backward pass.
        return torch.cat([query, *rotated(turning_query)], dim=2), key, value.contiguous()
