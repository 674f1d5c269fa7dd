"""How context parallelism splits a row: into 2 x cp parts, of which each rank takes one early and one late."""

import bisect
from collections.abc import Iterator

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import all_to_all, gather_from_sequence_parallel_region
from torch import Tensor


def own_part(row: Tensor, cp: dist.ProcessGroup) -> Tensor:
    """Returns this rank's tokens of `row`, whose first axis is the whole row."""
    if cp.size() == 1:
        return row
    parts = row.chunk(2 * cp.size())
    return torch.cat([parts[cp.rank()], parts[-1 - cp.rank()]])


def whole_row(part: Tensor, cp: dist.ProcessGroup) -> Tensor:
    """Undoes `own_part`. The gradient of each token is summed over the ranks that used it."""
    return _in_row_order(gather_from_sequence_parallel_region(part, group=cp), cp)


def tokens_to_heads(shares: Tensor, cp: dist.ProcessGroup) -> Tensor:
    """Trades every rank's heads of this rank's tokens, [cp, tokens / cp, width], for its own, [tokens, width]."""
    return _in_row_order(all_to_all(cp, shares).flatten(0, 1), cp)


def heads_to_tokens(row: Tensor, cp: dist.ProcessGroup) -> Tensor:
    """Undoes `tokens_to_heads`."""
    parts = row.chunk(2 * cp.size())
    by_rank = torch.cat([parts[index] for rank in range(cp.size()) for index in (rank, -1 - rank)])
    return all_to_all(cp, by_rank).unflatten(0, (cp.size(), -1))


def _in_row_order(by_rank: Tensor, cp: dist.ProcessGroup) -> Tensor:
    parts = by_rank.chunk(2 * cp.size())
    return torch.cat([*parts[::2], *parts[::-2]])


def own_spans(bounds: tuple[int, ...], cp: dist.ProcessGroup) -> Iterator[tuple[int, int, int]]:
    """Yields this rank's tokens in order, as spans within one sample: its index, and the span's start and end."""
    size = bounds[-1] // (2 * cp.size())
    for part in (cp.rank(), 2 * cp.size() - 1 - cp.rank()):
        start, end = part * size, (part + 1) * size
        for sample in range(bisect.bisect_right(bounds, start) - 1, bisect.bisect_left(bounds, end)):
            first = bounds[sample]
            yield sample, max(start, first) - first, min(end, bounds[sample + 1]) - first
