"""Attention for a span of one sample's queries, under a sliding window or with tokens that see ahead.

No mask covers a whole sample under a window, so memory grows with the row and not with its square.
"""

import functools
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import causal_lower_right

_QUERIES = 256
"""Those of one call under a window. Each of them passes over that many keys which it does not see."""


class AttentionOptions(NamedTuple):
    dropout: float = 0.0
    scale: float | None = None
    """Multiplies the scores. Default: 1 / sqrt(head size)."""
    window: int | None = None
    """The tokens that a query sees, itself included."""


def attend(query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, **mask: Any) -> Tensor:
    """Runs torch's attention on tensors of [batch, sequence, heads, head size]. A window must be in the `mask`."""
    grouped = query.size(2) != key.size(2)
    if grouped and query.is_cuda and query.dtype == torch.float32:
        # Flash attention takes no fp32, and the next kernel no grouped queries. The last one keeps every score.
        key, value = (x.repeat_interleave(query.size(2) // x.size(2), dim=2) for x in (key, value))
        grouped = False
    query, key, value = (x.transpose(1, 2) for x in (query, key, value))
    return F.scaled_dot_product_attention(
        query, key, value, dropout_p=options.dropout, scale=options.scale, enable_gqa=grouped, **mask
    ).transpose(1, 2)


def attend_causally(query: Tensor, key: Tensor, value: Tensor, start: int, options: AttentionOptions) -> Tensor:
    """Takes a sample's queries from `start` on, and all of its keys and values, as [tokens, heads, head size]."""
    end, window = start + len(query), options.window
    if window and end > window:
        size = min(window, _QUERIES)
        pieces = zip(query.split(size), range(start, end, size), strict=True)
        return torch.cat([_attend_window(piece, key, value, first, window, options) for piece, first in pieces])
    mask: dict[str, Any] = {"is_causal": True}
    if start and query.is_cuda:
        # It is a tensor that allocates the sizes it is made with, though nothing reads them.
        bias = causal_lower_right(1, 1)
        bias.seq_len_q, bias.seq_len_kv = end - start, end
        mask = {"attn_mask": bias}
    elif start:
        mask = {"attn_mask": torch.ones(end - start, end, dtype=torch.bool, device=query.device).tril(start)}
    return attend(query[None], key[None, :end], value[None, :end], options, **mask)[0]


def attend_ahead(query: Tensor, key: Tensor, value: Tensor, start: int, end: int, options: AttentionOptions) -> Tensor:
    """Does the same for queries that see every token before `end`. A window only bounds how far back they see."""
    first, mask = 0, None
    if (window := options.window) and start + len(query) > window:
        first = max(0, start - window + 1)
        seen = torch.ones(len(query), end - first, dtype=torch.bool, device=query.device)
        mask = seen.triu(start - window + 1 - first)
    return _attend_masked(query, key[first:end], value[first:end], mask, options)


def _attend_window(
    query: Tensor, key: Tensor, value: Tensor, start: int, window: int, options: AttentionOptions
) -> Tensor:
    first, end = max(0, start - window + 1), start + len(query)
    band = _band(window, query.dtype, query.device)[: len(query), window - 1 - (start - first) :][:, : end - first]
    return _attend_masked(query, key[first:end], value[first:end], band, options)


@functools.lru_cache(maxsize=4)
def _band(window: int, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Returns the mask of which every call saves a view. Of a boolean one, each would save a copy in floats."""
    queries = min(window, _QUERIES)
    keys = -(-(queries + window) // 16) * 16  # A GPU's kernel copies a mask whose rows are not aligned.
    seen = torch.ones(queries, keys, dtype=torch.bool, device=device).triu().tril(window - 1)
    return torch.zeros(queries, keys, dtype=dtype, device=device).masked_fill_(~seen, -torch.inf)


def _attend_masked(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, options: AttentionOptions) -> Tensor:
    """Each key head passes for an entry of a batch, since few kernels take both grouped queries and a mask."""
    query = query.unflatten(1, (key.size(1), -1)).transpose(0, 1)
    key, value = (x.transpose(0, 1).unsqueeze(2).expand(-1, -1, query.size(2), -1) for x in (key, value))
    return attend(query, key, value, options, attn_mask=mask).transpose(0, 1).flatten(1, 2)
