"""The output layer's product and the loss as one operation, a chunk of rows at a time."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import batched, repeat
from typing import Any, NamedTuple, Self

import torch
from torch import Tensor

from .fusion import Fusion
from .main_grad import WeightGradients, add_product, already_added
from .tiling.base import Axis
from .tiling.exchanges import gathered
from .token_rows import OwnRows


@dataclass(frozen=True)
class Targets:
    """What the rows that reach the output layer are scored against."""

    labels: Tensor
    """[rows]"""
    choose: bool
    """Whether to find each row's likeliest token too."""
    weights: Tensor | None = None
    """[rows]. A promise that the loss is the sum of these times the rows' losses, and that it goes backward once."""

    def within(self, rows: slice) -> Self:
        return type(self)(self.labels[rows], self.choose, None if self.weights is None else self.weights[rows])


class LogSumExp(Fusion):
    @staticmethod
    def formula(logits: Tensor) -> Tensor:
        return torch.logsumexp(logits.float(), dim=1, keepdim=True)


class ToSoftmax(Fusion):
    """Overwrites logits with their softmax, each row times its scale."""

    @staticmethod
    def formula(logits: Tensor, log_sum: Tensor, scale: Tensor) -> None:
        logits.copy_(logits.float().sub_(log_sum).exp_().mul_(scale))


class _Slice(NamedTuple):
    """One slice of the vocabulary, with its copy of the hidden states."""

    first_token: int
    hidden: Tensor
    weight: Tensor
    own: OwnRows | None


class Scoring(NamedTuple):
    """What the loss needs to know of the output layer."""

    slices: Axis
    vocab_size: int
    """Without padding."""
    most_rows: int
    """In one chunk."""
    own_places: Sequence[Tensor]
    """For each of this rank's slices, the rows that others stand in for. Empty if none do."""
    log_sum_exp: LogSumExp
    to_softmax: ToSoftmax
    sums: WeightGradients

    def chunks(self, rows: int) -> list[slice]:
        count = max(1, -(-rows // self.most_rows))
        return [slice(rows * index // count, rows * (index + 1) // count) for index in range(count)]

    def slices_from(self, tensors: Sequence[Tensor]) -> list[_Slice]:
        """Takes the hidden states of this rank's slices, then their weights, then their stand-in rows."""
        hiddens, weights, values = batched(tensors, len(self.slices.own))
        own = map(OwnRows, self.own_places, values) if self.own_places else repeat(None)
        return [*map(_Slice, (index * len(weights[0]) for index in self.slices.own), hiddens, weights, own)]


class Logits:
    """Some rows' logits in one slice, in the model's precision."""

    def __init__(self, scoring: Scoring, part: _Slice, rows: slice, labels: Tensor) -> None:
        hidden, size = part.hidden[rows], len(part.weight)
        self._scoring, self._first_token, self.values = scoring, part.first_token, hidden @ part.weight.T
        if part.own:
            self.values.index_copy_(1, part.own.places, hidden @ part.own.values.T)
        if (real := scoring.vocab_size - part.first_token) < size:
            self.values[:, max(0, real) :].fill_(-torch.inf)  # Padding gets no probability, and so no gradient.
        local = labels[rows].unsqueeze(1) - part.first_token
        self._columns = local.clamp(0, size - 1)
        self._held = self._columns == local
        self.of_label = self.values.gather(1, self._columns).float().where(self._held, 0)

    def best(self) -> Tensor:
        """Returns each row's highest logit and its token, [2, rows]."""
        logits, tokens = self.values.max(dim=1)
        return torch.stack([logits.double(), (tokens + self._first_token).double()])

    def into_gradient(self, log_sum: Tensor, scale: Tensor) -> Tensor:
        """Overwrites the logits with their gradient, where `scale`, [rows, 1], is that of the losses."""
        self._scoring.to_softmax(self.values, log_sum, scale)
        # The label's entry is a difference of nearly equal numbers, so it is taken before any rounding.
        exact = ((self.of_label - log_sum).expm1() * scale).to(self.values.dtype)
        return self.values.scatter_(1, self._columns, exact.where(self._held, self.values.gather(1, self._columns)))


def log_sum_and_losses(scoring: Scoring, chunk: list[Logits]) -> tuple[Tensor, Tensor]:
    """Returns the log-sum-exp of the whole vocabulary's logits, and the losses, both [rows, 1]."""
    pairs = [(scoring.log_sum_exp(logits.values), logits.of_label) for logits in chunk]
    log_sum, of_label = pairs[0]
    if scoring.slices.size > 1:
        everyone = torch.stack(gathered(scoring.slices, [torch.stack(pair) for pair in pairs]))
        log_sum, of_label = everyone[:, 0].logsumexp(0), everyone[:, 1].sum(0)
    return log_sum, log_sum - of_label


def likeliest(scoring: Scoring, chunk: list[Logits]) -> Tensor:
    """A tie goes to the lowest token, as it does in one slice."""
    logits, tokens = torch.stack(gathered(scoring.slices, [each.best() for each in chunk]), dim=1)
    return tokens.gather(0, logits.argmax(0, keepdim=True)).squeeze(0).long()


class Gradients:
    """Collects a slice's gradients of the hidden states, the weight and any stand-in rows, chunk by chunk."""

    def __init__(self, part: _Slice, sums: WeightGradients) -> None:
        self._part, self._to_own = part, torch.zeros_like(part.own.values, dtype=torch.float32) if part.own else None
        self._to_hidden = torch.empty_like(part.hidden) if part.hidden.requires_grad else None
        self._to_weight = sums.buffer_of(part.weight) if part.weight.requires_grad else None
        self._in_place = self._to_weight is not None

    def add(self, rows: slice, to_logits: Tensor) -> None:
        _, hidden, weight, own = self._part
        if own and self._to_own is not None:
            to_own_logits = to_logits.index_select(1, own.places)
            to_logits.index_fill_(1, own.places, 0)
            self._to_own.addmm_(to_own_logits.T.float(), hidden[rows].float())
        if self._to_hidden is not None:
            torch.mm(to_logits, weight, out=self._to_hidden[rows])
            if own:
                self._to_hidden[rows].addmm_(to_own_logits, own.values)
        if self._to_weight is not None:
            add_product(self._to_weight, to_logits.T, hidden[rows])
        elif weight.requires_grad:
            self._to_weight = (to_logits.T @ hidden[rows]).float()

    def result(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        weight = self._part.weight
        to_own = None if self._to_own is None else self._to_own.to(weight.dtype)
        if self._to_weight is None:
            return self._to_hidden, None, to_own
        return self._to_hidden, already_added(weight) if self._in_place else self._to_weight.to(weight.dtype), to_own


def _add_chunk(gradients: list[Gradients], chunk: list[Logits], rows: slice, log_sum: Tensor, scales: Tensor) -> None:
    scale = scales[rows, None].clone()
    for own, logits in zip(gradients, chunk, strict=True):
        own.add(rows, logits.into_gradient(log_sum, scale))


class LinearCrossEntropy(torch.autograd.Function):
    """Given the targets' weights, each chunk's gradients are taken in the forward pass, while its logits exist.

    Otherwise the last chunk's logits are kept, and the others are computed again in the backward pass.
    """

    @staticmethod
    def forward(ctx: Any, scoring: Scoring, targets: Targets, *tensors: Tensor) -> tuple[Tensor, Tensor | None]:
        weights, parts = targets.weights if any(ctx.needs_input_grad) else None, scoring.slices_from(tensors)
        ctx.scoring, ctx.labels, ctx.log_sums = scoring, targets.labels, []
        ctx.gradients = None if weights is None else [Gradients(part, scoring.sums) for part in parts]
        losses, choices = [], []
        for rows in scoring.chunks(len(targets.labels)):
            ctx.kept = None  # Frees the last chunk's logits before the next are made.
            ctx.kept = [Logits(scoring, part, rows, targets.labels) for part in parts]
            log_sum, loss = log_sum_and_losses(scoring, ctx.kept)
            ctx.log_sums.append(log_sum)
            losses.append(loss.squeeze(1))
            if targets.choose:
                choices.append(likeliest(scoring, ctx.kept))
            if weights is not None:
                _add_chunk(ctx.gradients, ctx.kept, rows, log_sum, weights)
                ctx.kept = None
        ctx.save_for_backward(*tensors)
        return torch.cat(losses), torch.cat(choices) if choices else None

    @staticmethod
    def backward(ctx: Any, to_losses: Tensor, unused: None) -> tuple[Tensor | None, ...]:
        scoring, gradients, ctx.gradients = ctx.scoring, ctx.gradients, None
        if gradients is None:
            parts = scoring.slices_from(ctx.saved_tensors)
            gradients = [Gradients(part, scoring.sums) for part in parts]
            for rows, log_sum in reversed(list(zip(scoring.chunks(len(ctx.labels)), ctx.log_sums, strict=True))):
                ctx.kept = ctx.kept or [Logits(scoring, part, rows, ctx.labels) for part in parts]
                _add_chunk(gradients, ctx.kept, rows, log_sum, to_losses)
                ctx.kept = None
        by_kind = zip(*(own.result() for own in gradients), strict=True)
        return None, None, *(grad for grads in by_kind for grad in grads)
