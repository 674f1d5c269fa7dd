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
from torch._dynamo.utils import counters
from transformers import TrainerCallback


@dataclass
class Timing:
    """The times, losses and peak memory of one contestant's steps."""

    warm_up: int
    """How many of the first steps are not timed."""
    ends: list[float] = field(default_factory=list)
    graphs: list[int] = field(default_factory=list)
    """How many graphs torch.compile had built by the end of each step."""
    losses: list[float] = field(default_factory=list)
    tflops: list[float] = field(default_factory=list)
    peak_gb: float = 0.0
    profile: dict[str, Any] = field(default_factory=dict)

    def note(self, loss: float) -> None:
        """Records the end of a step, once the device has finished it."""
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.ends.append(time.perf_counter())
        self.graphs.append(counters["stats"]["unique_graphs"])
        self.losses.append(loss)

    @property
    def seconds(self) -> float:
        return self.ends[-1] - self.ends[self.warm_up - 1]

    @property
    def compilations(self) -> int:
        """How many graphs were compiled inside the timing."""
        return self.graphs[-1] - self.graphs[self.warm_up - 1]


class StepTimer(TrainerCallback):
    """Notes each step of a Trainer."""

    def __init__(self, timing: Timing) -> None:
        self._timing = timing

    def on_log(self, *args: Any, logs: dict[str, float], **kwargs: Any) -> None:
        if "loss" in logs:
            self._timing.note(float(logs["loss"]))


def isolated(contestant: Callable[..., Timing], threads: int, *args: Any) -> Timing:
    """Calls `contestant(*args)` in a new process with `threads` threads, and returns its timing."""
    # Both sides start from the same imports, so that their peak memory can be compared.
    # CUDA does not survive a fork, and megatron-core starts it on import.
    context = multiprocessing.get_context("spawn" if torch.cuda.is_available() else "forkserver")
    context.set_forkserver_preload(["mimotrain.pretrain.training.loop", "benchmark.ours", "benchmark.peer"])
    with ProcessPoolExecutor(1, mp_context=context) as pool:
        return pool.submit(_measure, contestant, threads, args).result()


def _measure(contestant: Callable[..., Timing], threads: int, args: Any) -> Timing:
    os.dup2(os.open(os.devnull, os.O_WRONLY), 1)
    torch.set_num_threads(threads)
    timing = contestant(*args)
    resident = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    timing.peak_gb = (torch.cuda.max_memory_allocated() if torch.cuda.is_available() else resident) / 1e9
    return timing
