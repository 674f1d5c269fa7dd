"""Adds up what the loss function returns, over micro-batches and ranks."""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from .stage import Stage

type LossFunction = Callable[[Any], tuple[Tensor, Tensor | float, Mapping[str, Any]]]
"""Takes a forward step's output. Returns the loss summed over targets, the number of targets, and values to log."""


class Tally:
    def __init__(self, device: torch.device) -> None:
        self._device = device
        self.losses: list[Tensor] = []
        self._reports: dict[str, list[Tensor]] = defaultdict(list)
        self.first_choices: list[Tensor | None] = []

    def score(self, loss_function: LossFunction, stage: Stage, counts: bool, output: Any) -> tuple[Tensor, int, None]:
        """The loss function as megatron-core's schedules call it. If this rank `counts`, its values are added up."""
        returned = loss_function(output)
        if not (isinstance(returned, tuple) and len(returned) == 3 and isinstance(returned[2], Mapping)):
            raise TypeError(
                "a loss function must return (loss summed over targets, number of targets, dict of values to log). "
                "A mean over the micro-batch would change with the layout."
            )
        if counts:
            self._add(*returned)
            if not stage.language_model.training:
                self.first_choices.append(stage.language_model.first_choices)
        return returned[0], 0, None

    def _add(self, loss: Tensor, count: Any, report: Mapping[str, Any]) -> None:
        """Keeps everything on the device, so that the host need not wait for it."""
        pair = self._pair(loss, count)
        self.losses.append(pair)
        for name, value in report.items():
            value = torch.as_tensor(value).flatten()
            if len(value) not in (1, 2):
                raise ValueError(f"the loss function's report {name!r} must be a sum, or a sum and a count")
            self._reports[name].append(self._pair(value[0], value[1] if len(value) == 2 else pair[1]))

    def _pair(self, total: Any, count: Any) -> Tensor:
        parts = (torch.as_tensor(x).detach().reshape(()) for x in (total, count))
        return torch.stack([part.to(self._device, torch.float64, non_blocking=True) for part in parts])

    def reduce(self) -> tuple[float, float, dict[str, tuple[float, float]]]:
        """The summed loss, its count, and each report's sum and count, over all ranks."""
        totals = torch.tensor([0, 0, len(self._reports)], dtype=torch.float64).to(self._device, non_blocking=True)
        if self.losses:
            totals[:2] = torch.stack(self.losses).sum(0)
        dist.all_reduce(totals)
        loss, count, any_reports = totals.tolist()
        reports: dict[str, tuple[float, float]] = {}
        if any_reports:
            everyone: list[Any] = [None] * dist.get_world_size()
            dist.all_gather_object(everyone, {k: torch.stack(v).sum(0).tolist() for k, v in self._reports.items()})
            for theirs in everyone:
                for name, (total, weight) in theirs.items():
                    before = reports.get(name, (0.0, 0.0))
                    reports[name] = (before[0] + total, before[1] + weight)
        return loss, count, reports
