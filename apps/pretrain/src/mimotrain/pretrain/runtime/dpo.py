"""Direct preference optimisation: raises a chosen answer over a rejected one, against the starting model."""

from collections.abc import Iterable
from typing import NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from mimotrain.data_collate import Corpus, MicroBatch, StepData
from mimotrain.pretrain.config.objective import ObjectiveSettings
from mimotrain.pretrain.runtime.objective import (
    LanguageModel,
    Objective,
    State,
    StepOutput,
    sample_log_probs,
    sample_sums,
)
from mimotrain.pretrain.runtime.step_identity import ObjectiveIdentity
from mimotrain.schedules import Stage


class _Counts(NamedTuple):
    """Of the samples over which one mean is taken."""

    pairs: int
    chosen_targets: int
    targets: int
    """Of both answers."""


class DPO(Objective):
    """The loss is a mean over pairs, and the cross-entropy that `sft_weight` adds is one over the chosen targets."""

    identity = ObjectiveIdentity(name="dpo")

    def __init__(self, settings: ObjectiveSettings) -> None:
        self._settings, self.frozen_models = settings, {"reference": None}
        self._held_out: dict[int, _Counts] = {}

    def begin_step(self, data: StepData, corpus: Corpus, training: bool) -> None:
        if training:
            self._counts = _counts(corpus, (i for i in data.sample_ids if i not in data.skipped))
            return
        if id(corpus) not in self._held_out:  # An evaluation takes several steps, and one mean over all of them.
            self._held_out[id(corpus)] = _counts(corpus, range(len(corpus)))
        self._counts = self._held_out[id(corpus)]

    def frozen_pass(self, batch: MicroBatch, model: Stage) -> object:
        cast(LanguageModel, model.language_model).targets_only = True
        return super().frozen_pass(batch, model)

    def __call__(self, state: State, batch: MicroBatch, model: Stage) -> StepOutput:
        def loss_function(losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
            own, is_pair, margins = self._terms(state, batch, losses)
            reports = {"reward_accuracy": (margins > 0).sum(), "reward_margin": margins.sum()}
            reports = {name: torch.stack([total.double(), is_pair.sum()]) for name, total in reports.items()}
            if not state.training:
                return own.sum(), is_pair.sum(), reports
            # A step is divided by its targets, as the routers' losses expect, and so each pair counts for their mean.
            mean_targets = self._counts.targets / max(self._counts.pairs, 1)
            return own.sum() * mean_targets, batch["loss_mask"].sum(), reports

        return self.frozen_pass(batch, model), loss_function

    def sample_losses(self, state: State, batch: MicroBatch, output: object) -> Tensor:
        own, is_pair, _ = self._terms(state, batch, cast(Tensor, output).detach())
        return torch.stack([own, is_pair], dim=1)

    def _terms(self, state: State, batch: MicroBatch, losses: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Returns for each sample its loss, 1 unless it is a bad record, and the margin of its rewards."""
        settings, counts = self._settings, self._counts
        log_probs = sample_log_probs(losses, batch)
        ratios = log_probs - sample_log_probs(state.frozen["reference"], batch)
        lengths = sample_sums(batch["loss_mask"], batch).to(losses.device, non_blocking=True)
        is_pair, margins = (lengths[:, 1] > 0).double(), settings.beta * (ratios[:, 0] - ratios[:, 1])
        if settings.loss == "ipo":  # On means over each answer's targets, as its authors' experiments and TRL have it.
            means = ratios / lengths.clamp(min=1)
            own = (means[:, 0] - means[:, 1] - 1 / (2 * settings.beta)) ** 2
        else:
            own = -F.logsigmoid(margins)
        own = own - settings.sft_weight * counts.pairs / max(counts.chosen_targets, 1) * log_probs[:, 0]
        return own * is_pair, is_pair, margins.detach()


def _counts(corpus: Corpus, sample_ids: Iterable[int]) -> _Counts:
    samples = [sample for sample in map(corpus.sample, sample_ids) if sample.fork]
    chosen = sum(int(sample.targets[: sample.fork[1]].sum()) for sample in samples if sample.fork)
    return _Counts(len(samples), chosen, sum(int(sample.targets.sum()) for sample in samples))
