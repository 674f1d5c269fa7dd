"""The output layer and the loss, over a vocabulary that is split between tensor-parallel ranks."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import ColumnParallelLinear, vocab_parallel_cross_entropy
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .description import LOGITS_AT_ONCE


class OutputLayer(ColumnParallelLinear):
    def forward(self, hidden: Tensor, score: Callable[..., Any] | None = None, **kwargs: Any) -> Any:
        """With `score`, returns `score(logits, rows)` for each chunk of rows.

        The chunks share one call, because FSDP gathers the weight for every call, and ranks differ in their chunks.
        """
        project = partial(super().forward, **kwargs)
        if score is None:
            return project(hidden)

        def scored(part: Tensor, start: int) -> Any:
            return score(project(part)[0], slice(start, start + len(part)))

        size = max(1, LOGITS_AT_ONCE // self.output_size_per_partition)
        *earlier, last = hidden.split(size)
        # The backward pass starts with the last chunk, so that one's logits can stay. The others are computed again.
        again = partial(checkpoint, scored, use_reentrant=False, preserve_rng_state=False)
        return [*(again(part, n * size) for n, part in enumerate(earlier)), scored(last, len(earlier) * size)]


@dataclass(frozen=True)
class Head:
    layer: OutputLayer
    weight: Tensor | None
    """The embedding, where the layer shares it."""
    vocab_size: int
    """Without padding."""
    tp: dist.ProcessGroup

    def logits(self, hidden: Tensor) -> Tensor:
        logits, _ = self.layer(hidden, weight=self.weight, runtime_gather_output=True)
        return logits[:, : self.vocab_size].float()

    def losses(self, hidden: Tensor, labels: Tensor, choose: bool) -> tuple[Tensor, Tensor | None]:
        """The cross-entropy of each row of `hidden` and, if `choose`, its likeliest token."""

        def score(logits: Tensor, rows: slice) -> tuple[Tensor, Tensor | None]:
            first = self.tp.rank() * logits.size(1)
            # Padding gets no probability, and so no gradient; autograd need not know.
            logits.data[:, max(0, self.vocab_size - first) :] = -torch.inf
            choices = self._likeliest(logits.detach(), first) if choose else None
            return vocab_parallel_cross_entropy(logits, labels[rows], tp_group=self.tp), choices

        losses, choices = zip(*self.layer(hidden, score, weight=self.weight), strict=True)
        return torch.cat(losses), torch.cat(choices) if choose else None

    def _likeliest(self, logits: Tensor, first: int) -> Tensor:
        mine, tokens = logits.max(dim=1)
        best = mine.clone()
        dist.all_reduce(best, dist.ReduceOp.MAX, self.tp)
        # A tie goes to the lowest token, as it does on one rank.
        tokens = torch.where(mine == best, tokens + first, self.vocab_size)
        dist.all_reduce(tokens, dist.ReduceOp.MIN, self.tp)
        return tokens
