"""What a run minimises: the objective that the config names, or a forward step of the user's."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Literal, Protocol, cast

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from mimotrain.data_collate import MicroBatch
from mimotrain.pgroups import training_device
from mimotrain.pretrain.config import Config
from mimotrain.pretrain.records import Progress
from mimotrain.pretrain.runtime.step_identity import ObjectiveIdentity
from mimotrain.schedules import LanguageChunk, LossFunction, Stage


@dataclass(frozen=True)
class State:
    """What an objective or a forward step may know of the run."""

    config: Config
    progress: Progress
    """Before this step; in evaluation, after the step being evaluated."""
    training: bool
    """False in evaluation."""
    groups: ProcessGroupCollection
    """The language model's process groups."""
    tokenizer: PreTrainedTokenizerBase


type StepOutput = tuple[object, LossFunction]
"""The model's output, and the function that turns it into a summed loss and a count on the last pipeline stage."""
type ForwardStep = (
    Callable[[Iterator[MicroBatch], Stage], StepOutput] | Callable[[State, Iterator[MicroBatch], Stage], StepOutput]
)
"""Takes one micro-batch from the iterator and calls the model once."""
type Field = Literal["input_ids", "position_ids", "labels", "loss_mask"]


class Objective(ABC):
    """Turns a micro-batch into a summed loss and a count. Training and evaluation share it."""

    fields: tuple[Field, ...] = ()
    """The micro-batch's tensors that it needs on the device."""
    only_calls_model = True
    """It hands media to the encoders untouched, and reads no weights itself. Both allow work to be saved."""
    identity: ObjectiveIdentity

    @abstractmethod
    def __call__(self, state: State, batch: MicroBatch, model: Stage) -> StepOutput:
        """Runs one pipeline stage on `batch`, which is on the host."""

    @classmethod
    def on_device(cls, batch: MicroBatch) -> MicroBatch:
        batch, device = batch.copy(), training_device()
        for key in cls.fields:
            batch[key] = batch[key].to(device, non_blocking=True)
        return batch


class LanguageModel(LanguageChunk, Protocol):
    """A stage of the language model, as the default forward step uses it."""

    summed_loss: bool
    """Set to promise that the loss is the masked sum of the returned losses, which lets the output layer save work."""


class NextToken(Objective):
    """The cross-entropy of the targets."""

    fields = ("input_ids", "position_ids", "labels", "loss_mask")
    identity = ObjectiveIdentity(name="next_token")

    def __call__(self, state: State, batch: MicroBatch, model: Stage) -> StepOutput:
        # `default_forward_step` cannot promise this itself: a user's step that calls it may weigh the losses otherwise.
        cast(LanguageModel, model.language_model).summed_loss = True
        return default_forward_step(iter([batch]), model)


class UsersStep(Objective):
    """A forward step of either form, which moves its own fields to the device."""

    only_calls_model = False

    def __init__(self, forward_step: ForwardStep) -> None:
        signature = inspect.signature(forward_step)
        positional = [p for p in signature.parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        required = sum(p.default is p.empty for p in positional)
        self._takes_state = required == 3 or (len(positional) >= 3 and positional[0].name == "state")
        self._step: Callable[..., StepOutput] = forward_step
        try:
            signature.bind(*[None] * (3 if self._takes_state else 2))
        except TypeError:
            raise TypeError(
                f"a forward step takes (data_iterator, model) or (state, data_iterator, model), not {signature}"
            ) from None
        self.identity = ObjectiveIdentity.of_step(forward_step)

    def __call__(self, state: State, batch: MicroBatch, model: Stage) -> StepOutput:
        return self._step(state, iter([batch]), model) if self._takes_state else self._step(iter([batch]), model)


def get_batch(data_iterator: Iterator[MicroBatch]) -> MicroBatch:
    """Returns the next micro-batch, with its [1, T] tensors on the training device. Sizes and ids stay on the host."""
    return NextToken.on_device(next(data_iterator))


def masked_loss(loss_mask: Tensor, losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
    """Returns the per-token `losses`, [1, T], summed under the mask; the mask's sum; and no values to log."""
    return torch.sum(losses * loss_mask), loss_mask.sum(), {}


def default_forward_step(data_iterator: Iterator[MicroBatch], model: Stage) -> tuple[Tensor, LossFunction]:
    """Runs the model on one micro-batch. Returns its cross-entropy per token, [1, T], and the loss function."""
    on_host = next(data_iterator)
    batch = NextToken.on_device(on_host)
    # Given the mask on the host, the model finds the targets without waiting for the device.
    return model(**{**batch, "loss_mask": on_host["loss_mask"]}), partial(masked_loss, batch["loss_mask"])


def objective_of(config: Config, forward_step: ForwardStep = default_forward_step) -> Objective:
    """Returns the config's objective, unless a forward step of the user's takes its place."""
    if forward_step is not default_forward_step:
        return UsersStep(forward_step)
    return {"next_token": NextToken}[config.objective.type]()
