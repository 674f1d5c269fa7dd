"""The forward step: the part of the loop that users replace, and the pieces that the default is made of."""

import inspect
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any, cast

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from mimotrain.data_collate import MicroBatch
from mimotrain.pgroups import training_device
from mimotrain.pretrain.config import Config
from mimotrain.pretrain.records import Progress
from mimotrain.pretrain.runtime.protocols import LanguageModel
from mimotrain.schedules import LossFunction, Stage


@dataclass(frozen=True)
class State:
    """What a forward step may know of the run."""

    config: Config
    progress: Progress
    """Before this step; in evaluation, after the step being evaluated."""
    training: bool
    """False in evaluation."""
    groups: ProcessGroupCollection
    """The language model's process groups."""
    tokenizer: PreTrainedTokenizerBase


type StatefulForwardStep = Callable[[State, Iterator[MicroBatch], Stage], tuple[Any, LossFunction]]
type ForwardStep = Callable[[Iterator[MicroBatch], Stage], tuple[Any, LossFunction]] | StatefulForwardStep
"""Takes one micro-batch from the iterator and calls the model once. Returns the output and a loss function for it."""


def get_batch(data_iterator: Iterator[MicroBatch]) -> MicroBatch:
    """Returns the next micro-batch, with its [1, T] tensors on the training device. Sizes and ids stay on the host."""
    batch, device = next(data_iterator).copy(), training_device()
    for key in ("input_ids", "position_ids", "labels", "loss_mask"):
        batch[key] = batch[key].to(device, non_blocking=True)
    return batch


def masked_loss(loss_mask: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Returns the per-token `losses`, [1, T], summed under the mask; the mask's sum; and no values to log."""
    return torch.sum(losses * loss_mask), loss_mask.sum(), {}


def default_forward_step(data_iterator: Iterator[MicroBatch], model: Stage) -> tuple[Tensor, LossFunction]:
    """Runs the model on one micro-batch. Returns its cross-entropy per token, [1, T], and the loss function."""
    on_host = next(data_iterator)
    batch = get_batch(iter([on_host]))
    # Given the mask on the host, the model finds the targets without waiting for the device.
    return model(**{**batch, "loss_mask": on_host["loss_mask"]}), partial(masked_loss, batch["loss_mask"])


def summed_forward_step(state: State, data_iterator: Iterator[MicroBatch], model: Stage) -> tuple[Tensor, LossFunction]:
    """Runs the default step, and promises the model that its losses are only summed under the mask.

    The default cannot promise that itself: a user's step that calls it may weigh the losses otherwise.
    """
    cast(LanguageModel, model.language_model).summed_loss = True
    return default_forward_step(data_iterator, model)


def with_state(forward_step: ForwardStep) -> StatefulForwardStep:
    """Returns either form of forward step as the form that takes the state first."""
    if forward_step is default_forward_step:
        return summed_forward_step
    signature = inspect.signature(forward_step)
    positional = [p for p in signature.parameters.values() if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
    required = sum(p.default is p.empty for p in positional)
    takes_state = required == 3 or (len(positional) >= 3 and positional[0].name == "state")
    try:
        signature.bind(*[None] * (3 if takes_state else 2))
    except TypeError:
        raise TypeError(
            f"a forward step takes (data_iterator, model) or (state, data_iterator, model), not {signature}"
        ) from None
    step = cast(Callable[..., Any], forward_step)
    return step if takes_state else lambda state, data_iterator, model: step(data_iterator, model)
