"""Distillation: brings the model's probabilities at each target close to a teacher's."""

from dataclasses import replace
from typing import Protocol, Self, cast

import torch
from torch import Tensor

from mimotrain.data_collate import MicroBatch
from mimotrain.mimo_models import Teaching
from mimotrain.pretrain.config.objective import ObjectiveSettings
from mimotrain.pretrain.runtime.objective import LanguageModel, Objective, State, StepOutput, default_forward_step
from mimotrain.pretrain.runtime.step_identity import ObjectiveIdentity
from mimotrain.schedules import Stage


class _NativeModel(LanguageModel, Protocol):
    """A stage of a language model of a native family, as a teacher or as a student."""

    post_process: bool
    teaches: bool
    teaching: Teaching | None
    cross_entropies: Tensor

    def taught_by(self, teacher: Self) -> Teaching: ...


class Distill(Objective):
    """The teacher leaves its hidden states at the targets. The student's output layer makes both models' logits."""

    identity = ObjectiveIdentity(name="distill")

    def __init__(self, settings: ObjectiveSettings) -> None:
        self._settings, self.frozen_models = settings, {"teacher": settings.teacher}
        self._teacher: _NativeModel
        self._teaching: Teaching | None = None

    def frozen_pass(self, batch: MicroBatch, model: Stage) -> object:
        teacher = cast(_NativeModel, model.language_model)
        teacher.teaches = teacher.targets_only = True
        if teacher.post_process:
            self._teacher = teacher
        return super().frozen_pass(batch, model)

    def __call__(self, state: State, batch: MicroBatch, model: Stage) -> StepOutput:
        student = cast(_NativeModel, model.language_model)
        student.summed_loss = True
        if student.post_process:
            student.teaching = replace(self._teaching_for(student), hidden=state.frozen["teacher"])
        output, summed = default_forward_step(iter([batch]), model)
        student.teaching = None

        def loss_function(losses: Tensor) -> tuple[Tensor, Tensor, dict[str, Tensor]]:
            cross_entropy, count, _ = cast(tuple[Tensor, Tensor, object], summed(student.cross_entropies))
            return summed(losses)[0], count, {"cross_entropy": torch.stack([cross_entropy, count])}

        return output, loss_function

    def _teaching_for(self, student: _NativeModel) -> Teaching:
        if self._teaching is None:
            settings = self._settings
            self._teaching = replace(
                student.taught_by(self._teacher),
                temperature=settings.temperature,
                reverse=settings.divergence == "reverse_kl",
                sft_weight=settings.sft_weight,
            )
        return self._teaching
