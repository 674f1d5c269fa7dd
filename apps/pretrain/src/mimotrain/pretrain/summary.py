"""Tells the user what a run derived from its config."""

from collections import Counter

from mimotrain.pretrain.records import RunInfo
from mimotrain.pretrain.run import Run


def describe(run: Run) -> RunInfo:
    """Every rank must call this."""
    held: Counter[str] = Counter()
    for name, shards in run.optimizer.shards.items():
        held[name] = sum(len(shard.weight) for shard in shards if shard.primary)
    sizes = sum(run.world.share(held).values(), Counter[str]())
    valid = f", {len(run.valid.corpus):,} held out" if run.valid else ""
    steps, samples = run.plan.horizon.train_iters, run.plan.horizon.train_samples
    dtype = next(iter(run.modules.values())).unwrapped[0].config.params_dtype
    parallel, grid = run.config.parallel, run.plan.rank_map.grids["language"]
    axes = ", ".join(f"{axis} {size}" for axis in ("tp", "cp", "ep", "pp", "dp") if (size := getattr(grid, axis)) > 1)
    lines = (
        f"device  {run.world.device.type} x {run.world.size}, {str(dtype).removeprefix('torch.')}",
        *([f"layout  {axes}, {parallel.data_parallel}"] if axes else []),
        f"model   {', '.join(f'{name} {size:,}' for name, size in sizes.items())} parameters",
        f"data    {len(run.train.corpus):,} samples{valid}",
        f"plan    {steps:,} steps, {samples:,} samples, into {run.config.output_dir}",
    )
    return RunInfo(run.progress, run.plan.horizon.train_iters, run.world.rank, lines)
