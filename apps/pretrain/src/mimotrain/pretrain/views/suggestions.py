"""Suggested layouts as text or as JSON."""

import dataclasses
import shlex
from collections.abc import Sequence
from typing import Any

from mimotrain.pretrain.planning.job import Job, Layout
from mimotrain.pretrain.planning.search import Suggestion


def as_json(suggestions: Sequence[Suggestion]) -> dict[str, Any]:
    entries = [
        {
            "layout": dataclasses.asdict(each.layout),
            "bytes_per_rank": {part: round(size) for part, size in each.memory._asdict().items()},
            **each.speed._asdict(),
            "overrides": each.overrides,
        }
        for each in suggestions
    ]
    return {"suggestions": entries}


def print_suggestions(job: Job, suggestions: Sequence[Suggestion]) -> None:
    print(f"Estimates for {job.ranks:,} x {job.gpu.memory_gb:g} GB, {job.ranks_per_node} GPUs to a node, and steps of")
    print(f"{job.global_batch_size:,} samples of {job.sample_tokens:,} tokens. Time the first few before a long run.")
    for number, each in enumerate(suggestions, 1):
        parts = ", ".join(f"{part} {_bytes(size)}" for part, size in each.memory._asdict().items())
        print(f"\n{number}. {_described(job, each.layout)}")
        print(f"   {each.speed.step_s:.3g} s per step, {each.speed.bubble:.0%} pipeline bubble")
        print(f"   {_bytes(sum(each.memory))} per rank: {parts}")
        print(f"   {shlex.join(each.overrides)}")


def _bytes(size: float) -> str:
    return f"{size / 1e9:.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _described(job: Job, layout: Layout) -> str:
    modules = [f"language {''.join(f'{axis} {size} ' for axis, size in layout.splits().items())}dp {layout.dp}"]
    for name in job.config.model.encoders:
        own = layout.encoders.get(name)
        modules.append(f"{name} {own.placement} tp {own.tp} dp {own.dp}" if own else f"{name} on its first stage")
    return "; ".join([*modules, f"order {layout.order}"])
