"""A plan, its estimates and suggested layouts, as text or as JSON."""

import dataclasses
import math
import shlex
from collections.abc import Iterator

from rich import box
from rich.console import Console
from rich.table import Table

from mimotrain.pgroups import AXES, Grid
from mimotrain.pretrain.config import Config, Horizon, OptimizerSettings, Plan
from mimotrain.pretrain.config.numerics import promise
from mimotrain.pretrain.planning.job import Job, Layout, Samples
from mimotrain.pretrain.planning.search import Advice, Estimate
from mimotrain.pretrain.terminal import printable

_BASELINES = {"data_parallel": "The best plain data-parallel layout", "homogeneous": "The best homogeneous layout"}
_MOST_RANKS = 64
_MOST_PHASES = 20


def as_json(plan: Plan, ranks_per_node: int | None) -> dict[str, object]:
    grids = plan.rank_map.grids
    result: dict[str, object] = {
        "train_iters": plan.horizon.train_iters,
        "batch_sizes": _batch_sizes(plan),
        "groups": {name: {axis: grid.groups(axis) for axis in AXES} for name, grid in grids.items()},
    }
    if ranks_per_node:
        result["crossing_nodes"] = {
            name: [axis for axis in AXES if _crossing(grid, axis, ranks_per_node)] for name, grid in grids.items()
        }
    return result


def token_counts(job: Job, plan: Plan) -> dict[str, int | None]:
    """Returns the run's tokens as Megatron counts them, and the real ones if the samples' lengths are known."""
    samples, mean = plan.horizon.train_samples, job.samples.real_tokens
    return {"tokens": samples * job.config.data.seq_length, "real_tokens": round(samples * mean) if mean else None}


def print_plan(job: Job, plan: Plan, ranks_per_node: int | None) -> None:
    console, grids = Console(markup=False, highlight=False), plan.rank_map.grids
    config, parallel = job.config, job.config.parallel
    ranks = f"{plan.rank_map.world_size} rank{'s' if plan.rank_map.world_size > 1 else ''}"
    console.print(f"{ranks} in the order {parallel.rank_order}, with {parallel.data_parallel}")
    if config.is_bitwise:
        settings = config.virtual_layout.terms
        console.print(f"{promise(settings)}, and the same precision, kind of device and libraries", soft_wrap=True)
    for grid in dict.fromkeys(grids.values()):
        console.print(f"\n{' + '.join(name for name in grids if grids[name] == grid)}")
        console.print(_groups_table(grid, ranks_per_node))
        console.print(_ranks_table(grid, ranks_per_node))
    horizon, (tokens, real) = plan.horizon, token_counts(job, plan).values()
    length = f"{horizon.train_iters:,} steps, {horizon.train_samples:,} samples, {tokens:,} tokens"
    real_tokens = f"about {real:,} real tokens" if real else "--read-data counts the real tokens"
    console.print(f"\n{length} as samples x seq_length; {real_tokens}", soft_wrap=True)
    console.print(_batches_table(config, plan))
    console.print(_rates_table("the learning rate", config.optimizer, plan.horizon, plan))
    for whose, rates, own_horizon in _own_schedules(config, plan):
        console.print(_rates_table(f"the learning rate of {whose}", rates, own_horizon, plan))


def _table(*columns: str) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)


def _batch_sizes(plan: Plan) -> list[dict[str, int]]:
    return [phase._asdict() for phase in plan.schedule.phases if phase.step <= plan.horizon.train_iters]


def _batches_table(config: Config, plan: Plan) -> Table:
    result = _table("from step", "after samples", "global batch", "micro-batches per replica")
    rows = [
        [*(f"{number:,}" for number in entry.values()), _micro_batches(config, plan, entry["global_batch_size"])]
        for entry in _batch_sizes(plan)
    ]
    if len(rows) > _MOST_PHASES:
        rows[_MOST_PHASES - 2 : -1] = [["..."]]
    for row in rows:
        result.add_row(*row)
    return result


def _micro_batches(config: Config, plan: Plan, size: int) -> str:
    batch, replicas = config.effective_batch, plan.schedule.data_parallel_size
    if batch.micro_batch_size:
        return f"{size / (batch.micro_batch_size * replicas):g}"
    return f"about {math.ceil(size / replicas):,} sample(s), in rows of up to {batch.micro_batch_tokens:,} tokens"


def _own_schedules(config: Config, plan: Plan) -> Iterator[tuple[str, OptimizerSettings, Horizon]]:
    """Yields each part of the model that learns by settings of its own."""
    for name, own in config.optimizer.modules.items():
        is_frozen = config.model.module(name).frozen
        if not is_frozen:
            yield name, config.optimizer.of_module(name), plan.horizon_of(name)
        if name != "language" and (is_frozen or own.projector_lr is not None):
            yield f"{name}'s projector", config.optimizer.of_module(name, projector=True), plan.horizon_of(name)


def _rates_table(title: str, optimizer: OptimizerSettings, horizon: Horizon, plan: Plan) -> Table:
    points = [(horizon.warmup_samples, f"reaches its peak of {optimizer.lr:g}")]
    if horizon.wsd_decay_samples:
        points.append((horizon.decay_samples - horizon.wsd_decay_samples, "starts to decay"))
    if optimizer.lr_decay_style == "inverse-square-root":
        if horizon.decay_samples < horizon.train_samples:
            points.append((horizon.decay_samples, f"drops from its inverse-square-root decay to {optimizer.min_lr:g}"))
    elif optimizer.lr_decay_style != "constant" and horizon.warmup_samples < horizon.train_samples:
        points.append((horizon.decay_samples, f"ends its {optimizer.lr_decay_style} decay at {optimizer.min_lr:g}"))
    result = _table("after step", "after samples", title)
    for samples, what in points:
        late = ", after the run has ended" if samples > horizon.train_samples else ""
        result.add_row(f"{plan.schedule.steps_to(samples):,}", f"{samples:,}", what + late)
    return result


def _groups_table(grid: Grid, ranks_per_node: int | None) -> Table:
    result = _table("axis", "size", "first group", *(["groups that cross a node"] if ranks_per_node else []))
    for axis in AXES:
        groups = grid.groups(axis)
        crossing = [f"{_crossing(grid, axis, ranks_per_node)} of {len(groups)}"] if ranks_per_node else []
        shown = groups[0] if len(groups[0]) <= 8 else [*groups[0][:3], "...", groups[0][-1]]
        result.add_row(axis, str(len(groups[0])), ", ".join(map(str, shown)), *crossing)
    return result


def _ranks_table(grid: Grid, ranks_per_node: int | None) -> Table:
    result = _table("rank", *(["node"] if ranks_per_node else []), *AXES)
    for rank in grid.ranks[:_MOST_RANKS]:
        place = grid.coordinates(rank)
        node = [rank // ranks_per_node] if ranks_per_node else []
        result.add_row(*map(str, [rank, *node, *(place[axis] for axis in AXES)]))
    if len(grid.ranks) > _MOST_RANKS:
        result.caption = f"--json lists the other {len(grid.ranks) - _MOST_RANKS:,} ranks"
    return result


def _crossing(grid: Grid, axis: str, ranks_per_node: int) -> int:
    return sum(len({rank // ranks_per_node for rank in group}) > 1 for group in grid.groups(axis))


def advice_as_json(job: Job, advice: Advice) -> dict[str, object]:
    return {
        "suggestions": list(map(estimate_as_json, advice.suggestions)),
        "baselines": {kind: each and estimate_as_json(each) for kind, each in advice.baselines.items()},
        "assumed": samples_as_json(job.samples),
    }


def samples_as_json(samples: Samples) -> dict[str, object]:
    return {key: value for key, value in vars(samples).items() if key != "lengths"}


def estimate_as_json(estimate: Estimate) -> dict[str, object]:
    rounded = {part: round(size) for part, size in estimate.bytes_per_rank._asdict().items()}
    return dataclasses.asdict(estimate) | {"bytes_per_rank": rounded}


def print_advice(job: Job, advice: Advice) -> None:
    print_assumptions(job)
    if job.virtual:
        terms = ", ".join(f"{key} {value}" for key, value in job.virtual.terms.items())
        print(f"Every layout below keeps this config's bits, which follow {terms}.")
    print("Time the first few layouts before a long run.")
    for number, each in enumerate(advice.suggestions, 1):
        print_estimate(job, f"{number}.", each)
    for kind, baseline in advice.baselines.items():
        if baseline:
            print_estimate(job, f"{_BASELINES[kind]}:", baseline)
        else:
            print(f"\n{_BASELINES[kind]}: none divides both the model and its batches.")


def print_assumptions(job: Job) -> None:
    samples, gpu = job.samples, job.gpu
    tokens = f"{samples.tokens:,} tokens (at most {samples.longest:,}; {samples.target_share:.0%} targets)"
    machines = f"{job.ranks:,} GPU(s) of {gpu.memory_gb:g} GB and {gpu.tflops:g} TFLOP/s"
    print(f"Estimates for {machines}, {job.ranks_per_node} to a node, and steps of {job.global_batch_size:,} samples.")
    print(f"A sample has {tokens}.")
    for name, units in samples.units.items():
        usual = "image" if job.config.model.encoders[name].modality == "image" else "window"
        print(f"Its media cost the encoder {name} {units:.3g} times as much as one {usual} of its usual size.")
    print(printable(f"That is from {samples.origin}."))
    if job.frozen:
        model = f"the teacher, {job.config.objective.teacher}" if job.teacher else "DPO's reference"
        print(printable(f"The figures include the weights and the forward pass of {model}."))


def print_estimate(job: Job, label: str, estimate: Estimate) -> None:
    memory = estimate.bytes_per_rank
    parts = ", ".join(f"{part} {bytes_shown(size)}" for part, size in memory._asdict().items())
    print(f"\n{label} {_described(job, estimate.layout)}")
    print(f"   {estimate.step_s:.3g} s per step, {estimate.bubble:.0%} pipeline bubble")
    if estimate.layout.micro_batch_tokens:
        rows, samples = estimate.layout.micro_batches(job), estimate.layout.row_samples(job)
        print(f"   about {rows:,} micro-batch(es) per replica, of {samples:.3g} sample(s) each")
    print(f"   {bytes_shown(sum(memory))} per rank{'' if estimate.fits else ', which does not fit'}: {parts}")
    if estimate.overrides:
        print(f"   {shlex.join(estimate.overrides)}")


def bytes_shown(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:.1f} MB"


def _described(job: Job, layout: Layout) -> str:
    modules = [f"language {''.join(f'{axis} {size} ' for axis, size in layout.splits().items())}dp {layout.dp}"]
    for name in job.config.model.encoders:
        own = layout.encoders.get(name)
        modules.append(f"{name} {own.placement} tp {own.tp} dp {own.dp}" if own else f"{name} on its first stage")
    return "; ".join([*modules, layout.data_parallel, f"order {layout.order}"])
