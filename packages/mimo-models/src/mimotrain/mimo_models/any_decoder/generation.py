"""Continues prompts with one of transformers' decoders, on its own cache if a probe shows that to be right."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, groupby
from typing import Any, Literal

import torch
from torch import Tensor

from ..modules.generation import Prompt
from .anatomy import Decoder, undisturbed
from .attention import attend_by_sample
from .passes import Passes, Row
from .twin import LENGTHS, Trial, agrees, holds

type Caching = Literal["together", "each", "none"]
"""One cache for all prompts, padded on the left; one for each; or none, so that every token costs its whole sample."""

_CACHE_KEYS = ("cache", "past_key_values", "cache_params", "state")
"""What models call it, and what versions of transformers do."""


class _Batch:
    """Prompts that go through the model together."""

    def __init__(self, passes: Passes, prompts: Sequence[Prompt], caching: Caching) -> None:
        self._passes, self._prompts, self._caching = passes, prompts, caching
        self._cache: dict[str, Any] = {}

    def start(self) -> Tensor:
        lengths = [prompt.tokens.size(1) for prompt in self._prompts]
        ends = torch.tensor([*accumulate(lengths)])
        media = [
            (places + int(end) - length, features)
            for prompt, end, length in zip(self._prompts, ends, lengths, strict=True)
            for places, features in prompt.media
        ]
        tokens = torch.cat([prompt.tokens[0] for prompt in self._prompts])
        row = Row(tokens, lengths, torch.zeros(len(tokens), dtype=torch.bool).index_fill_(0, ends - 1, True))
        before_end = torch.arange(max(lengths), 0, -1)
        mask = before_end <= torch.tensor(lengths)[:, None]
        self._mask = mask.to(tokens)
        row = row.with_media(media, self._passes.decoder.embedding.embedding_dim)
        return self._logits(row, (ends[:, None] - before_end).where(mask, -1))

    def keep(self, rows: Sequence[int]) -> None:
        if len(rows) < len(self._mask):
            index = torch.tensor(rows, device=self._mask.device)
            self._mask = self._mask[index]
            for cache in self._cache.values():
                cache.reorder_cache(index)

    def step(self, tokens: Sequence[int]) -> Tensor:
        new = self._mask.new_tensor(tokens)
        if self._caching == "none":
            self._prompts = [each._replace(tokens=torch.cat([each.tokens, new[None]], 1)) for each in self._prompts]
            return self.start()
        self._mask = torch.nn.functional.pad(self._mask, (0, 1), value=1)
        row = Row(new, [1] * len(new), torch.ones(len(new), dtype=torch.bool))
        return self._logits(row, torch.arange(len(new))[:, None])

    @torch.no_grad()
    def _logits(self, row: Row, index: Tensor) -> Tensor:
        arguments = {"attention_mask": None, "use_cache": self._caching != "none", **self._cache}
        if self._caching == "together":
            positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -index.size(1) :]
            arguments |= {"attention_mask": self._mask, "position_ids": positions}
        logits, _, output = self._passes.batch(row, index, **arguments)
        if self._caching != "none":
            self._cache = next({key: output[key]} for key in _CACHE_KEYS if key in output)
        return logits.float()


class TransformersGeneration:
    """Has the members of `Generation`."""

    def __init__(self, passes: Passes, caching: Caching) -> None:
        self._passes, self._caching = passes, caching
        self._batches: list[_Batch] = []
        """For each sample that goes on."""
        passes.decoder.model.eval()

    def start(self, prompts: Sequence[Prompt]) -> Tensor:
        if self._caching == "together":
            self._batches = [_Batch(self._passes, prompts, self._caching)] * len(prompts)
        else:
            self._batches = [_Batch(self._passes, [prompt], self._caching) for prompt in prompts]
        return torch.cat([batch.start() for batch in dict.fromkeys(self._batches)])

    def keep(self, rows: Sequence[int]) -> None:
        if self._caching == "together":
            self._batches[0].keep(rows)
        self._batches = [self._batches[row] for row in rows]

    def step(self, tokens: Sequence[int]) -> Tensor:
        groups = groupby(zip(self._batches, tokens, strict=True), key=lambda pair: pair[0])
        return torch.cat([batch.step([token for _, token in own]) for batch, own in groups])

    def close(self) -> None:
        self._batches = []


def probe_caching(twin: Decoder, passes: Passes, device: torch.device) -> Caching:
    """Returns the fastest way that gives a twin of the model in `passes` the logits of whole samples."""
    with undisturbed():
        trial = Trial.of(twin, device)
        if passes.packs:
            attend_by_sample(twin.model)
        # Other models may go by a token's place in the padded batch, which can lie beyond their last position.
        ways: list[Caching] = ["together", "each"] if passes.packs else ["each"]
        return next((way for way in ways if holds(_continues, trial, replace(passes, decoder=twin), way)), "none")


def _continues(trial: Trial, passes: Passes, caching: Caching) -> bool:
    samples, expected = trial.row.tokens.split_with_sizes(LENGTHS), trial.expected.split_with_sizes(LENGTHS)
    generation, kept = TransformersGeneration(passes, caching), (0, 2)
    found = [generation.start([Prompt(tokens[None, :-2]) for tokens in samples])]
    found.append(generation.step([int(tokens[-2]) for tokens in samples]))
    generation.keep(kept)
    found.append(generation.step([int(samples[row][-1]) for row in kept]))
    right = [logits[at] for at in (-3, -2) for logits in expected] + [expected[row][-1] for row in kept]
    return agrees(torch.cat(found), torch.stack(right))
