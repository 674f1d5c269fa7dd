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
    shapes: Mapping[str, ModuleShape]

    @classmethod
    def of(
        cls,
        settings: ParallelSettings,
        world_size: int,
        shapes: Mapping[str, ModuleShape] | None = None,
        suits: Callable[[int], bool] = lambda dp: True,
    ) -> Self:
        """Raises `LayoutError` with the cause and a layout that works, and whose dp `suits`.

        `shapes` has "language" and each encoder. Without it, the model is taken to fit any layout.
        """
        rank_map = cls._place(settings, world_size, shapes or {})
        for problem in rank_map._problems():
            raise LayoutError(f"{problem}\n{rank_map.way_out(suits)}".strip())
        return rank_map

    def way_out(self, suits: Callable[[int], bool]) -> str:
        """A sentence that names the nearest layouts that work, and whose dp `suits`."""

        def works(settings: ParallelSettings, world_size: int) -> bool:
            candidate = self._place(settings, world_size, self.shapes)
            return not any(candidate._problems()) and suits(candidate.grids["language"].dp)

        return way_out(self.settings, self.world_size, works)

    @classmethod
    def _place(cls, settings: ParallelSettings, world_size: int, shapes: Mapping[str, ModuleShape]) -> Self:
        layout, instances = settings.language, settings.num_distributed_optimizer_instances
        language = Grid(range(world_size), layout.tp, layout.cp, layout.ep, layout.pp, settings.rank_order, instances)
        return cls(settings, world_size, dict.fromkeys(["language", *shapes], language), shapes)

    def _problems(self) -> Iterator[str]:
        """Only the first is of use: each rule relies on those before it."""
        layout, language = self.settings.language, self.grids["language"]
        sizes = {axis: size for axis in ("tp", "cp", "pp", "dp") if (size := getattr(layout, axis) or 1) > 1}
        product = " x ".join(f"{axis} {size}" for axis, size in sizes.items()) or "dp 1"
        needed, there = layout.tp * layout.cp * layout.pp * (layout.dp or 1), len(language.ranks)
        if there % needed or (layout.dp and there != needed):
            amount = needed if layout.dp else f"a multiple of {needed}"
            yield f"parallel.language needs {amount} ranks ({product}), but the job has {there}."
        yield from rules.order_problems(language)
        experts = self.shapes["language"].experts if self.shapes else layout.ep * (layout.ep > 1)
        yield from rules.language_problems(self.settings, language, experts)
        yield from rules.wrapper_problems(self.settings, language)
        for name, shape in self.shapes.items():
            chunks = layout.pp * layout.vpp if name == "language" else 1
            yield from rules.shape_problems("parallel.language", language, chunks, shape)
