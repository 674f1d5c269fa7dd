"""The `bitwise` section, what `numerics: bitwise` refuses, and what its result depends on."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Self

from mimotrain.batchsize import BatchSettings
from mimotrain.pgroups import ModuleShape, ParallelSettings, ordered_axes
from mimotrain.pretrain.config.section import PositiveCount, Section

_USUAL_MAX_TP = 8
"""The GPUs of a node."""
_TOKENS_PER_CP_RANK = 8192


class BitwiseSettings(Section):
    """What decides the last bits under numerics: bitwise, in place of the layout. A layout that needs more raises
    these, with a warning."""

    max_tp: PositiveCount | None = None
    """Every tp up to this gives the same bits, in each module. Default: the largest up to 8 that the model allows."""
    max_cp: PositiveCount | None = None
    """Every cp that divides this gives the same bits. Default: data.seq_length / 8,192, rounded up to a power of 2."""
    unit_tokens: PositiveCount | None = None
    """Samples are packed into rows of up to this many tokens, in place of the batch section's micro-batches. A longer
    sample has a row of its own. Default: data.seq_length."""


@dataclass(frozen=True)
class VirtualLayout:
    """The layout whose share every real one computes: the `bitwise` keys, with their defaults, as far as raised."""

    max_tp: int
    max_cp: int
    unit_tokens: int
    slices: Mapping[str, int]
    """For each module that tp can split, the least number that every tp up to `max_tp` which it allows divides."""

    @classmethod
    def of(cls, settings: BitwiseSettings, shapes: Mapping[str, ModuleShape], seq_length: int) -> Self:
        """Returns the one that the keys ask for."""
        most = settings.max_tp or _USUAL_MAX_TP
        allowed = {
            name: [tp for tp in range(1, min(most, *shape.split_by_tp.values()) + 1) if shape.allows_tp(tp)]
            for name, shape in shapes.items()
            if shape.split_by_tp
        }
        usual_cp = 1 if shapes["language"].whole else 1 << ((seq_length - 1) // _TOKENS_PER_CP_RANK).bit_length()
        return cls(
            max_tp=max(tp for sizes in allowed.values() for tp in sizes),
            max_cp=settings.max_cp or usual_cp,
            unit_tokens=settings.unit_tokens or seq_length,
            slices={name: math.lcm(*sizes) for name, sizes in allowed.items()},
        )

    def needs(self, parallel: ParallelSettings) -> dict[str, int]:
        """Returns the keys that must be raised for a layout, each with its new value."""
        tps = {name: parallel.encoders.get(name, parallel.language).tp for name in self.slices}
        found = {}
        if any(self.slices[name] % tp for name, tp in tps.items()):
            found["max_tp"] = max(self.max_tp, *tps.values())
        if self.max_cp % parallel.language.cp:
            found["max_cp"] = math.lcm(self.max_cp, parallel.language.cp)
        return found

    @property
    def settings(self) -> BitwiseSettings:
        """The keys that spell it out."""
        return BitwiseSettings(max_tp=self.max_tp, max_cp=self.max_cp, unit_tokens=self.unit_tokens)

    @property
    def terms(self) -> dict[str, str]:
        """The settings that decide the last bits."""
        return {key: str(getattr(self, key)) for key in BitwiseSettings.model_fields}

    def warnings(self, parallel: ParallelSettings) -> Iterator[str]:
        """Says how to keep the bits, if a layout needs more than this allows."""
        if needed := self.needs(parallel):
            raised = " and ".join(f"bitwise.{key} from {getattr(self, key)} to {new}" for key, new in needed.items())
            keys = " ".join(f"bitwise.{key}={new}" for key, new in needed.items())
            yield (
                f"warning: this layout raises {raised}, so its last bits differ from those of smaller layouts. "
                f"To keep the bits, give {keys} to every run and resume."
            )


def check_bitwise(parallel: ParallelSettings, batch: BatchSettings, performance: Mapping[str, object]) -> None:
    """Raises ValueError for a setting under which the result would depend on the number of ranks."""
    first = next(axis for axis in ordered_axes(parallel.rank_order) if axis != "pp")
    refused = [
        (parallel.uses_fsdp, f"parallel.data_parallel={parallel.data_parallel}", "Use distributed_optimizer"),
        (batch.decrease_batch_size_if_needed, "batch.decrease_batch_size_if_needed", "The batch would follow dp"),
        (performance["compile"], "performance.compile", "It chooses kernels by timing, and by the first row"),
        (performance["transformer_engine"], "performance.transformer_engine", "Its kernels are not checked for it"),
        (
            parallel.language.ep > 1 and parallel.language.tp > 1 and first != "tp",
            f"tp and ep in the order {parallel.rank_order}",
            "Other ranks would share an expert than share its tokens. Put tp before cp, ep and dp",
        ),
    ]
    for applies, setting, remark in refused:
        if applies:
            raise ValueError(f"numerics: bitwise does not work with {setting}. {remark}")


def promise(conditions: Mapping[str, str]) -> str:
    """Returns the line that tells what a bitwise run's result depends on."""
    return f"bitwise in any layout with {', '.join(f'{name} {value}'.strip() for name, value in conditions.items())}"
