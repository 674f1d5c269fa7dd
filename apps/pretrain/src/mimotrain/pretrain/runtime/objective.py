"""What a run minimises: the objective that the config names, or a forward step of the user's."""

import inspect
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol, cast

import torch
from megatron.core.process_groups_config import ProcessGroupCollection
from torch import Tensor
from transformers import PreTrainedTokenizerBase

from mimotrain.data_collate import Corpus, MicroBatch, StepData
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
    frozen: Mapping[str, Any] = field(default_factory=dict)
    """By name, each frozen model's per-token losses on this micro-batch. Only a loss function may read them."""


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
    frozen_models: Mapping[str, str | None] = {}
    """The models whose outputs it reads, by name: a pretrained model or a run, or None for the run's own start."""

    def begin_step(self, data: StepData, corpus: Corpus, training: bool) -> None:  # noqa: B027
        """Is told of a whole step, on every rank, before any of its passes."""

    def frozen_pass(self, batch: MicroBatch, model: Stage) -> object:
        """Runs one pipeline stage of a frozen model. What the last one returns becomes an entry of `State.frozen`."""
        return default_forward_step(iter([batch]), model)[0]

    def sample_losses(self, state: State, batch: MicroBatch, output: object) -> Tensor | None:
        """Returns each sample's summed loss and count, [samples, 2], unless `output` is the per-token losses."""
        return None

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
    targets_only: bool
    """Set to promise that nothing reads the last block's output at other tokens. `summed_loss` includes that."""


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

    def __init__(self, forward_step: ForwardStep, frozen_models: Mapping[str, str | None] | None = None) -> None:
        self.frozen_models = {name: source and str(source) for name, source in (frozen_models or {}).items()}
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
        if frozen_models and not self._takes_state:
            raise TypeError("frozen_models need a forward step that takes (state, data_iterator, model)")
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


def sample_sums(values: Tensor, batch: MicroBatch) -> Tensor:
    """Adds `values`, [1, T], up in fp64 for each sample, [samples], or for each answer of a pair, [samples, 2]."""
    count = len(batch["sample_ids"])
    cuts = batch["cu_seqlens"][: count + 1].tolist()
    if "forks" in batch:
        cuts = sorted([*cuts, *batch["forks"][:, 1].tolist()])
    parts = values[0].double().tensor_split(cuts[1:])
    # The last part is any padding. Through it, a row without samples still has a backward pass.
    sums = torch.stack([part.sum() for part in parts])[:-1]
    return sums.view(count, 2) if "forks" in batch else sums


def sample_log_probs(losses: Tensor, batch: MicroBatch) -> Tensor:
    """Turns a model's per-token losses into each sample's log-probability, summed over its targets, in fp64.

    That is [samples], or for pairs [samples, 2]: the chosen answer's, and the rejected one's.
    """
    return -sample_sums(losses * batch["loss_mask"].to(losses.device, non_blocking=True), batch)
