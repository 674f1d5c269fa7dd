"""What a run reports as it goes, and the hooks that receive it."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

EXAMPLES_FILE = "held-out-examples.json"
"""Holds the latest evaluation's examples, in a run's folder."""


class RunError(RuntimeError):
    """A run cannot go on, for a reason that its message gives in full. Every rank raises it."""


@dataclass(frozen=True)
class Progress:
    """How far a run has come."""

    step: int = 0
    """Steps completed."""
    consumed_samples: int = 0
    consumed_tokens: int = 0
    """Samples x seq_length, as Megatron counts them."""


@dataclass(frozen=True)
class RunInfo:
    """What is known before the first step."""

    progress: Progress
    """Where the run starts."""
    train_iters: int
    rank: int
    summary: tuple[str, ...]
    """Lines for the user on what was derived: device, layout, model and data."""


@dataclass(frozen=True)
class StepRecord:
    """One training step. Timings apart, every rank gets the same values."""

    step: int
    """Counts from 1."""
    loss: float | None
    """Per target token. None for a step without targets."""
    grad_norm: float
    """Over all modules, before clipping."""
    params_norm: float
    """Over all modules, frozen ones too, after the update."""
    lr: float
    global_batch_size: int
    consumed_samples: int
    consumed_tokens: int
    real_tokens: int
    """Tokens in this step's samples."""
    target_tokens: int
    skipped: bool
    """No update was made."""
    step_time_s: float
    last: bool
    """The run stops after this step."""
    sample_ids: tuple[int, ...]
    bad_records: tuple[str, ...] = ()
    """A message for each record that this step skipped."""
    warnings: tuple[str, ...] = ()
    stopped_by: str | None = None
    """The signal or setting that stops the run before its end."""
    metrics: Mapping[str, float] = field(default_factory=dict)
    """Further values to log, such as those that the loss function reports."""
    weights_hash: str | None = None
    """Of all weights after the last step, under bitwise numerics."""
    profile: Path | None = None
    """The folder with the step's traces and tables of kernels, if it is one of `performance.profile_steps`."""


@dataclass(frozen=True)
class Example:
    """A held-out sample, and the model's answer."""

    record: str
    prompt: str
    expected: str
    answer: str
    whole: bool = True
    """False if the answer goes only as far as its first mistake."""
    picture: bytes | None = field(default=None, repr=False)
    """The sample's first image, as a small PNG."""


@dataclass(frozen=True)
class EvalRecord:
    """One pass over the held-out samples."""

    step: int
    valid_loss: float
    """Per target token, over the whole set."""
    valid_accuracy: float | None
    """The share of samples whose every target is the model's first choice. None if the model was given no labels."""
    examples: tuple[Example, ...] = ()
    bad_records: tuple[str, ...] = ()
    metrics: Mapping[str, float] = field(default_factory=dict)


class Hook:
    """The base class of callbacks, which are called on every rank. Subclass it and override what you need.

    A hook that has `state_dict` and `load_state_dict` keeps its state in the run's checkpoints.
    """

    def before_run(self, info: RunInfo) -> None:
        """Called once, when the model and data are ready."""

    def after_step(self, record: StepRecord) -> None:
        """Called after every step."""

    def after_evaluation(self, record: EvalRecord) -> None:
        """Called after every evaluation, which follows the `after_step` of its step."""

    def after_run(self) -> None:
        """Called once when the run ends, also on an error."""


class WeightsHook(Hook):
    """A hook that reads weights. It may be on any of the ranks: the loop has the others send their parts."""

    def wants_weight(self, record: StepRecord, name: str) -> bool:
        """Called after `after_step`, with the name of each logical parameter. By default it wants all of them."""
        return True

    def read_weights(self, record: StepRecord, weights: dict[str, "Tensor"]) -> None:
        """Called if it wanted any, with its own copies of those: whole, in fp32, and on the host."""
