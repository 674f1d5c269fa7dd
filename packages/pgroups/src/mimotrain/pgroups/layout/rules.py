"""What a layout must satisfy. Each rule gives its reason as a sentence, with the keys and the arithmetic."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field

from ..settings import AXES, ParallelSettings
from .grid import Grid


@dataclass(frozen=True)
class ModuleShape:
    """The sizes of one module that a layout must divide."""

    layers: int
    split_by_tp: Mapping[str, int] = field(default_factory=dict)
    """The sizes that tp must divide, by their keys."""
    kv_heads: int | None = None
    """tp may also be a multiple of these."""
    experts: int = 0
    whole: bool = False
    """Whether only data parallelism can share out its work."""

    def allows_tp(self, tp: int) -> bool:
        """Returns whether `tp` tensor-parallel ranks can split the module."""
        return not any(tp_problems(self, tp))


def count_problems(settings: ParallelSettings, world_size: int, grids: Mapping[str, Grid]) -> Iterator[str]:
    layout, left = settings.language, len(grids["language"].ranks)
    needed = layout.tp * layout.cp * layout.pp * (layout.dp or 1)
    if left and left % needed == 0 and not (layout.dp and left != needed):
        return
    sizes = {axis: size for axis in ("tp", "cp", "pp", "dp") if (size := getattr(layout, axis) or 1) > 1}
    product = " x ".join(f"{axis} {size}" for axis, size in sizes.items())
    amount = f"{'' if layout.dp else 'a multiple of '}{needed} ranks ({product})" if sizes else "1 rank"
    takers = " and ".join(
        f"parallel.encoders.{name} takes {len(grids[name].ranks)}"
        for name, encoder in settings.encoders.items()
        if encoder.placement == "separate"
    )
    there = f"{left} are left after {takers} of {world_size}" if takers else f"the job has {world_size}"
    yield f"parallel.language needs {amount}, but {there}."


def encoder_problems(settings: ParallelSettings, name: str, grid: Grid) -> Iterator[str]:
    layout, key, ranks = settings.encoders[name], f"parallel.encoders.{name}", len(grid.ranks)
    if layout.placement == "colocated":
        if layout.pp > 1:
            yield f"{key}.pp {layout.pp} needs placement separate: a colocated encoder has no pipeline."
        if ranks % layout.tp or layout.dp not in (None, grid.dp):
            sizes = f"tp {layout.tp}" + (f" x dp {layout.dp}" if layout.dp else "")
            yield f"{key} is colocated, but {sizes} does not fill the language model's {ranks} ranks."
    elif settings.language.vpp > 1:
        yield f"{key} is separate, which does not work with parallel.language.vpp {settings.language.vpp}."
    if settings.uses_fsdp:
        yield f"{key} does not work with parallel.data_parallel {settings.data_parallel}."


def tp_problems(shape: ModuleShape, tp: int) -> Iterator[str]:
    for name, size in shape.split_by_tp.items():
        if size % tp:
            yield f"tp {tp} does not divide {name}, which is {size}."
    if shape.kv_heads and shape.kv_heads % tp and tp % shape.kv_heads:
        yield f"tp {tp} neither divides num_query_groups, {shape.kv_heads}, nor is a multiple of it."


def shape_problems(key: str, grid: Grid, chunks: int, shape: ModuleShape) -> Iterator[str]:
    """Yields the ways in which a grid does not divide a module. `key` is the setting that gave it that grid."""
    yield from (f"{key}.{problem}" for problem in tp_problems(shape, grid.tp))
    if shape.whole and grid.cp * grid.pp > 1:
        yield f"{key} has cp {grid.cp} and pp {grid.pp}, but each rank holds this module whole."
    if chunks > shape.layers:
        product = f"pp {grid.pp}" + (f" x vpp {chunks // grid.pp}" if chunks > grid.pp else "")
        yield f"{key} has {chunks} stages ({product}), but the module has only {shape.layers} layers."


def language_problems(settings: ParallelSettings, grid: Grid, experts: int) -> Iterator[str]:
    layout, key = settings.language, "parallel.language"
    if layout.sequence_parallel and grid.tp == 1:
        yield f"{key}.sequence_parallel does nothing with tp 1."
    if layout.vpp > 1 and grid.pp == 1:
        yield f"{key}.vpp {layout.vpp} interleaves pipeline stages, but pp is 1."
    if grid.ep > 1 and not experts:
        yield f"{key}.ep {grid.ep} splits experts, but model.language.num_experts is not set."
    if experts % grid.ep:
        yield f"{key}.ep {grid.ep} does not divide model.language.num_experts, which is {experts}."
    if grid.dp * grid.cp % grid.ep:
        yield f"{key}.ep {grid.ep} does not divide {grid.dp * grid.cp} (dp {grid.dp} x cp {grid.cp})."
    if experts and grid.tp > 1 and not layout.sequence_parallel:
        yield f"{key}.tp {grid.tp} needs {key}.sequence_parallel in a model with experts."
    if grid.ep > 1 and sorted(grid.groups("pp")) != sorted(grid.groups("expt_pp")):
        yield (
            f"In the order {grid.order}, {key}.ep {grid.ep} gives the experts other pipeline groups "
            f"({grid.groups('expt_pp')[0]}) than the rest of the model ({grid.groups('pp')[0]})."
        )


def order_problems(grid: Grid) -> Iterator[str]:
    for axis in AXES:
        if getattr(grid, axis) > 1 and axis not in grid.order.split("-"):
            yield f"parallel.order {grid.order} leaves out {axis}, which is {getattr(grid, axis)}."


def wrapper_problems(settings: ParallelSettings, grid: Grid) -> Iterator[str]:
    wrapper, instances, replicas = settings.data_parallel, grid.optimizer_instances, grid.dp * grid.cp
    if settings.uses_fsdp and grid.pp > 1:
        yield f"parallel.data_parallel {wrapper} does not work with parallel.language.pp {grid.pp}."
    if settings.uses_fsdp and not settings.overlap_grad_reduce:
        yield f"parallel.overlap_grad_reduce cannot be turned off under parallel.data_parallel {wrapper}."
    yield from _param_gather_problems(settings, replicas // instances)
    if wrapper == "torch_fsdp2" and grid.ep > 1:
        yield f"parallel.data_parallel torch_fsdp2 does not work with parallel.language.ep {grid.ep}."
    if settings.create_all_gather_group and wrapper != "megatron_fsdp":
        yield f"parallel.create_all_gather_group does nothing under {wrapper}: only megatron_fsdp uses those groups."
    if settings.create_all_gather_group and replicas == 1:
        yield "parallel.create_all_gather_group does nothing when dp x cp is 1."
    if instances == 1:
        return
    key = f"parallel.num_distributed_optimizer_instances {instances}"
    if wrapper != "distributed_optimizer":
        yield f"{key} needs parallel.data_parallel distributed_optimizer, not {wrapper}."
    if replicas // grid.ep % instances:
        yield f"{key} does not divide {replicas // grid.ep} (dp {grid.dp} x cp {grid.cp} / ep {grid.ep})."
    if sorted(grid.groups("inter_dist_opt")) != sorted(grid.groups("inter_expt_dist_opt")):
        yield f"In the order {grid.order}, {key} would split the experts' ranks and the others differently."


def _param_gather_problems(settings: ParallelSettings, shards: int) -> Iterator[str]:
    key, wanted, wrapper = "parallel.overlap_param_gather", settings.overlap_param_gather, settings.data_parallel
    if wanted is not None and wrapper == "ddp":
        yield f"{key} does nothing under parallel.data_parallel ddp, which gathers no weights."
    elif wanted is False and settings.uses_fsdp:
        yield f"{key} cannot be turned off under parallel.data_parallel {wrapper}."
    elif wanted and not settings.overlap_grad_reduce:
        yield f"{key} needs parallel.overlap_grad_reduce, without which all weights are in one bucket."
    elif wanted and shards == 1:
        yield f"{key} does nothing when dp x cp / num_distributed_optimizer_instances is 1."
