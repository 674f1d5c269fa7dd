"""Runs the contestants in turn, and works out the figures."""

import statistics
import sys
import traceback
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

import torch

from mimotrain.pretrain.planning.hardware import gpu_named

from . import dpo, machine, ours, peer
from .timing import Timing, isolated
from .workload import Workload

Timings = dict[str, list[Timing]]


def usual_rivals(task: str) -> list[str]:
    """Returns the rivals that have a chance of being the fastest on this machine's device."""
    cuda = torch.cuda.is_available()
    if task == "text":
        return ["default", "compiled:default", *(["liger:default"] if cuda else ["unpadded", "compiled:unpadded"])]
    # One sample at a time leaves a GPU idle.
    shipped = [name for name in peer.SETTINGS if not (cuda and name == "unpadded")]
    if task in ("lora", "second_tier"):
        return shipped
    if task == "distill":
        return [*shipped, "targets:halves", "targets:padding_free"]
    if task == "dpo":
        return [variant + name for variant in ("", "precomputed:") for name in shipped if name in dpo.SETTINGS]
    shipped.remove("quarters")  # On a CPU, that is one sample too.
    if task == "projector":
        return shipped[1:]
    if task == "smolvlm":
        return shipped
    if cuda:
        return [*shipped, "liger:padding_free", "compiled:padding_free", "compiled:grouped", "targets:padding_free"]
    return [*shipped, "targets:unpadded", "targets:halves", "compiled:unpadded", "compiled:halves"]


def measure(workload: Workload, rivals: dict[str, Sequence[str]], rounds: int) -> Iterator[dict[str, Any]]:
    """Races the rivals of each task. Yields the figures so far after every run, so that a cut loses little."""
    result: dict[str, Any] = defaultdict(dict)
    result["matmul_tflops"], result["slowest_of_64_ranks"] = machine.matmul_tflops(), machine.slowest_rank()
    result["slowest_of_64_encoder_replicas"] = machine.slowest_encoder_replica()
    for task, names in rivals.items():
        for timings in _race(workload.of_task(task), task, names, rounds, result["failures"]):
            _add_figures(result, workload.of_task(task), task, timings)
            yield result


def rate(workload: Workload, task: str) -> dict[str, Any]:
    """Returns our rate on a task without a rival, dense or qwen3_vl, and its share of the GPU's peak."""
    timing = isolated(ours.run, workload.threads, replace(workload, steps=min(workload.steps, 10)), task)
    gpu = gpu_named(torch.cuda.get_device_name()) if torch.cuda.is_available() else None
    tflops = statistics.median(timing.tflops)
    return {"tflops": tflops, "mfu": gpu and tflops / gpu.tflops, "peak_gb": timing.peak_gb, "losses": timing.losses}


def profile(workload: Workload, task: str) -> dict[str, Any]:
    """Returns the top kernels of mimotrain's side of a task."""
    if task == "projector":
        isolated(ours.run, workload.threads, workload, task)  # The first epoch, which fills the cache.
    # A dense step has tens of thousands of kernels, and the profiler is slow to add them up.
    short = replace(workload.of_task(task), steps=1 if task == "dense" else min(workload.steps, 4))
    return isolated(ours.run, workload.threads, short, task, True).profile


def _race(
    workload: Workload, task: str, rivals: Sequence[str], rounds: int, failures: dict[str, str]
) -> Iterator[Timings]:
    """Yields a task's timings after each contestant's turn.

    The first round finds the fastest shipped rival and the fastest stronger one, and only those run again.
    """
    timings: Timings = {}
    if task == "projector":
        isolated(ours.run, workload.threads, workload, task)  # The first epoch, which fills the cache.
    for _ in range(rounds):
        for name in ("ours", *rivals):
            if name == "ours":
                timing = isolated(ours.run, workload.threads, workload, task)
            else:
                try:
                    timing = isolated(dpo.run if task == "dpo" else peer.run, workload.threads, workload, task, name)
                    _check(timing, timings["ours"][-1], name)
                except Exception as error:
                    traceback.print_exc()
                    failures[f"{task} {name}"] = f"{type(error).__name__}: {error}"[:500]
                    yield timings
                    continue
            timings.setdefault(name, []).append(timing)
            speed = workload.samples / timing.seconds
            print(f"{task} {name}: {speed:.2f} samples/s, {timing.peak_gb:.2f} GB", file=sys.stderr)
            yield timings
        rivals = [name for name in _fastest(timings)[:2] if name and f"{task} {name}" not in failures]


def _check(theirs: Timing, mine: Timing, name: str) -> None:
    """Raises unless the rival trained the same model on the same data, with no compilation inside its timing."""
    # Sorting by length changes every timed batch.
    same = slice(theirs.warm_up if name.endswith("grouped") else None)
    tolerance = 5e-3 if torch.cuda.is_available() else 1e-4
    torch.testing.assert_close(theirs.losses[same], mine.losses[same], rtol=tolerance, atol=0)
    if theirs.compilations:
        raise RuntimeError(f"{theirs.compilations} graphs were compiled inside the timing")


def _fastest(timings: Timings) -> list[str | None]:
    """Returns the fastest rival among the shipped, among the stronger, and among all."""
    seconds = {name: statistics.median(t.seconds for t in runs) for name, runs in timings.items() if name != "ours"}
    kinds = [[name for name in seconds if (name in peer.SETTINGS) == shipped] for shipped in (True, False)]
    # A rival that lost the first round stays out, even if the machine has slowed down since.
    winners = [min(names, key=lambda name: timings[name][0].seconds, default=None) for names in kinds]
    return [*winners, min(filter(None, winners), key=seconds.__getitem__, default=None)]


def _add_figures(result: dict[str, Any], workload: Workload, task: str, timings: Timings) -> None:
    mine, (shipped, stronger, best) = timings["ours"], _fastest(timings)
    comparisons = {
        "multimodal": {"multimodal_default": "default", "multimodal_tuned": shipped, "multimodal_stronger": stronger},
        "projector": {"projector_cached": shipped},
        "smolvlm": {"smolvlm_tuned": shipped, "smolvlm_stronger": stronger},
        "lora": {"lora_default": "default", "lora_tuned": shipped, "lora_stronger": stronger},
        "second_tier": {"second_tier_tuned": shipped, "second_tier_stronger": stronger},
        "dpo": {"dpo_default": "default", "dpo_tuned": shipped, "dpo_precomputed": stronger},
        "distill": {"distill_default": "default", "distill_tuned": shipped, "distill_stronger": stronger},
        "text": {"text": shipped, "text_best": best},
    }
    for label, rival in comparisons[task].items():
        if rival in timings:
            ratios = [theirs.seconds / own.seconds for own, theirs in zip(mine, timings[rival], strict=False)]
            result["ratios"][label], result["spread"][label] = statistics.median(ratios), [min(ratios), max(ratios)]
            result["against"][label] = rival
    if best:
        result["best_rival"][task] = best
        result["peak_at_most_best_rival"][task] = max(t.peak_gb for t in mine) <= min(t.peak_gb for t in timings[best])
    for name, runs in timings.items():
        result["samples_per_s"][f"{task} {name}"] = workload.samples / statistics.median(t.seconds for t in runs)
        result["peak_gb"][f"{task} {name}"] = max(timing.peak_gb for timing in runs)
    ours_tflops = statistics.median(tflops for timing in mine for tflops in timing.tflops)
    result["share_of_matmul_rate"][task] = ours_tflops / result["matmul_tflops"]
    result["our_compilations_while_timed"][task] = max(timing.compilations for timing in mine)
