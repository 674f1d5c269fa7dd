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
    steps, samples = run.horizon.train_iters, run.horizon.train_samples
    lines = (
        f"device  {run.world.device.type} x {run.world.size}, {str(run.dtype).removeprefix('torch.')}",
        f"model   {', '.join(f'{name} {size:,}' for name, size in sizes.items())} parameters",
        f"data    {len(run.train.corpus):,} samples{valid}",
        f"plan    {steps:,} steps, {samples:,} samples, into {run.config.output_dir}",
    )
    return RunInfo(run.progress, run.horizon.train_iters, run.world.rank, lines)
