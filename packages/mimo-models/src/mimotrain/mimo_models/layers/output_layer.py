"""The output layer, whose vocabulary is split into slices."""

from dataclasses import replace

import torch
from megatron.core.tensor_parallel import ColumnParallelLinear
from torch import Tensor

from .cross_entropy import LinearCrossEntropy, LogSumExp, Scoring, Targets, ToSoftmax
from .divergence import DivergenceFormulas, LinearDivergence, Teaching
from .limits import LOGITS_AT_ONCE
from .linear import ColumnLinear
from .tiling.exchanges import aligned
from .tiling.tiles import Tiled, Tiles, tensors_of
from .token_rows import TokenRows


class OutputLayer(ColumnLinear):
    """Gives logits, as megatron-core's layer does, or else losses without ever holding all of the logits."""

    @classmethod
    def take_over(cls, layer: ColumnParallelLinear, vocab_size: int) -> None:
        """Turns the layer that `HybridModel` has built, with no say in its class, into one of these."""
        layer.__class__ = cls
        # Targets are picked from the gathered row, so the layer itself has nothing left to gather.
        layer.sequence_parallel, layer.allreduce_dgrad = False, layer.tp_group.size() > 1
        layer.vocab_size, layer.log_sum_exp, layer.to_softmax = vocab_size, LogSumExp(), ToSoftmax()
        layer.divergence = DivergenceFormulas()

    def forward(  # type: ignore[override]
        self,
        hidden: Tiled,
        weight: Tensor | None = None,
        targets: Targets | None = None,
        token_rows: TokenRows | None = None,
        runtime_gather_output: bool | None = None,
        teaching: Teaching | None = None,
    ) -> tuple[Tiled, object]:
        """With `targets`, returns the loss and the likeliest token of each row of `hidden`, [rows, width].

        `weight` is the embedding, where the layer shares it. `token_rows` replace some of its rows in the loss.
        With `teaching`, the loss is that of `LinearDivergence`.
        """
        if targets is None:
            return super().forward(hidden, weight, runtime_gather_output)
        # Compiled, there are no fp32 temporaries, and each chunk costs a pass over the weight's whole gradient.
        logits = LOGITS_AT_ONCE * (4 if self.log_sum_exp.compiled else 1)
        # Fixed tiles need the chunks of a rank that has every slice.
        held = self.output_size if isinstance(hidden, Tiles) else self.output_size_per_partition
        most_rows = max(1, logits // held)
        weight = self.weight if weight is None else weight
        losses, choices, start = [], [], 0
        for block in tensors_of(hidden):
            rows = slice(start, start := start + len(block))
            taught = teaching.within(rows) if teaching else None
            loss, choice = self._losses(block, weight, targets.within(rows), token_rows, most_rows, taught)
            losses.append(loss)
            choices.append(choice)
        return torch.cat(losses), torch.cat(choices) if targets.choose else None

    def _losses(
        self,
        hidden: Tensor,
        weight: Tensor,
        targets: Targets,
        token_rows: TokenRows | None,
        most_rows: int,
        teaching: Teaching | None,
    ) -> tuple[Tensor, Tensor]:
        tiling = self.config.tiling
        size, places = self.output_size // tiling.slices.size, range(len(tiling.slices.own))
        own = token_rows.by_slice(size, tiling) if token_rows else []
        scoring = Scoring(
            tiling.slices,
            self.vocab_size,
            most_rows,
            [rows.places for rows in own],
            self.log_sum_exp,
            self.to_softmax,
            self.config.numerics.weight_gradients,
        )
        weights = [tiling.part(weight, 0, place) for place in places]
        values = [aligned(rows.values) for rows in own] if own else [None] * len(places)
        targets = targets if torch.is_grad_enabled() else replace(targets, weights=None)
        tensors = *tiling.copies(hidden), *weights, *values
        if teaching:
            return LinearDivergence.apply(scoring, targets, self.divergence, teaching, *tensors)
        return LinearCrossEntropy.apply(scoring, targets, *tensors)
