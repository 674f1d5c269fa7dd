"""Attention over a packed row, span by span, for what no single kernel call covers."""

import bisect
from collections.abc import Iterable, Iterator
from itertools import pairwise

import torch
from torch import Tensor

from ..forks import Forks
from .masks import AttentionOptions, attend_ahead, attend_causally

type Bounds = tuple[int, ...]
type Runs = tuple[tuple[int, int], ...]
"""The start and the end of each run of a row's tokens that see each other in both directions, in order."""
type Spans = list[tuple[int, int, int]]
"""For queries that lie end to end: each span's sample, and its start and end in that."""


def attend_spans(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    options: AttentionOptions,
    bounds: Bounds,
    runs: Runs,
    spans: Spans,
    forks: Forks = (),
) -> Tensor:
    samples = list(zip(key.split(lengths_of(bounds)), value.split(lengths_of(bounds)), strict=True))
    parts = list(_branches(samples, bounds, spans, forks))
    queries = query.split([count for count, *_ in parts])
    outputs = [
        attend_causally(own, *past, start, options) for own, (_, start, past) in zip(queries, parts, strict=True)
    ]
    return with_runs(torch.cat(outputs), query, key, value, options, bounds, runs, spans)


type _Past = tuple[Tensor, Tensor]


def _branches(samples: list[_Past], bounds: Bounds, spans: Spans, forks: Forks) -> Iterator[tuple[int, int, _Past]]:
    """Cuts spans where a second branch starts. Yields each part's queries, their start, and its keys and values."""
    for sample, start, end in spans:
        shared, second = (place - bounds[sample] for place in forks[sample]) if sample < len(forks) else (end, end)
        if start < second:
            yield min(end, second) - start, start, samples[sample]
        if end > second:
            first, (key, value) = max(start, second), (torch.cat([x[:shared], x[second:end]]) for x in samples[sample])
            yield end - first, shared + first - second, (key, value)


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
