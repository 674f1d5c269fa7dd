"""Continues several prompts at once, on a language model that is not split."""

import contextlib
from collections.abc import Generator, Sequence
from itertools import accumulate
from typing import TYPE_CHECKING, NamedTuple

import torch
from torch import Tensor

from ..layers.tiling.tiles import each

if TYPE_CHECKING:
    from .language import LanguageModel

type Media = Sequence[tuple[Tensor, Tensor]]


class Prompt(NamedTuple):
    """One sample, in the form that the model's `forward` takes."""

    tokens: Tensor
    """[1, T]"""
    media: Media = ()
    position_ids: Tensor | None = None
    """They are needed if they are not the tokens' indices. Later tokens count on from the highest."""
    bidirectional: Sequence[int] = ()
    """The places of the placeholders of the model's `bidirectional_media`."""

    @property
    def positions(self) -> Tensor:
        if self.position_ids is None:
            return torch.arange(self.tokens.size(1), device=self.tokens.device)[None]
        return self.position_ids


class Generation:
    """Has the model's mixers keep each sample's past, so that a further token costs one token. Close it when done.

    Every pass is a packed row without padding: first of the prompts, and then of one token for each sample.
    """

    def __init__(self, model: "LanguageModel") -> None:
        self._model = model.eval()
        self._mixers = [layer.self_attention for layer in model.decoder.layers[::2]]

    def start(self, prompts: Sequence[Prompt]) -> Tensor:
        """Returns the logits of the token after each prompt, [prompts, vocabulary]."""
        for mixer in self._mixers:
            mixer.past = ()
        bounds = list(accumulate((prompt.tokens.size(1) for prompt in prompts), initial=0))
        media = [
            (places + start, features)
            for prompt, start in zip(prompts, bounds, strict=False)
            for places, features in prompt.media
        ]
        positions = [prompt.positions for prompt in prompts]
        self._last_positions = torch.stack([own.max() for own in positions])
        if any(own.dim() == 3 for own in positions):  # Under M-RoPE, plain text has the same position on all axes.
            positions = [own.expand(3, 1, -1) for own in positions]
        tokens = torch.cat([prompt.tokens for prompt in prompts], dim=1)
        ahead = [start + at for prompt, start in zip(prompts, bounds, strict=False) for at in prompt.bidirectional]
        row = tokens, torch.cat(positions, dim=-1), torch.tensor(bounds)
        return self._model.last_logits(*row, media, torch.tensor(ahead))

    def keep(self, rows: Sequence[int]) -> None:
        """Goes on with the samples at these rows of the last logits, and frees the past of the others."""
        index = torch.tensor(rows, device=self._last_positions.device)
        self._last_positions = self._last_positions[index]
        for mixer in self._mixers:
            mixer.past = tuple(each(torch.index_select, part, 0, index) for part in mixer.past)

    def step(self, tokens: Sequence[int]) -> Tensor:
        """Appends a token to each sample, and returns the logits of the next, [samples, vocabulary]."""
        self._last_positions += 1
        row = torch.tensor([tokens], device=self._last_positions.device)
        return self._model.last_logits(row, self._last_positions[None], torch.arange(len(tokens) + 1))

    def close(self) -> None:
        for mixer in self._mixers:
            mixer.past = None


def generate(
    model: "LanguageModel", tokens: Tensor, media: Media = (), position_ids: Tensor | None = None
) -> Generator[int, None, None]:
    """Yields what `next_token` would give, again and again, at the cost of one token each. Close it when done."""
    with contextlib.closing(Generation(model)) as generation:
        logits = generation.start([Prompt(tokens, media, position_ids)])
        while True:
            yield (token := int(logits.argmax()))
            logits = generation.step([token])


def next_token(model: "LanguageModel", tokens: Tensor, media: Media = (), position_ids: Tensor | None = None) -> int:
    """Returns the likeliest token after one sample's `tokens`, [1, T]. `position_ids` may be its prompt's alone."""
    positions, length = Prompt(tokens, media, position_ids).positions, tokens.size(1)
    later = torch.arange(length - positions.size(-1), device=tokens.device) + positions.max() + 1
    positions = torch.cat([positions, later.expand(*positions.shape[:-1], -1)], dim=-1)
    return int(model.eval().last_logits(tokens, positions, torch.tensor([0, length]), media).argmax())
