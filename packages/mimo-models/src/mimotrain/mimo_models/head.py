"""The output layer and the loss, over a vocabulary that is split between tensor-parallel ranks."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
from megatron.core.tensor_parallel import ColumnParallelLinear, vocab_parallel_cross_entropy
from torch import Tensor


@dataclass(frozen=True)
class Head:
    layer: ColumnParallelLinear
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
        logits, _ = self.layer(hidden, weight=self.weight)
        first = self.tp.rank() * logits.size(1)
        # Padding gets no probability, and so no gradient; autograd need not know.
        logits.data[:, max(0, self.vocab_size - first) :] = -torch.inf
        choices = self._likeliest(logits.detach(), first) if choose else None
        return vocab_parallel_cross_entropy(logits, labels, tp_group=self.tp), choices

    def _likeliest(self, logits: Tensor, first: int) -> Tensor:
        mine, tokens = logits.max(dim=1)
        best = mine.clone()
        dist.all_reduce(best, dist.ReduceOp.MAX, self.tp)
        # A tie goes to the lowest token, as it does on one rank.
        tokens = torch.where(mine == best, tokens + first, self.vocab_size)
        dist.all_reduce(tokens, dist.ReduceOp.MIN, self.tp)
        return tokens
