"""Runs one contestant in a process of its own."""

import multiprocessing
import os
import resource
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import torch


@dataclass
class Timing:
    """A contestant notes the end of each step here. The first step is its warm-up."""

    ends: list[float] = field(default_factory=list)
    losses: list[float] = field(default_factory=list)
    tflops: list[float] = field(default_factory=list)
    peak_gb: float = 0.0

    def note(self) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())

    @property
    def seconds(self) -> float:
        return self.ends[-1] - self.ends[0]


def isolated(contestant: Callable[..., Timing], threads: int, *args: Any) -> Timing:
    # Both sides start from the same imports, so that their peak memory can be compared.
    # CUDA does not survive a fork, and Transformer Engine starts it on import.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload(["benchmark.ours", "benchmark.peer"])
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(_measure, contestant, threads, args).result()


def _measure(contestant: Callable[..., Timing], threads: int, args: Any) -> Timing:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    torch.set_num_threads(threads)
    timing = contestant(*args)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    timing.peak_gb = (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident) / 1e9
    return timing
