"""A gated delta net's projections, convolution and norm, for packed rows.

megatron-core's `GatedDeltaNet` needs fla, and its plain form refuses packed rows.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer.mlp import MLPSubmodules
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ...layers.attention.context_parallel import heads_to_tokens, tokens_to_heads
from ...layers.block import Branch, only
from ...layers.forks import Forks, unforked
from ...layers.fusion import Fusion
from ...layers.norms import rms_norm
from ...layers.numerics import LayerConfig
from ...layers.tiling.tiles import Tiled, each
from . import DeltaNetSizes
from .kernels import delta_rule
from .rule import chunked_delta_rule, delta_rule_step, delta_rule_with_state


class GatedDeltaNet(torch.nn.Module):
    """Takes the place of a block's attention, over a packed row of [tokens, 1, hidden].

    Tensor parallelism splits the heads. Context parallelism splits them further between the two projections, so that
    each block runs the recurrence over the whole row.
    """

    def __init__(
        self,
        sizes: DeltaNetSizes,
        config: LayerConfig,
        submodules: MLPSubmodules,
        pg_collection: ProcessGroupCollection,
        layer_number: int,
        pp_layer_offset: int,
        **unused: object,
    ) -> None:
        super().__init__()
        self.tiling = config.tiling
        slices, held = self.tiling.slices.size, len(self.tiling.slices.own)
        self.past: Sequence[Tiled] | None = None
        """In generation, each sample's last inputs to the convolution, and its state."""
        self.recompute = config.recompute_granularity
        if config.recompute_method == "block" and layer_number - pp_layer_offset > config.recompute_num_layers:
            self.recompute = None  # Only the stage's first layers are recomputed.
        self.key_size, self.value_size = sizes.linear_key_head_dim, sizes.linear_value_head_dim
        self.key_heads, value_heads = sizes.linear_num_key_heads // slices, sizes.linear_num_value_heads // slices
        keys, values = self.key_heads * self.key_size, value_heads * self.value_size
        self.sections = [keys, keys, values, value_heads, value_heads]
        """The widths of a slice's queries, keys, values, betas and decays. In `in_proj`, they follow the gates."""

        common = {"config": config, "init_method": config.init_method, "bias": False, "skip_bias_add": True}
        common |= {"is_expert": False, "tp_group": pg_collection.tp, "pg_collection": pg_collection}
        projected = (values + sum(self.sections)) * slices
        self.in_proj = submodules.linear_fc1(config.hidden_size, projected, gather_output=False, **common)
        self.conv_weight = _split_parameter(held * (2 * keys + values), 1, sizes.linear_conv_kernel_dim)
        self.A_log, self.dt_bias = _split_parameter(held * value_heads), _split_parameter(held * value_heads)
        self.convolution = _ShortConvolution()
        self.output_norm = _GatedRMSNorm(self.value_size, config.layernorm_epsilon)
        self.out_proj = submodules.linear_fc2(values * slices, config.hidden_size, input_is_parallel=True, **common)

    def forward(
        self,
        hidden_states: Tiled,
        attention_mask: Tensor,
        rows: Tiled | None = None,
        forks: Forks = (),
        **unused: object,
    ) -> Branch:
        """The mask is the row's `cu_seqlens`, on the host. With `rows`, the result is that of those tokens alone."""
        tiling, width = self.tiling, self.sections[2]
        gates, mixed = each(self._gates_and_rest, self.in_proj(hidden_states)[0])
        weights = [tiling.sliced(weight) for weight in (self.conv_weight, self.A_log, self.dt_bias)]
        if tiling.blocks.size > 1:
            mixed = tokens_to_heads(each(self._shares, mixed, self.sections), tiling)
        if self.past is None:
            mix = functools.partial(self._mix_forks, forks) if forks else self._mix
            output = each(mix, mixed, tuple(attention_mask.tolist()), tiling.block_index, *weights)
        elif self.past:
            output, *self.past = each(self._mix_next_tokens, mixed, *self.past, *weights)
        else:
            output, *self.past = each(self._mix_prompts, mixed, tuple(attention_mask.tolist()), *weights)
        if tiling.blocks.size > 1:
            output = each(lambda shares: shares.transpose(0, 1).flatten(1)[:, :width], heads_to_tokens(output, tiling))
        return self.out_proj(each(torch.unsqueeze, self.output_norm(only(rows, output), only(rows, gates)), 1))

    def _gates_and_rest(self, projected: Tensor) -> tuple[Tensor, ...]:
        return projected.squeeze(1).split([self.sections[2], sum(self.sections)], dim=1)

    def _shares(self, x: Tensor, sections: list[int]) -> Tensor:
        """Deals the heads in each section of the last axis out to the blocks: [blocks, ..., a share].

        Heads of zeros make up the numbers, so that any cp works.
        """
        blocks = self.tiling.blocks.size
        padding = -self.key_heads % blocks
        parts = (F.pad(part, (0, part.size(-1) // self.key_heads * padding)) for part in x.split(sections, dim=-1))
        return torch.cat([part.unflatten(-1, (blocks, -1)).movedim(-2, 0) for part in parts], dim=-1)

    def _mix(self, mixed: Tensor, bounds: tuple[int, ...], block: int, conv: Tensor, *others: Tensor) -> Tensor:
        """Returns the delta rule's output for the whole row and the heads in `mixed`, [tokens, heads x value size]."""
        weights = [conv.squeeze(1).T, *others]
        if self.tiling.blocks.size > 1:
            sections = self.sections[:3], self.sections[3:4], self.sections[4:]
            weights = [self._shares(*pair)[block] for pair in zip(weights, sections, strict=True)]
        rule = delta_rule(mixed.device, mixed.dtype, self.key_size, self.value_size)

        def mix(*inputs: Tensor) -> Tensor:
            return rule(*self._inputs_of_rule(bounds, *inputs), bounds).flatten(1)

        # The plain rule would keep several times what the rest of the block does.
        if self.recompute == "selective" or (self.recompute is None and rule is chunked_delta_rule):
            return checkpoint(mix, mixed, *weights, use_reentrant=False, preserve_rng_state=False)
        return mix(mixed, *weights)

    def _mix_forks(self, forks: Forks, mixed: Tensor, bounds: tuple[int, ...], block: int, *weights: Tensor) -> Tensor:
        """Runs the recurrence over the shared tokens once for each branch."""
        row = unforked(bounds, forks, mixed.device)
        return self._mix(mixed.index_select(0, row.order), row.bounds, block, *weights).index_select(0, row.back)

    def _mix_prompts(self, mixed: Tensor, bounds: tuple[int, ...], conv: Tensor, *others: Tensor) -> tuple[Tensor, ...]:
        """Does what `_mix` does, and also returns the past."""
        inputs = self._inputs_of_rule(bounds, mixed, conv.squeeze(1).T, *others)
        samples, span = [slice(*pair) for pair in itertools.pairwise(bounds)], conv.size(2)
        outputs, states = zip(*(delta_rule_with_state(*(x[own] for x in inputs)) for own in samples), strict=True)
        recent = [F.pad(mixed[own][-span:], (0, 0, span, 0))[-span:] for own in samples]  # Zeros precede a sample.
        return torch.cat(outputs).to(mixed.dtype).flatten(1), torch.stack(recent), torch.stack(states)

    def _mix_next_tokens(
        self, mixed: Tensor, recent: Tensor, states: Tensor, conv: Tensor, *others: Tensor
    ) -> tuple[Tensor, ...]:
        """Takes one more token of each sample. Returns their output, and the past with them."""
        recent, span = torch.cat([recent[:, 1:], mixed.unsqueeze(1)], dim=1), conv.size(2)
        bounds = tuple(range(0, len(mixed) * span + 1, span))
        inputs = self._inputs_of_rule(bounds, recent.flatten(0, 1), conv.squeeze(1).T, *others)
        # To the rule, the heads of all samples are just more heads.
        output, after = delta_rule_step(states.flatten(0, 1), *(x[span - 1 :: span].flatten(0, 1) for x in inputs))
        return output.to(mixed.dtype).reshape(len(mixed), -1), recent, after.view_as(states)

    def _inputs_of_rule(self, bounds: tuple[int, ...], mixed: Tensor, *weights: Tensor) -> tuple[Tensor, ...]:
        taps, a_log, dt_bias = weights
        heads, channels = len(a_log), taps.size(1)
        qkv, beta, decay = mixed.split([channels, heads, heads], dim=1)
        qkv = self.convolution(qkv, _offsets(bounds, mixed.device), taps.flatten())
        values = heads * self.value_size
        query, key, value = qkv.split([(channels - values) // 2, (channels - values) // 2, values], dim=1)
        query, key = (x.unflatten(1, (-1, self.key_size)) for x in (query, key))
        log_decay = -a_log.float().exp() * F.softplus(decay.float() + dt_bias)
        return query, key, value.unflatten(1, (heads, -1)), log_decay, beta.sigmoid()


def _split_parameter(*shape: int) -> torch.nn.Parameter:
    parameter = torch.nn.Parameter(torch.empty(shape))
    set_tensor_model_parallel_attributes(parameter, is_parallel=True, dim=0, stride=1)
    return parameter


@functools.lru_cache(maxsize=64)  # Every layer asks for the same row.
def _offsets(bounds: tuple[int, ...], device: torch.device) -> Tensor:
    """Returns each token's index in its sample, [tokens, 1]."""
    offsets = torch.cat([torch.arange(end - start) for start, end in itertools.pairwise(bounds)])
    return offsets.unsqueeze(1).to(device, non_blocking=True)


class _ShortConvolution(Fusion):
    """A causal convolution of each channel, which never reaches back into another sample, and then SiLU."""

    @staticmethod
    def formula(x: Tensor, offsets: Tensor, flat_taps: Tensor) -> Tensor:
        *earlier, own = flat_taps.float().view(-1, x.size(1)).unbind()
        padded, total = F.pad(x, (0, 0, len(earlier), 0)), x * own
        for index, tap in enumerate(earlier):
            total = total + torch.where(offsets >= len(earlier) - index, padded[index : index + len(x)] * tap, 0)
        return F.silu(total).to(x.dtype)


class _GatedRMSNorm(Fusion):
    """Normalises each head of [tokens, heads x size], and multiplies it by the SiLU of its gate."""

    def __init__(self, size: int, eps: float) -> None:
        super().__init__()
        weight: Any = torch.nn.Parameter(torch.ones(size))
        weight.sum_gradients_across_tp_domain = True  # Every rank applies it to other heads.
        self.weight, self.eps = weight, eps

    @staticmethod
    def formula(x: Tensor, gates: Tensor, weight: Tensor, eps: float) -> Tensor:
        return rms_norm(x.unflatten(1, (-1, len(weight))), weight, eps).flatten(1) * F.silu(gates)

    def forward(self, x: Tiled, gates: Tiled) -> Tiled:
        return super().forward(x, gates, self.weight, self.eps)
