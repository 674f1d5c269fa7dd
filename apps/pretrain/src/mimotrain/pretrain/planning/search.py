"""Lists the layouts that a job could take, and picks the fastest that fit."""

import itertools
import json
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self

from mimotrain.batchsize import BatchSizeError
from mimotrain.mimo_models import Memory
from mimotrain.pgroups import LayoutError, ModuleShape, ParallelSettings
from mimotrain.pretrain.config import ConfigError, Plan, module_shapes, overridden
from mimotrain.pretrain.config.teacher import teacher_problems
from mimotrain.pretrain.planning.job import EncoderChoice, Job, Layout
from mimotrain.pretrain.planning.memory import fullest_rank
from mimotrain.pretrain.planning.speed import speed

_USABLE = 0.9
"""The share of a GPU's memory that a layout may use. The rest is left to CUDA, NCCL and fragmentation."""
_NOT_SUGGESTED = {"distributed_timeout_minutes", "overlap_grad_reduce", "overlap_param_gather"}
_POWERS = (1, 2, 4, 8, 16)
_ROW_STEP = 1024
_DEFAULT_ORDER = ParallelSettings().rank_order
_DP_LAST_ORDER = ParallelSettings(use_tp_pp_dp_mapping=True).rank_order


@dataclass(frozen=True)
class Estimate:
    """A layout with its estimates, and the overrides that select it."""

    layout: Layout
    bytes_per_rank: Memory
    step_s: float
    bubble: float
    """The share of the pipeline's time that a stage idles."""
    fits: bool
    overrides: list[str]

    @classmethod
    def of(cls, job: Job, layout: Layout) -> Self:
        memory = fullest_rank(job, layout)
        return cls(layout, memory, *speed(job, layout), _fits(job, memory), [])


@dataclass(frozen=True)
class Advice:
    """The fastest layouts that fit, and the best of two simple kinds, which may not."""

    suggestions: list[Estimate]
    baselines: dict[str, Estimate | None]
    """For data_parallel and homogeneous. None if no such layout divides the model and the batch."""


def suggest(job: Job, count: int = 5) -> Advice:
    """Returns up to `count` layouts. No two differ only in micro-batch size, order, interleaving or recomputation."""
    estimates = [Estimate.of(job, layout) for layout in _layouts(job)]
    estimates.sort(key=lambda each: (False, each.step_s) if each.fits else (True, sum(each.bytes_per_rank)))

    def best(candidates: Iterable[Estimate]) -> Iterator[Estimate]:
        seen = set()
        for each in candidates:
            layout = each.layout
            placements = [choice.placement for choice in layout.encoders.values()]
            kind = layout.tp, layout.cp, layout.ep, layout.pp, layout.uses_fsdp, *placements
            if kind not in seen and _is_valid(job, overrides := _overrides(job, layout)):
                seen.add(kind)
                yield replace(each, overrides=overrides)

    fitting = [each for each in estimates if each.fits]
    found = list(itertools.islice(best(each for each in fitting if not _idles_ranks(job, each.layout)), count))
    found = found or list(itertools.islice(best(fitting), count))  # Nothing else uses this number of ranks.
    if found:
        homogeneous = [each for each in estimates if not each.layout.encoders]
        plain = (each for each in homogeneous if not (each.layout.splits() or each.layout.uses_fsdp))
        return Advice(found, {"data_parallel": next(best(plain), None), "homogeneous": next(best(homogeneous), None)})
    if not estimates or fitting:
        raise ConfigError(
            f"of the layouts that are searched, none for --nproc {job.ranks} divides both the model and its batches. "
            f"Try another number, or `plan` without --suggest.{_raising_helps(job)}"
        )
    raise ConfigError(
        f"no layout for --nproc {job.ranks} fits in {job.gpu.memory_gb:g} GB: the leanest needs "
        f"{sum(estimates[0].bytes_per_rank) / 1e9:,.4g} GB of the {_USABLE:.0%} that can be used. Add ranks, or "
        f"lower {_what_sets_the_row(job)}.{_raising_helps(job)}"
    )


def _what_sets_the_row(job: Job) -> str:
    packs_several = job.virtual and job.virtual.unit_tokens > job.samples.longest
    return "bitwise.unit_tokens" if packs_several else "data.seq_length"


def _raising_helps(job: Job) -> str:
    """Returns a sentence that names `bitwise` keys under which a layout would fit, if there are any."""
    if not (now := job.virtual):
        return ""
    tps = [now.max_tp, *(tp for tp in _tps(job) if tp > now.max_tp)]
    cps = [now.max_cp, *(cp for cp in _cps(job) if cp > now.max_cp)]
    for tp, cp in sorted(itertools.product(tps, cps), key=lambda pair: (math.prod(pair), pair[1]))[1:]:
        keys = [f"bitwise.{key}={new}" for key, new in (("max_tp", tp), ("max_cp", cp)) if new != getattr(now, key)]
        raised = replace(job, config=overridden(job.config, [*_raised_keys(job), *keys]))
        fitting = (each for each in _layouts(raised) if _fits(raised, fullest_rank(raised, each)))
        if any(_is_valid(raised, _overrides(raised, each)) for each in fitting):
            return (
                f"\nOnly layouts that keep the bits are searched. With {' '.join(keys)}, and other last bits, one fits."
            )
    return ""


def _fits(job: Job, memory: Memory) -> bool:
    return sum(memory) <= _USABLE * job.gpu.memory_gb * 1e9


def _idles_ranks(job: Job, layout: Layout) -> bool:
    """Tells whether separate encoders have far more of the ranks than of the work."""
    separate = {name: each for name, each in layout.encoders.items() if each.placement == "separate"}
    work = sum(map(job.sample_flops, separate)) / sum(map(job.sample_flops, ("language", *job.config.model.encoders)))
    return sum(each.tp * each.dp for each in separate.values()) / job.ranks > 2 * work + 0.1


def _tps(job: Job) -> list[int]:
    language = module_shapes(job.config.model)["language"]
    return [tp for tp in range(1, min(job.ranks, job.ranks_per_node) + 1) if language.allows_tp(tp)]


def _cps(job: Job) -> list[int]:
    if module_shapes(job.config.model)["language"].whole:
        return [1]
    return [cp for cp in _POWERS if cp == 1 or job.samples.tokens >= 1024 * cp]


def _layouts(job: Job) -> Iterator[Layout]:
    """Yields every candidate whose sizes divide the ranks, the model, the batch and any virtual layout."""
    shapes = module_shapes(job.config.model)
    # Replicas must share every batch size as it is, because lowering one would change the result.
    common = math.gcd(*job.config.batch.thresholds(job.config.data.seq_length).values())
    language = shapes.pop("language")
    by_tokens = job.config.effective_batch.micro_batch_tokens is not None
    replicas = [dp for dp in range(1, job.ranks + 1) if common % dp == 0]
    if by_tokens:  # Any number of replicas can share a batch, so add those that could use every rank.
        whole = (dp for dp in range(1, min(job.ranks, job.global_batch_size) + 1) if job.ranks % dp == 0)
        replicas = sorted({*replicas, *whole})
    tps, cps = _tps(job), _cps(job)
    if job.virtual:
        tps = [tp for tp in tps if _has_slices_for(job, "language", tp)]
        cps = [cp for cp in range(1, job.virtual.max_cp + 1) if job.virtual.max_cp % cp == 0]
    least_row = math.ceil(job.samples.longest / _ROW_STEP) * _ROW_STEP  # A shorter one would save no memory.
    most_spare = max(job.ranks // 2, len(shapes)) if shapes else 0
    pps = [1] if language.whole else range(1, language.layers + 1)
    fsdp = "torch_fsdp2" if language.whole or job.config.objective.type == "dpo" else "megatron_fsdp"
    for tp, cp, pp, dp in itertools.product(tps, cps, pps, replicas):
        spare = job.ranks - tp * cp * pp * dp
        if not 0 <= spare <= most_spare:
            continue
        eps = [ep for ep in range(1, (language.experts or 1) + 1) if language.experts % ep == dp * cp % ep == 0]
        vpps = [v for v in _POWERS[:3] if v == 1 or (pp > 1 and not spare and language.layers % (pp * v) == 0)]
        rows: list[tuple[int | None, int | None]]
        if job.virtual:
            rows = [(None, job.virtual.unit_tokens)]
        elif by_tokens:
            rows = [(None, least_row * power) for power in _POWERS]
        else:
            rows = [(size, None) for size in _POWERS if common % (dp * size) == 0]
        for encoders, ep, vpp, (size, tokens), recompute in itertools.product(
            _placements(job, shapes, tp, spare), eps, vpps, rows, (False, True)
        ):
            if vpp > 1 and job.global_batch_size % (dp * (size or 1) * pp):
                continue
            layout = Layout(
                tp, cp, ep, pp, vpp, dp, _DEFAULT_ORDER, size, recompute, encoders, micro_batch_tokens=tokens
            )
            yield layout
            if pp > 1 and dp > 1 and ep == 1:
                yield replace(layout, order=_DP_LAST_ORDER)
            if pp == 1 and dp * cp > 1 and not encoders and not job.config.is_bitwise:
                yield replace(layout, data_parallel=fsdp)


def _placements(job: Job, shapes: dict[str, ModuleShape], tp: int, spare: int) -> Iterator[dict[str, EncoderChoice]]:
    """Yields the ways to place all encoders alike. Separate ones share the `spare` ranks by their FLOPs."""

    def allows(name: str, tp: int) -> bool:
        return shapes[name].allows_tp(tp) and _has_slices_for(job, name, tp)

    if not spare and all(allows(name, tp) for name in shapes):
        yield {}
    if not shapes or job.ranks == 1 or 0 < spare < len(shapes):
        return
    ranks = dict.fromkeys(shapes, 1 if spare else job.ranks)
    for _ in range(spare - len(shapes)):
        ranks[max(ranks, key=lambda name: job.sample_flops(name) / ranks[name])] += 1
    for split in sorted({1, tp}):
        if all(allows(name, split) and count % split == 0 for name, count in ranks.items()):
            placement = "separate" if spare else "colocated"
            yield {name: EncoderChoice(placement, split, count // split) for name, count in ranks.items()}


def _has_slices_for(job: Job, name: str, tp: int) -> bool:
    return (job.slices(name) or tp) % tp == 0


def _raised_keys(job: Job) -> list[str]:
    """Returns the `bitwise` keys that the config's own layout raises. Another layout needs them for the same bits."""
    return [f"bitwise.{key}={new}" for key, new in job.config.asked_virtual_layout.needs(job.config.parallel).items()]


def _overrides(job: Job, layout: Layout) -> list[str]:
    keys = {f"language.{axis}": str(size) for axis, size in layout.splits().items()}
    if layout.tp > 1:
        keys["language.sequence_parallel"] = "true"
    if layout.order != _DEFAULT_ORDER:
        keys["order"] = layout.order
    if layout.recompute:
        keys["recompute_granularity"] = "full"
    keys["data_parallel"] = layout.data_parallel
    for name, choice in layout.encoders.items():
        keys |= {f"encoders.{name}.{key}": str(value) for key, value in vars(choice).items() if value != 1}
    # The first one drops the layout that the config has.
    changes = ["parallel={}", *(f"parallel.{key}={value}" for key, value in keys.items())]
    kept = job.config.parallel.model_dump(include=_NOT_SUGGESTED, exclude_defaults=True)
    if kept.get("overlap_param_gather"):  # The default wherever it applies, and refused elsewhere.
        del kept["overlap_param_gather"]
    changes += [f"parallel.{key}={json.dumps(value)}" for key, value in kept.items()]
    if job.virtual:
        return [*changes, *_raised_keys(job)]
    if layout.micro_batch_tokens:
        return [*changes, f"batch.micro_batch_tokens={layout.micro_batch_tokens}"]
    return [*changes, f"batch.micro_batch_size={layout.micro_batch_size}"]


def _is_valid(job: Job, overrides: list[str]) -> bool:
    try:
        Plan.layout(config := overridden(job.config, overrides), job.ranks)
    except (ConfigError, LayoutError, BatchSizeError):
        return False
    return not (job.teacher and any(teacher_problems(job.teacher.settings, config.parallel)))
