"""Models that an objective consults and never trains. Each runs a whole step before the trained model does."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from torch import Tensor
from torch.distributed.fsdp import FSDPModule

from mimotrain.data_collate import MicroBatch, StepData
from mimotrain.mimo_models import Piece, expert_biases
from mimotrain.schedules import ParallelModule, Reduction, Stage, StepNumerics, StepRunner, shards_of

type FrozenPass = Callable[[MicroBatch, Stage], object]
"""Runs one pipeline stage on a micro-batch."""
type Seed = Callable[[str], None]
"""Seeds a module's generators. Under sequence parallelism, megatron-core needs them even without dropout."""


@dataclass
class FrozenModel:
    """A model on the same ranks as the trained one, in the same layout."""

    modules: Mapping[str, ParallelModule]
    runner: StepRunner

    def outputs(
        self, run: FrozenPass, data: StepData, numerics: StepNumerics, seed: Seed, device: torch.device
    ) -> dict[int, Any]:
        """Returns, on the last stage, what `run` gives for each micro-batch, by the micro-batch's `id`."""
        found: dict[int, Any] = {}

        def keep(batch: MicroBatch, output: object) -> tuple[Tensor, float, dict[str, Tensor]]:
            found[id(batch)] = output
            return torch.zeros((), device=device), 0, {}

        def step(batches: Iterator[MicroBatch], model: Stage) -> tuple[object, Any]:
            return run(batch := next(batches), model), partial(keep, batch)

        # Nothing reads the totals, so their reduction never runs.
        totals = Reduction(device)
        self.runner.launch(step, data.micro_batches, data.rounds, totals, training=False, seed=seed, numerics=numerics)
        return found


@dataclass
class Teacher(FrozenModel):
    """A model with weights of its own, from a pretrained model or a run."""

    origin: str
    """The name or folder, or the run's checkpoint."""
    digest: str
    """A hash of what it computes, the same in any layout and precision."""


def teachers_among(models: Mapping[str, FrozenModel]) -> dict[str, Teacher]:
    return {name: model for name, model in models.items() if isinstance(model, Teacher)}


@dataclass(frozen=True)
class StartingValues:
    """What one of a rank's tensors held when the run began."""

    live: Tensor
    values: Tensor
    start: int
    """Where it begins in the flattened parameter, which an FSDP splits."""
    shape: torch.Size
    pieces: Sequence[Piece]
    is_shard: bool
    is_first_copy: bool
    """Whether this rank is the one that saves it."""


@dataclass
class StartingModel(FrozenModel):
    """The trained model's own modules, with their starting values swapped in. What never trains has no copy."""

    kept: Sequence[StartingValues]
    replaying: Sequence[Any]
    """The frozen encoders, whose features of this pass serve the trained model's too."""

    def outputs(
        self, run: FrozenPass, data: StepData, numerics: StepNumerics, seed: Seed, device: torch.device
    ) -> dict[int, Any]:
        with contextlib.ExitStack() as stack:
            self._swap()
            stack.callback(self._swap)
            for encoder in self.replaying:
                stack.enter_context(encoder.recording())
            return super().outputs(run, data, numerics, seed, device)

    @torch.no_grad()
    def _swap(self) -> None:
        for module in self.modules.values():
            module.finish_param_gather()
            for unit in module.unwrapped[0].modules() if module.sharded else ():
                if isinstance(unit, FSDPModule):  # A forward pass leaves the outermost unit gathered.
                    unit.reshard()
        for each in self.kept:
            if each.is_shard:  # The wrapper reads that memory itself.
                other = each.live.clone()
                each.live.copy_(each.values)
                each.values.copy_(other)
            else:
                each.live.data, each.values.data = each.values.data, each.live.data


def starting_values(module: ParallelModule, is_kept: Callable[[bool, str], bool]) -> Iterator[StartingValues]:
    """Copies the tensors for which `is_kept`, given whether they train and a logical name."""
    groups, chunks = module.groups, cast(list[Any], module.unwrapped)
    for shard in shards_of(module) if module.sharded else ():
        pieces = chunks[shard.chunk].pieces[shard.name]
        if pieces and is_kept(shard.trainable, pieces[0].name):
            live = shard.weight
            yield StartingValues(live, live.clone(), shard.start, shard.shape, pieces, True, shard.primary)
    for chunk, facts in zip(chunks, module.facts, strict=True) if not module.sharded else ():
        for key, live in chunk.named_parameters():
            if (pieces := chunk.pieces[key]) and is_kept(live.requires_grad, pieces[0].name):
                is_first = not facts[key].copy and (groups.expt_dp if facts[key].expert else groups.dp_cp).rank() == 0
                yield StartingValues(live, live.detach().clone(), 0, live.shape, pieces, False, is_first)
    for name, bias in expert_biases(chunks).items():
        if is_kept(chunks[0].settings.trains_own_weights, name):
            whole, is_first = slice(0, len(bias)), groups.tp.rank() == groups.dp_cp.rank() == 0
            pieces = [Piece(name, (len(bias),), (whole,), whole)]
            yield StartingValues(bias, bias.clone(), 0, bias.shape, pieces, False, is_first)
