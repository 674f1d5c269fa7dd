"""A plan as tables or as JSON."""

from collections.abc import Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from mimotrain.pgroups import Grid
from mimotrain.pretrain.config import Config, Plan

_AXES = ("tp", "cp", "ep", "dp", "pp")
_MOST_RANKS = 64


def as_json(plan: Plan, ranks_per_node: int | None) -> dict[str, Any]:
    grids = plan.rank_map.grids
    result = {
        "train_iters": plan.horizon.train_iters,
        "batch_sizes": _batch_sizes(plan),
        "groups": {name: {axis: grid.groups(axis) for axis in _AXES} for name, grid in grids.items()},
    }
    if ranks_per_node:
        result["crossing_nodes"] = {
            name: [axis for axis in _AXES if _crossing(grid, axis, ranks_per_node)] for name, grid in grids.items()
        }
    return result


def print_plan(config: Config, plan: Plan, ranks_per_node: int | None) -> None:
    console, grids = Console(markup=False, highlight=False), plan.rank_map.grids
    parallel = config.parallel
    console.print(f"{plan.rank_map.world_size} ranks in the order {parallel.rank_order}, with {parallel.data_parallel}")
    for grid in dict.fromkeys(grids.values()):
        console.print(f"\n{' + '.join(name for name in grids if grids[name] == grid)}")
        console.print(_groups_table(grid, ranks_per_node))
        console.print(_ranks_table(grid, ranks_per_node))
    console.print(f"\n{plan.horizon.train_iters:,} steps, {plan.horizon.train_samples:,} samples")
    batches = table("from step", "after samples", "global batch", "micro-batches per replica")
    for entry in _batch_sizes(plan):
        numbers = (*entry.values(), plan.schedule.micro_batches(entry["consumed_samples"]))
        batches.add_row(*(f"{number:,}" for number in numbers))
    console.print(batches)


def table(*columns: str) -> Table:
    return Table(*columns, box=box.SIMPLE_HEAD, show_edge=False)


def _batch_sizes(plan: Plan) -> list[dict[str, int]]:
    return [{"step": 1, "consumed_samples": 0, "global_batch_size": plan.schedule.batch_size(0)}]


def _groups_table(grid: Grid, ranks_per_node: int | None) -> Table:
    result = table("axis", "size", "first group", *(["groups that cross a node"] if ranks_per_node else []))
    for axis in _AXES:
        groups = grid.groups(axis)
        crossing = [f"{_crossing(grid, axis, ranks_per_node)} of {len(groups)}"] if ranks_per_node else []
        result.add_row(axis, str(len(groups[0])), _listed(groups[0]), *crossing)
    return result


def _ranks_table(grid: Grid, ranks_per_node: int | None) -> Table:
    result = table("rank", *(["node"] if ranks_per_node else []), *_AXES)
    for rank in grid.ranks[:_MOST_RANKS]:
        place = grid.coordinates(rank)
        node = [rank // ranks_per_node] if ranks_per_node else []
        result.add_row(*map(str, [rank, *node, *(place[axis] for axis in _AXES)]))
    if len(grid.ranks) > _MOST_RANKS:
        result.caption = f"--json lists the other {len(grid.ranks) - _MOST_RANKS:,} ranks"
    return result


def _crossing(grid: Grid, axis: str, ranks_per_node: int) -> int:
    return sum(len({rank // ranks_per_node for rank in group}) > 1 for group in grid.groups(axis))


def _listed(ranks: Sequence[int]) -> str:
    return ", ".join(map(str, ranks if len(ranks) <= 8 else [*ranks[:3], "...", ranks[-1]]))
