"""The output layer's product and its divergence from a teacher's as one operation, a chunk of rows at a time."""

from dataclasses import dataclass, replace
from typing import Any, Self

import torch
from torch import Tensor

from .cross_entropy import Gradients, Logits, Scoring, Targets, likeliest, log_sum_and_losses
from .fusion import Fusion
from .tiling.exchanges import aligned, gathered

_CHUNK_DIVISOR = 4
"""A chunk has two models' logits and their log-probabilities, so it takes fewer rows than one of the cross-entropy."""


@dataclass(frozen=True)
class Teaching:
    """What a teacher predicts at a rank's targets, and how a student is scored against it."""

    hidden: Tensor
    """The teacher's final hidden states, [this rank's targets, its width]."""
    weight: Tensor
    """The rows of its output layer for the tokens that this rank has of the student's, padding included."""
    vocab_size: int
    """The tokens that both models have a row for. Both distributions are over these."""
    temperature: float = 1.0
    reverse: bool = False
    """Take KL(student || teacher), and not KL(teacher || student)."""
    sft_weight: float = 0.0
    """The multiple of the labels' cross-entropy that is added."""

    def within(self, rows: slice | Tensor) -> Self:
        return replace(self, hidden=aligned(self.hidden[rows]))


def _log_probabilities(logits: Tensor, log_sum: Tensor, temperature: float) -> Tensor:
    return logits.to(torch.float32, copy=True).div_(temperature).sub_(log_sum)


class _TemperedLogSumExp(Fusion):
    @staticmethod
    def formula(logits: Tensor, temperature: float) -> Tensor:
        return torch.logsumexp(logits.float() / temperature, dim=1, keepdim=True)


class _PartOfKL(Fusion):
    """One slice's terms of KL(p || q), added up."""

    @staticmethod
    def formula(p: Tensor, p_sum: Tensor, q: Tensor, q_sum: Tensor, temperature: float) -> Tensor:
        log_p = _log_probabilities(p, p_sum, temperature)
        log_ratio = _log_probabilities(q, q_sum, temperature).neg_().add_(log_p)
        return log_p.exp_().mul_(log_ratio).sum(1, keepdim=True)


class _KLGradient(Fusion):
    """The gradient of the student's tempered logits, each row times its scale. Only the reverse KL needs its value."""

    @staticmethod
    def formula(
        own: Tensor, own_sum: Tensor, theirs: Tensor, their_sum: Tensor, kl: Tensor | None, scale: Tensor, heat: float
    ) -> Tensor:
        student, teacher = _log_probabilities(own, own_sum, heat), _log_probabilities(theirs, their_sum, heat)
        if kl is None:
            return student.exp_().sub_(teacher.exp_()).mul_(scale)
        return teacher.neg_().add_(student).sub_(kl).mul_(student.exp_()).mul_(scale)


class DivergenceFormulas(torch.nn.Module):
    """The elementwise work. An output layer holds these, so that they are compiled if the model is."""

    def __init__(self) -> None:
        super().__init__()
        self.log_sum_exp, self.part_of_kl, self.gradient = _TemperedLogSumExp(), _PartOfKL(), _KLGradient()


class _Divergence:
    """The divergence of some rows, from both models' logits in this rank's slices."""

    def __init__(self, scoring: Scoring, formulas: DivergenceFormulas, teaching: Teaching, own: list[Logits]) -> None:
        """`teaching` has only these rows."""
        self._formulas, self._teaching, self._own = formulas, teaching, own
        self._pairs: list[tuple[Tensor, Tensor]] = []
        for index, weight, logits in zip(scoring.slices.own, teaching.weight.chunk(len(own)), own, strict=True):
            shared = max(0, teaching.vocab_size - index * len(weight))
            self._pairs.append((logits.values[:, :shared], teaching.hidden @ aligned(weight[:shared]).T))
        heat = teaching.temperature
        parts = [torch.stack([formulas.log_sum_exp(logits, heat) for logits in pair]) for pair in self._pairs]
        self._own_sum, self._their_sum = map(aligned, torch.stack(gathered(scoring.slices, parts)).logsumexp(0))
        parts = []
        for student, teacher in self._pairs:
            first, second = (student, self._own_sum), (teacher, self._their_sum)
            p, q = (first, second) if teaching.reverse else (second, first)
            parts.append(formulas.part_of_kl(*p, *q, heat))
        self.value = torch.stack(gathered(scoring.slices, parts)).sum(0)
        """[rows, 1]"""

    def into_gradient(self, place: int, log_sum: Tensor, scale: Tensor) -> Tensor:
        """Overwrites a slice's logits with the whole loss's gradient. `log_sum` is that of the cross-entropy."""
        teaching, logits, (student, teacher) = self._teaching, self._own[place], self._pairs[place]
        heat, kl = teaching.temperature, self.value if teaching.reverse else None
        # The loss has the temperature twice, and the tempered logits take one of the two off again.
        gradient = self._formulas.gradient(student, self._own_sum, teacher, self._their_sum, kl, scale * heat, heat)
        if teaching.sft_weight:
            logits.into_gradient(log_sum, scale * teaching.sft_weight)
            student.add_(gradient)
        else:
            student.copy_(gradient)
            logits.values[:, student.size(1) :].zero_()
        return logits.values


class LinearDivergence(torch.autograd.Function):
    """Returns each row's loss and its cross-entropy, [rows, 2], and under `Targets.choose` its likeliest token.

    Each chunk's gradients are taken while its logits exist, so training needs the targets' weights. The cross-entropy
    in the second column is only to be logged, and takes no gradient.
    """

    @staticmethod
    def forward(
        ctx: Any, scoring: Scoring, targets: Targets, formulas: DivergenceFormulas, teaching: Teaching, *tensors: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        weights, parts = targets.weights if any(ctx.needs_input_grad) else None, scoring.slices_from(tensors)
        scoring = scoring._replace(most_rows=max(1, scoring.most_rows // _CHUNK_DIVISOR))
        ctx.gradients = None if weights is None else [Gradients(part, scoring.sums) for part in parts]
        results, choices = [], []
        for rows in scoring.chunks(len(targets.labels)):
            chunk = [Logits(scoring, part, rows, targets.labels) for part in parts]
            log_sum, cross_entropy = log_sum_and_losses(scoring, chunk)
            divergence = _Divergence(scoring, formulas, teaching.within(rows), chunk)
            loss = teaching.temperature**2 * divergence.value + teaching.sft_weight * cross_entropy
            results.append(torch.cat([loss, cross_entropy], dim=1))
            if targets.choose:
                choices.append(likeliest(scoring, chunk))
            if weights is not None:
                for place, gradients in enumerate(ctx.gradients):
                    gradients.add(rows, divergence.into_gradient(place, log_sum, weights[rows, None].clone()))
            del chunk, divergence  # Before the next logits are made.
        return torch.cat(results), torch.cat(choices) if choices else None

    @staticmethod
    def backward(ctx: Any, *unused: Tensor | None) -> tuple[Tensor | None, ...]:
        gradients, ctx.gradients = ctx.gradients, None
        if gradients is None:
            raise RuntimeError("a divergence goes backward once, and only in a model with summed_loss set")
        by_kind = zip(*(own.result() for own in gradients), strict=True)
        return None, None, None, None, *(grad for grads in by_kind for grad in grads)
