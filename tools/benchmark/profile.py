"""Finds the kernels that take most of mimotrain's timed steps."""

import time

import torch
from torch.profiler import ProfilerActivity, profile

from mimotrain.pretrain import Hook, StepRecord
from mimotrain.pretrain.training.profiling import TOP_KERNELS, kernels_of

from .timing import Timing


class Profile(Hook):
    """Profiles the steps after the warm-up, into `timing.profile`."""

    def __init__(self, timing: Timing) -> None:
        self._timing, self._cuda, self._started = timing, torch.cuda.is_available(), 0.0
        self._profiler = profile(activities=[ProfilerActivity.CUDA if self._cuda else ProfilerActivity.CPU])

    def after_step(self, record: StepRecord) -> None:
        if record.step == self._timing.warm_up:
            self._profiler.start()
            self._started = time.perf_counter()
        elif record.last:
            self._profiler.stop()
            kernels = kernels_of(self._profiler, self._cuda)
            total = sum(microseconds for microseconds, _, _ in kernels)
            self._timing.profile = {
                "busy_share": total / 1e6 / (self._timing.ends[-1] - self._started),
                "calls_per_step": sum(calls for _, calls, _ in kernels) / (record.step - self._timing.warm_up),
                "kernels": [
                    {"name": name[:160], "share": microseconds / total, "calls": calls}
                    for microseconds, calls, name in kernels[:TOP_KERNELS]
                ],
            }
