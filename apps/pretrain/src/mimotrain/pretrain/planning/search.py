"""Lists the layouts that a job could take, and picks the fastest that fit."""

import functools
import itertools
import json
from collections.abc import Iterator
from dataclasses import dataclass

from mimotrain.batchsize import BatchSchedule, BatchSizeError
from mimotrain.mimo_models import Memory
from mimotrain.pgroups import LayoutError, ModuleShape, ParallelSettings
from mimotrain.pretrain.config import ConfigError, Plan, module_shapes, overridden
from mimotrain.pretrain.planning.job import EncoderChoice, Job, Layout
from mimotrain.pretrain.planning.memory import fullest_rank
from mimotrain.pretrain.planning.speed import Speed, speed

_USABLE = 0.9
"""The share of a GPU's memory that a layout may use. The rest is left to CUDA, NCCL and fragmentation."""
_NOT_SUGGESTED = {"distributed_timeout_minutes", "overlap_grad_reduce", "overlap_param_gather"}
_POWERS = (1, 2, 4, 8, 16)
_DEFAULT_ORDER = ParallelSettings().rank_order
_DP_LAST_ORDER = ParallelSettings(use_tp_pp_dp_mapping=True).rank_order


@dataclass(frozen=True)
class Suggestion:
    """A layout with its estimates, and the overrides that select it."""

    layout: Layout
    memory: Memory
    speed: Speed
    overrides: list[str]


def suggest(job: Job, count: int = 5) -> list[Suggestion]:
    """Returns up to `count` layouts that fit in memory, the fastest first.

    No two differ only in micro-batch size, order, interleaving or recomputation.
    """
    fitting, least = [], float("inf")
    for layout in _layouts(job):
        memory = fullest_rank(job, layout)
        least = min(least, sum(memory))
        if sum(memory) <= _USABLE * job.gpu.memory_gb * 1e9:
            fitting.append((speed(job, layout), memory, layout))
    found: dict[object, Suggestion] = {}
    for estimate, memory, layout in sorted(fitting, key=lambda entry: entry[0].step_s):
        kind = (layout.tp, layout.cp, layout.ep, layout.pp, *(e.placement for e in layout.encoders.values()))
        if kind not in found and _is_valid(job, overrides := _overrides(job, layout)):
            found[kind] = Suggestion(layout, memory, estimate, overrides)
            if len(found) == count:
                break
    if found:
        return list(found.values())
    if least == float("inf") or fitting:
        raise ConfigError(
            f"of the layouts that are searched, none for --nproc {job.ranks} divides both the model and its batches. "
            "Try another number, or `plan` without --suggest."
        )
    raise ConfigError(
        f"no layout for --nproc {job.ranks} fits in {job.gpu.memory_gb:g} GB: the leanest needs {least / 1e9:,.4g} GB "
        f"of the {_USABLE:.0%} that can be used. Add ranks, or lower data.seq_length."
    )


def _layouts(job: Job) -> Iterator[Layout]:
    """Yields every candidate whose sizes divide the ranks, the model and the batch."""
    shapes, divides = module_shapes(job.config.model), functools.cache(functools.partial(_divides_batches, job))
    language = shapes.pop("language")
    replicas = [dp for dp in range(1, job.ranks + 1) if job.global_batch_size % dp == 0 and divides(dp, 1)]
    tps = [tp for tp in range(1, min(job.ranks, job.ranks_per_node) + 1) if language.allows_tp(tp)]
    cps = [cp for cp in _POWERS if cp == 1 or job.sample_tokens >= 1024 * cp]
    most_spare = max(job.ranks // 2, len(shapes)) if shapes else 0
    for tp, cp, pp, dp in itertools.product(tps, cps, range(1, language.layers + 1), replicas):
        spare = job.ranks - tp * cp * pp * dp
        if not 0 <= spare <= most_spare:
            continue
        eps = [ep for ep in range(1, (language.experts or 1) + 1) if language.experts % ep == dp * cp % ep == 0]
        vpps = [v for v in _POWERS[:3] if v == 1 or (pp > 1 and not spare and language.layers % (pp * v) == 0)]
        sizes = [size for size in _POWERS if divides(dp, size)]
        for encoders, ep, vpp, size, recompute in itertools.product(
            _placements(job, shapes, tp, spare), eps, vpps, sizes, (False, True)
        ):
            if vpp == 1 or job.global_batch_size % (dp * size * pp) == 0:
                for order in (_DEFAULT_ORDER, _DP_LAST_ORDER)[: 1 + (pp > 1 and dp > 1 and ep == 1)]:
                    yield Layout(tp, cp, ep, pp, vpp, dp, order, size, recompute, encoders)


def _placements(job: Job, shapes: dict[str, ModuleShape], tp: int, spare: int) -> Iterator[dict[str, EncoderChoice]]:
    """Yields the ways to place all encoders alike. Separate ones share the `spare` ranks by their FLOPs."""
    if not spare and all(shape.allows_tp(tp) for shape in shapes.values()):
        yield {}
    if not shapes or job.ranks == 1 or 0 < spare < len(shapes):
        return
    ranks = dict.fromkeys(shapes, 1 if spare else job.ranks)
    for _ in range(spare - len(shapes)):
        ranks[max(ranks, key=lambda name: job.flops.tower[name] / ranks[name])] += 1
    for split in sorted({1, tp}):
        if all(shapes[name].allows_tp(split) and count % split == 0 for name, count in ranks.items()):
            placement = "separate" if spare else "colocated"
            yield {name: EncoderChoice(placement, split, count // split) for name, count in ranks.items()}


def _divides_batches(job: Job, dp: int, micro_batch_size: int) -> bool:
    """Returns whether the replicas can share every batch size without lowering any, which changes the result."""
    changes = {"micro_batch_size": micro_batch_size, "decrease_batch_size_if_needed": False}
    try:
        settings = job.config.batch.model_copy(update=changes)
        BatchSchedule(settings, seq_length=job.config.data.seq_length, data_parallel_size=dp).check(0)
    except BatchSizeError:
        return False
    return True


def _overrides(job: Job, layout: Layout) -> list[str]:
    keys = {f"language.{axis}": str(size) for axis, size in layout.splits().items()}
    keys |= {"language.sequence_parallel": "true"} if layout.tp > 1 else {}
    keys |= {"order": layout.order} if layout.order != _DEFAULT_ORDER else {}
    keys |= {"recompute_granularity": "full"} if layout.recompute else {}
    keys["data_parallel"] = "distributed_optimizer"
    for name, choice in layout.encoders.items():
        keys |= {f"encoders.{name}.{key}": str(value) for key, value in vars(choice).items() if value != 1}
    # The first one drops the layout that the config has.
    changes = ["parallel={}", *(f"parallel.{key}={value}" for key, value in keys.items())]
    kept = job.config.parallel.model_dump(include=_NOT_SUGGESTED, exclude_defaults=True)
    if kept.get("overlap_param_gather"):  # The default wherever it applies, and refused elsewhere.
        del kept["overlap_param_gather"]
    changes += [f"parallel.{key}={json.dumps(value)}" for key, value in kept.items()]
    return [*changes, f"batch.micro_batch_size={layout.micro_batch_size}"]


def _is_valid(job: Job, overrides: list[str]) -> bool:
    try:
        Plan.of(overridden(job.config, overrides), job.ranks)
    except (ConfigError, LayoutError, BatchSizeError):
        return False
    return True
