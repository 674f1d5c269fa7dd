"""Attention over a packed row, span by span, for what no single kernel call covers."""

import bisect
from collections.abc import Iterable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from .masks import AttentionOptions, attend_ahead, attend_causally

type Bounds = tuple[int, ...]
type Runs = tuple[tuple[int, int], ...]
"""The start and the end of each run of a row's tokens that see each other in both directions, in order."""
type Spans = list[tuple[int, int, int]]
"""For queries that lie end to end: each span's sample, and its start and end in that."""


def attend_spans(
    query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions, bounds: Bounds, runs: Runs, spans: Spans
) -> Tensor:
    keys, values = key.split(lengths_of(bounds)), value.split(lengths_of(bounds))
    queries = query.split([end - start for _, start, end in spans])
    outputs = [
        attend_causally(own, keys[sample], values[sample], start, options)
        for own, (sample, start, _) in zip(queries, spans, strict=True)
    ]
    return with_runs(torch.cat(outputs), query, key, value, options, bounds, runs, spans)


def with_runs(
    output: Tensor,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    bounds: Bounds,
    runs: Runs,
    spans: Spans,
) -> Tensor:
    """Replaces the causal `output` of the queries in `runs`. The others so keep the kernels that need no mask."""
    if not (parts := list(_parts_in_runs(bounds, runs, spans))):
        return output
    keys, values = key.split(lengths_of(bounds)), value.split(lengths_of(bounds))
    cuts = [cut for _, _, _, rows in parts for cut in (rows.start, rows.stop)]
    sizes = lengths_of((0, *cuts, len(query)))
    outputs = list(output.split(sizes))
    outputs[1::2] = [
        attend_ahead(own, keys[sample], values[sample], start, run_end, options)
        for own, (sample, start, run_end, _) in zip(query.split(sizes)[1::2], parts, strict=True)
    ]
    return torch.cat(outputs)


def _parts_in_runs(bounds: Bounds, runs: Runs, spans: Spans) -> Iterator[tuple[int, int, int, range]]:
    """Yields the queries that a span has of a run: the sample, their start and the run's end in it, and their rows."""
    row = 0
    for sample, start, end in spans:
        offset = bounds[sample]
        for run_start, run_end in runs[bisect.bisect_right(runs, offset + start, key=lambda run: run[1]) :]:
            first, last = max(start, run_start - offset), min(end, run_end - offset)
            if first >= last:
                break
            yield sample, first, run_end - offset, range(row + first - start, row + last - start)
        row += end - start


def lengths_of(bounds: Iterable[int]) -> list[int]:
    return [end - start for start, end in pairwise(bounds)]


def whole_samples(bounds: Bounds) -> Spans:
    return [(sample, 0, length) for sample, length in enumerate(lengths_of(bounds))]
