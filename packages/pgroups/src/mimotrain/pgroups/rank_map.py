"""Which ranks hold which module, computed from settings without processes or torch."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from . import rules
from .grid import Grid
from .repair import way_out
from .rules import ModuleShape
from .settings import LayoutError, ParallelSettings


@dataclass(frozen=True)
class RankMap:
    settings: ParallelSettings
    world_size: int
    grids: Mapping[str, Grid]
    """By module: "language", or an encoder's name."""

    @classmethod
    def of(
        cls,
        settings: ParallelSettings,
        world_size: int,
        modules: Mapping[str, ModuleShape] | None = None,
        suits: Callable[[int], bool] = lambda dp: True,
    ) -> Self:
        """Raises `LayoutError` with the cause and a layout that works.

        `modules` gives the shape of "language" and of each encoder. A layout is only proposed if `suits` its dp.
        """

        def works(settings: ParallelSettings, world_size: int) -> bool:
            candidate = cls._place(settings, world_size, modules)
            return not any(candidate._problems(modules)) and suits(candidate.grids["language"].dp)

        rank_map = cls._place(settings, world_size, modules)
        for problem in rank_map._problems(modules):
            raise LayoutError(f"{problem}\n{way_out(settings, world_size, works)}".strip())
        return rank_map

    @classmethod
    def _place(cls, settings: ParallelSettings, world_size: int, modules: Mapping[str, ModuleShape] | None) -> Self:
        layout, instances = settings.language, settings.num_distributed_optimizer_instances
        language = Grid(range(world_size), layout.tp, layout.cp, layout.ep, layout.pp, settings.rank_order, instances)
        return cls(settings, world_size, dict.fromkeys(["language", *(modules or ())], language))

    def _problems(self, modules: Mapping[str, ModuleShape] | None) -> Iterator[str]:
        """Only the first is of use: each rule relies on those before it."""
        layout, language = self.settings.language, self.grids["language"]
        sizes = {axis: size for axis in ("tp", "cp", "pp", "dp") if (size := getattr(layout, axis) or 1) > 1}
        product = " x ".join(f"{axis} {size}" for axis, size in sizes.items()) or "dp 1"
        needed, there = layout.tp * layout.cp * layout.pp * (layout.dp or 1), len(language.ranks)
        if there % needed or (layout.dp and there != needed):
            amount = needed if layout.dp else f"a multiple of {needed}"
            yield f"parallel.language needs {amount} ranks ({product}), but the job has {there}."
        yield from rules.order_problems(language)
        experts = modules["language"].experts if modules else layout.ep * (layout.ep > 1)
        yield from rules.language_problems(self.settings, language, experts)
        yield from rules.wrapper_problems(self.settings, language)
        for name, shape in (modules or {}).items():
            chunks = layout.pp * layout.vpp if name == "language" else 1
            yield from rules.shape_problems("parallel.language", language, chunks, shape)
