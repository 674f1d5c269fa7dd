"""Attention on torch's fused kernels, for packed rows and for batches of equal length."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import torch
import torch.nn.functional as F
from torch import Tensor

from ..forks import Forks
from ..kernels import cudnn_attention, varlen_attention
from ..tiling.tiles import Tiled, each
from .context_parallel import spans_of, whole_row
from .masks import AttentionOptions, attend
from .packing import batches_of, bounds_on
from .spans import Bounds, Runs, attend_spans, lengths_of, whole_samples, with_runs

if TYPE_CHECKING:
    from ..numerics import LayerConfig


class FusedAttention(torch.nn.Module):
    """megatron-core's `core_attention`. Keys and values may have fewer heads than the queries."""

    def __init__(
        self,
        config: "LayerConfig",
        seq_length: int = 0,
        scale: float | None = None,
        window: int | None = None,
        **unused: object,
    ) -> None:
        super().__init__()
        self.tiling, self.seq_length = config.tiling, seq_length
        self.options = AttentionOptions(config.attention_dropout, scale, window)

    def forward(
        self, query: Tiled, key: Tiled, value: Tiled, cu_seqlens: Tensor | None, runs: Runs = (), forks: Forks = ()
    ) -> Tiled:
        """With `cu_seqlens`, tiles are a packed row's [tokens, heads, head size], and each of its samples is causal.

        Without, they are [items, tokens, heads, head size], and every token sees its whole item.
        """
        tiling, options = self.tiling, self.options if self.training else self.options._replace(dropout=0.0)
        run: Callable[..., Tiled] = partial(tiling.drawing, split=True) if options.dropout else each
        if cu_seqlens is None:
            return run(attend, query, key, value, options)
        bounds = tuple(cu_seqlens.tolist())
        if tiling.blocks.size == 1 and forks:
            spans = whole_samples(bounds)
            return run(partial(_in_one_head_size, attend_spans), query, key, value, options, bounds, runs, spans, forks)
        if tiling.blocks.size == 1:
            return run(partial(_in_one_head_size, self._attend_row), query, key, value, options, bounds, runs)
        # Gathering the whole row's keys and values, unlike an exchange of heads, works for any head count.
        row = whole_row(each(lambda *pair: torch.cat(pair, dim=-1), key, value), tiling)
        return run(_attend_block, query, row, options, bounds, runs, tiling.block_index, tiling.blocks.size, forks)

    def _attend_row(
        self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, bounds: Bounds, runs: Runs
    ) -> Tensor:
        lengths = lengths_of(bounds)
        if options.window and max(lengths) <= options.window:
            options = options._replace(window=None)
        if options.window or set(lengths) != {self.seq_length}:
            output = _attend_packed(query, key, value, bounds, options)
        else:  # Full samples, as in pretraining on text, have one shape for the whole run, which suits cuDNN.
            queries, keys, values = (x.unflatten(0, (-1, self.seq_length)) for x in (query, key, value))
            with cudnn_attention(True):
                output = attend(queries, keys, values, options, is_causal=True).flatten(0, 1)
        return with_runs(output, query, key, value, options, bounds, runs, whole_samples(bounds)) if runs else output


def attend_items(query: Tensor, key: Tensor, value: Tensor, bounds: Bounds) -> Tensor:
    """Takes items end to end, as [tokens, heads, head size]. Every token sees its whole item."""
    return _attend_packed(query, key, value, bounds, AttentionOptions(), causal=False)


def attend_cache(query: Tensor, key: Tensor, value: Tensor, filled: Tensor, scale: float | None = None) -> Tensor:
    """Takes one query for each sample, [samples, heads, head size], and a cache of [samples, slots, heads, head size].

    `filled`, [samples, slots], tells the slots that hold a token.
    """
    # The queries that share a key head pass for a sequence, since few kernels take both groups and a mask.
    grouped = query.unflatten(1, (key.size(2), -1)).transpose(1, 2)
    output = attend(grouped, key, value, AttentionOptions(scale=scale), attn_mask=filled[:, None, None])
    return output.transpose(1, 2).flatten(1, 2)


def _in_one_head_size(
    function: Callable[..., Tensor], query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, *args: object
) -> Tensor:
    """The fused kernels need values as large as the keys. Zeros make them so, and change no result."""
    key_size, value_size = key.size(-1), value.size(-1)
    if key_size == value_size:
        return function(query, key, value, options, *args)
    if key_size > value_size:
        value = F.pad(value, (0, key_size - value_size))
    else:
        query, key = (F.pad(x, (0, value_size - key_size)) for x in (query, key))
    return function(query, key, value, options._replace(scale=options.scale or key_size**-0.5), *args)[..., :value_size]


def _attend_packed(
    query: Tensor, key: Tensor, value: Tensor, bounds: Bounds, options: AttentionOptions, causal: bool = True
) -> Tensor:
    window = (options.window,) if options.window else ()
    if not options.dropout and (varlen := varlen_attention(query.device, query.dtype, query.size(2), causal, *window)):
        on_device, longest = bounds_on(bounds, query.device), max(lengths_of(bounds))
        scale = {"scale": options.scale} if options.scale else {}
        return varlen(query, key, value, on_device, on_device, longest, longest, **scale)
    if window:
        return attend_spans(query, key, value, options, bounds, (), whole_samples(bounds))
    plan = batches_of(bounds, query.device, causal)
    outputs = [
        attend(q, k, v, options, is_causal=causal)
        for q, k, v in zip(plan.split(query), plan.split(key), plan.split(value), strict=True)
    ]
    return plan.join(outputs)


def _attend_block(
    query: Tensor,
    row: Tensor,
    options: AttentionOptions,
    bounds: Bounds,
    runs: Runs,
    block: int,
    blocks: int,
    forks: Forks = (),
) -> Tensor:
    """Takes one block's queries, and the whole row's keys with their values beside them."""
    key, value = row.split([query.size(-1), row.size(-1) - query.size(-1)], dim=-1)
    spans = list(spans_of(block, blocks, bounds))
    return _in_one_head_size(attend_spans, query, key, value, options, bounds, runs, spans, forks)
