"""How fast a step ran, and how much memory the run has needed."""

import resource
import sys
from collections.abc import Sequence

import torch
import torch.distributed as dist

from mimotrain.pretrain.config.hardware import gpu_named
from mimotrain.pretrain.feed import sample_flops
from mimotrain.pretrain.run import Run


def throughput(run: Run, sample_ids: Sequence[int], seconds: float) -> dict[str, float]:
    """Every rank must call this. The FLOPs leave out recomputation, and features that came from the cache."""
    flops, saved = run.train.flops, 0.0
    total = sum(sample_flops(run.train.corpus, flops, list(run.config.model.encoders), sample_ids))
    for name, module in run.modules.items():
        if cache := getattr(module.unwrapped[0], "cache", None):
            saved += cache.take_hits() * flops.tower[name] / module.groups.tp_cp.size()
    everyone = torch.zeros(run.world.size, 2, dtype=torch.float64)
    everyone[run.world.rank] = torch.tensor([saved, _peak_bytes(run.world.device)])
    dist.all_reduce(everyone, group=run.world.host_group)

    tflops = (total - float(everyone[:, 0].sum())) / run.world.size / seconds / 1e12
    metrics = {"tflops_per_rank": tflops, "peak_memory_gb": float(everyone[:, 1].max()) / 1e9}
    return metrics | ({"mfu": tflops / peak} if (peak := _peak_tflops(run)) else {})


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _peak_tflops(run: Run) -> float | None:
    known = run.world.device.type == "cuda" and run.seat.dtype == torch.bfloat16
    gpu = gpu_named(torch.cuda.get_device_name()) if known else None
    return run.config.performance.peak_tflops or (gpu.tflops if gpu else None)
