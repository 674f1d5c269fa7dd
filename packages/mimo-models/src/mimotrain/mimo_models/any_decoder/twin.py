"""A decoder's twin with random weights, and the samples that probes give it."""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from .anatomy import Decoder
from .passes import Passes, Row

LENGTHS = (7, 13, 11)
"""Their sum is a prime, which no size of a model is likely to be."""
_WATCHED = slice(7, 12)
"""The start of the second sample."""
_TOLERANCE = 1e-4
_NO_GRADIENT = 1e-7
"""As a share of the largest. Where a mask or a batch keeps tokens apart, it is exactly zero."""
_GAIN = 0.3
"""Of the norms. At 1, a deep model whose attention is not scaled would magnify rounding errors beyond the tolerance."""
_PERIOD, _ALIGNMENT = 262_147, 64


def agrees(found: Tensor, expected: Tensor, tolerance: float = _TOLERANCE) -> bool:
    return found.shape == expected.shape and bool((found - expected).norm() <= tolerance * expected.norm())


def holds[**P](check: Callable[P, bool], *args: P.args, **kwargs: P.kwargs) -> bool:
    """Runs a check of a shortcut. A model that fails on it, in any way, does not allow it."""
    try:
        return check(*args, **kwargs)
    except Exception:
        return False


def _randomize(twin: Decoder, device: torch.device) -> None:
    """Matrices of one shape overlap in memory, so that the twin takes about as much as its tables and one block."""
    noise, offsets = torch.randn(_PERIOD).to(device), {name: _ALIGNMENT * n for n, name in enumerate(twin.keys)}

    @functools.cache
    def pool(shape: torch.Size) -> Tensor:
        return (noise * shape[-1] ** -0.5).repeat(math.ceil((shape.numel() + _ALIGNMENT * len(offsets)) / _PERIOD))

    def values(name: str, like: Tensor) -> Tensor:
        if like.dim() < 2:
            return _GAIN * (0.2 * torch.randn(like.shape) + (0 if name.endswith("bias") else 1)).to(device)
        return pool(like.shape)[offsets[name] :][: like.numel()].view(like.shape).data

    twin.materialize(values)
    twin.model.to(device).train()


@dataclass
class Trial:
    """Three samples in a row, and the logits that the twin gives each of them when it is alone."""

    twin: Decoder
    row: Row

    def __post_init__(self) -> None:
        self.expected = self.each_alone()

    @classmethod
    def of(cls, twin: Decoder, device: torch.device) -> Self:
        _randomize(twin, device)
        return cls(twin, _random_row(twin, device))

    def with_other_tokens(self) -> Self:
        return type(self)(self.twin, _random_row(self.twin, self.row.tokens.device))

    @torch.no_grad()
    def alone(self, tokens: Tensor) -> Tensor:
        return self.twin.model(input_ids=tokens[None], use_cache=False, return_dict=True).logits[0]

    def each_alone(self) -> Tensor:
        return torch.cat([self.alone(tokens) for tokens in self.row.tokens.split_with_sizes(LENGTHS)])

    def matches(self, passes: Passes, tolerance: float = _TOLERANCE) -> bool:
        logits, places = passes(self.row)
        return agrees(logits, self.expected[places], tolerance)

    @torch.no_grad()
    def rounding(self, passes: Passes) -> float:
        """Returns how far the logits move, relatively, when the embeddings change in their last bits."""
        exact = self.twin.embedding(self.row.tokens)
        nudged = exact * (1 + torch.finfo(exact.dtype).eps * torch.randn(exact.shape).to(exact.device))
        before, after = (passes(self._with_embeddings(self.row.chosen, each))[0] for each in (exact, nudged))
        return float((after - before).norm() / before.norm())

    def _with_embeddings(self, chosen: Tensor, values: Tensor) -> Row:
        tokens = self.row.tokens
        return Row(tokens, LENGTHS, chosen, torch.ones_like(tokens, dtype=torch.bool), values[:, None])

    def gradient(self, passes: Passes) -> Tensor:
        """Returns that of some logits at the start of the second sample, for each token's embedding."""
        chosen, embedded = torch.zeros_like(self.row.chosen), self.twin.embedding(self.row.tokens).detach()
        chosen[_WATCHED] = True
        logits, _ = passes(self._with_embeddings(chosen, embedded.requires_grad_()))
        return torch.autograd.grad(logits.sin().sum(), embedded)[0]

    def leaks(self, passes: Passes) -> tuple[bool, bool]:
        """Tells whether tokens reach, however weakly, earlier ones of their sample, and those of another sample."""
        reach = self.gradient(passes).norm(dim=1)
        reached, end = reach > _NO_GRADIENT * reach.max(), _WATCHED.start + LENGTHS[1]
        return bool(reached[_WATCHED.stop : end].any()), bool(reached[: _WATCHED.start].any() | reached[end:].any())


def _random_row(twin: Decoder, device: torch.device) -> Row:
    vocab_size = twin.model.config.get_text_config().vocab_size
    tokens = torch.randint(vocab_size, [sum(LENGTHS)])
    # The last sample repeats the second, so that the two would compete for the capacity of the same experts.
    tokens[-LENGTHS[2] :] = tokens[LENGTHS[0] :][: LENGTHS[2]]
    return Row(tokens.to(device), LENGTHS, torch.arange(len(tokens)) % 4 != 1)
