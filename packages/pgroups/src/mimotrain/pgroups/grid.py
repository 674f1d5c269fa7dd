"""One module's ranks as plain data: no processes and no torch."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

DEFAULT_ORDER = "tp-cp-ep-dp-pp"

# The groups of megatron-core's ProcessGroupCollection, by the axes that they span.
_DENSE = {
    "tp": {"tp"},
    "cp": {"cp"},
    "dp": {"dp"},
    "pp": {"pp"},
    "mp": {"tp", "pp"},
    "tp_cp": {"tp", "cp"},
    "dp_cp": {"dp", "cp"},
    "tp_dp_cp": {"tp", "dp", "cp"},
}
_EXPERT = {
    "ep": {"ep"},
    "expt_tp": {"tp"},
    "expt_dp": {"dp", "cp"},
    "tp_ep": {"tp", "ep"},
    "tp_ep_pp": {"tp", "ep", "pp"},
}
GROUP_NAMES = (*_DENSE, *_EXPERT)


@dataclass(frozen=True)
class Grid:
    """Ranks laid out along axes. The first axis of `order` varies fastest."""

    ranks: Sequence[int]
    tp: int = 1
    cp: int = 1
    ep: int = 1
    pp: int = 1
    order: str = DEFAULT_ORDER

    @property
    def dp(self) -> int:
        return len(self.ranks) // (self.tp * self.cp * self.pp)

    def groups(self, name: str) -> list[list[int]]:
        """Every group of one kind, named as in `ProcessGroupCollection`, as lists of global ranks."""
        if name in _DENSE:
            return self._along(_DENSE[name], expert=False)
        return self._along(_EXPERT[name], expert=True)

    def _sizes(self, expert: bool) -> dict[str, int]:
        sizes = {"tp": self.tp, "cp": self.cp, "ep": 1, "dp": self.dp, "pp": self.pp}
        if expert and self.ep > 1:
            # Experts see the same ranks, with ep taken out of dp x cp.
            sizes.update(cp=1, ep=self.ep, dp=self.dp * self.cp // self.ep)
        return {axis: sizes[axis] for axis in self.order.split("-")}

    def _along(self, axes: set[str], expert: bool) -> list[list[int]]:
        sizes = self._sizes(expert)
        members, starts = [0], [0]
        for place, (axis, size) in enumerate(sizes.items()):
            stride = math.prod(list(sizes.values())[:place])
            offsets = members if axis in axes else starts
            offsets[:] = [step * stride + offset for step in range(size) for offset in offsets]
        return [[self.ranks[start + member] for member in members] for start in starts]
