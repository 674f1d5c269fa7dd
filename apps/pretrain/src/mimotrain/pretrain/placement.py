"""Puts the model on the ranks: process groups first, then this rank's part of each module."""

import torch
from megatron.core.process_groups_config import ProcessGroupCollection

from mimotrain import pgroups
from mimotrain.mimo_models import BuildOptions, ModelDescription, build_module
from mimotrain.pretrain.config import Config, Plan
from mimotrain.schedules import ParallelModule, wrap


def create_groups(
    config: Config, world: pgroups.World, given: ProcessGroupCollection | None
) -> tuple[Config, Plan, ProcessGroupCollection]:
    """The groups, their plan, and the config with the sizes of any groups that were given."""
    if given is not None:
        groups, parallel = pgroups.adopt_groups(world, given, config.parallel)
        config = config.model_copy(update={"parallel": parallel})
        return config, Plan.of(config, world.size), groups
    plan = Plan.of(config, world.size)
    return config, plan, pgroups.create_groups(world, plan.rank_map.grids["language"], config.parallel)


def build_modules(
    config: Config, description: ModelDescription, groups: ProcessGroupCollection, device: torch.device
) -> dict[str, ParallelModule]:
    parallel = config.parallel
    bf16 = config.precision == "bf16" or (config.precision == "auto" and device.type == "cuda")
    options = BuildOptions(
        dtype=torch.bfloat16 if bf16 else torch.float32,
        chunks=parallel.language.vpp,
        sequence_parallel=parallel.language.sequence_parallel,
        recompute=parallel.recompute_granularity,
    )
    modules = {}
    # Encoders live on the stage that embeds the row.
    for name in ("language", *(config.model.encoders if groups.pp.rank() == 0 else ())):
        chunks = build_module(description, name, groups, device=device, seed=config.seed, options=options)
        # An encoder sits out the micro-batches that have no media, so it cannot overlap with the last one.
        overlap = parallel.overlap_grad_reduce and name == "language"
        modules[name] = wrap(chunks, groups, parallel.data_parallel, overlap=overlap)
    return modules
