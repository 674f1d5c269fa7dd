"""Measures how long each module computes on a rank, and how long the rank waits."""

import time
from collections import Counter
from collections.abc import Collection, Sequence
from functools import partial
from itertools import pairwise
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

_IGNORED = SimpleNamespace(start=lambda **unused: None, stop=lambda: None)


class Clock:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._marks: list[tuple[str | None, Any]] = []

    def switch(self, module: str | None, **unused: Any) -> None:
        """From now on the time is `module`'s, or nobody's."""
        if self._device.type == "cuda":
            event = torch.cuda.Event(enable_timing=True)
            event.record()
            self._marks.append((module, event))
        else:
            self._marks.append((module, time.perf_counter()))

    def timers_for(self, module: str) -> Any:
        """Stands in for megatron-core's timers, through which its schedules mark their passes."""
        computing = SimpleNamespace(start=partial(self.switch, module), stop=partial(self.switch, None))
        return lambda name, **unused: computing if name in ("forward-compute", "backward-compute") else _IGNORED

    def collect(self, modules: Sequence[str], held: Collection[str]) -> dict[str, tuple[float, float]]:
        """Seconds of computing and of waiting for each module's busiest rank. Every rank must call this."""
        self.switch(None)
        marks, self._marks = self._marks, []
        cuda = self._device.type == "cuda"
        if cuda:
            marks[-1][1].synchronize()
        spent: Counter[str | None] = Counter()
        for (module, start), (_, end) in pairwise(marks):
            spent.update({module: start.elapsed_time(end) / 1000 if cuda else end - start})
        mine = [(spent[name], -spent[None]) if name in held else (0, -torch.inf) for name in modules]
        times = torch.tensor(mine, dtype=torch.float64, device=self._device)
        dist.all_reduce(times, dist.ReduceOp.MAX)
        return {name: (busy, -idle) for name, (busy, idle) in zip(modules, times.tolist(), strict=True)}
