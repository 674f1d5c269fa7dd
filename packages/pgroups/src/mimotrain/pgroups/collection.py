"""Builds megatron-core's `ProcessGroupCollection` from a grid."""

import torch.distributed as dist
from megatron.core.process_groups_config import ProcessGroupCollection

from .grid import GROUP_NAMES, Grid
from .world import World


def create_groups(world: World, grid: Grid) -> ProcessGroupCollection:
    groups = {
        name: dist.new_subgroups_by_enumeration(grid.groups(name), timeout=world.timeout)[0] for name in GROUP_NAMES
    }
    return ProcessGroupCollection(**groups, embd=None, pos_embd=None, gtp_remat=None, expt_gtp_remat=None)
