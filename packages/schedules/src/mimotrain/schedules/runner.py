"""Runs a step through the megatron-core schedule that the process groups call for."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from megatron.core.distributed import finalize_model_grads
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.pipeline_parallel.p2p_communication import P2PCommunicator
from torch import Tensor

from .stage import Stage
from .tally import Tally
from .wrappers import ParallelModule

type LossFunction = Callable[[Any], tuple[Tensor, Tensor | float, Mapping[str, Any]]]
"""Takes a forward step's output. Returns the loss summed over targets, the number of targets, and values to log."""

type StepFunction = Callable[[Iterator[Any], Stage], tuple[Any, LossFunction]]


@dataclass(frozen=True)
class StepResult:
    """Totals over every micro-batch and rank."""

    loss_sum: float
    targets: float
    """What the loss and the gradients are to be divided by."""
    reports: dict[str, tuple[float, float]]
    """Sum and count of each value that the loss function reported."""
    first_choices: list[Tensor | None]
    """In evaluation, on one rank of each replica: the model's likeliest tokens for each micro-batch."""


class StepRunner:
    """Runs micro-batches through a language model and its encoders."""

    def __init__(self, language: ParallelModule, encoders: Mapping[str, ParallelModule], device: torch.device) -> None:
        self._language, self._encoders, self._device = language, encoders, device
        sources = {name: partial(_encode, encoder, device) for name, encoder in encoders.items()}
        self._stages = [
            Stage(wrapped, unwrapped, sources if index == 0 else {})
            for index, (wrapped, unwrapped) in enumerate(zip(language.chunks, language.unwrapped, strict=True))
        ]
        config, no_sync = self._stages[0].config, [chunk.no_sync for chunk in language.chunks]
        config.no_sync_func = no_sync if len(no_sync) > 1 else no_sync[0]
        self._communicator = P2PCommunicator(language.groups.pp, config)

    def run(self, forward_step: StepFunction, micro_batches: Sequence[Any], *, training: bool) -> StepResult:
        """Runs this replica's micro-batches. Training leaves the gradients summed over all targets of all ranks."""
        for module in (self._language, *self._encoders.values()):
            for chunk in module.chunks:
                chunk.train(training)
                if training:
                    chunk.zero_grad_buffer()

        groups, tally = self._language.groups, Tally(self._device)
        first_choices: list[Tensor | None] = []

        def scored(loss_function: LossFunction, output: Any) -> tuple[Tensor, int, None]:
            loss, count, report = _checked(loss_function(output))
            # Tensor- and context-parallel ranks all see the whole row's loss.
            if groups.tp_cp.rank() == 0:
                tally.add(loss, count, report)
                if not training:
                    first_choices.append(self._language.unwrapped[-1].first_choices)
            return loss, 0, None

        def step(batches: Iterator[Any], stage: Stage) -> tuple[Any, Any]:
            output, loss_function = forward_step(batches, stage)
            return output, partial(scored, loss_function)

        with torch.set_grad_enabled(training):
            get_forward_backward_func(groups.pp.size(), len(self._stages) if len(self._stages) > 1 else None)(
                forward_step_func=step,
                data_iterator=[iter(micro_batches) for _ in self._stages],
                model=self._stages,
                num_microbatches=len(micro_batches),
                seq_length=1,  # Rows vary in length, so stages send their shapes.
                micro_batch_size=1,
                forward_only=not training,
                p2p_communicator=self._communicator,
                pg_collection=groups,
            )
        if training:
            # Without a count: every module is divided by the same one afterwards.
            finalize_model_grads(self._language.chunks, None, pg_collection=groups)
            for encoder in self._encoders.values():
                encoder.chunks[0].finish_grad_sync()
        return StepResult(*tally.reduce(), first_choices)


def _encode(encoder: ParallelModule, device: torch.device, media: Mapping[str, Any]) -> Tensor | None:
    inputs, lengths = media["inputs"], media["lengths"].tolist()
    rows = sum(lengths)
    if not rows:
        if not encoder.sharded:
            return None
        # The other replicas gather the weights, so this one runs too. None of its rows is used.
        inputs, lengths = encoder.unwrapped[0].blank_inputs()
    return encoder.chunks[0]({key: x.to(device, non_blocking=True) for key, x in inputs.items()}, lengths)[:rows]


def _checked(returned: Any) -> tuple[Tensor, Any, Mapping[str, Any]]:
    if not (isinstance(returned, tuple) and len(returned) == 3 and isinstance(returned[2], Mapping)):
        raise TypeError(
            "a loss function must return (loss summed over targets, number of targets, dict of values to log). "
            "A mean over the micro-batch would change with the layout."
        )
    return returned
