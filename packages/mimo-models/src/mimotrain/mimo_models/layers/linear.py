"""megatron-core's tensor-parallel layers, with their weight gradients added straight into the fp32 buffer."""

from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import (
    ColumnParallelLinear,
    RowParallelLinear,
    VocabParallelEmbedding,
    reduce_from_tensor_model_parallel_region,
)
from torch import Tensor

from .main_grad import add_product, already_added, exact_adder_of, main_grad_of


class _Accumulating:
    def _forward_impl(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        allreduce_dgrad: bool,
        sequence_parallel: bool,
        tp_group: dist.ProcessGroup | None,
        **unused: Any,
    ) -> Any:
        return _Linear.apply(input, weight, bias, tp_group, allreduce_dgrad, sequence_parallel)


class ColumnLinear(_Accumulating, ColumnParallelLinear):
    """A linear layer whose outputs are split over the tensor-parallel ranks."""


class RowLinear(_Accumulating, RowParallelLinear):
    """A linear layer whose inputs are split over the tensor-parallel ranks."""


class _Linear(torch.autograd.Function):
    """In the backward pass, each tensor-parallel exchange runs beside a product that does not need it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, tp: Any, allreduce: bool, sequence_parallel: bool
    ) -> Tensor:
        ctx.tp, ctx.allreduce, ctx.sequence_parallel = tp, allreduce, sequence_parallel
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        if sequence_parallel:
            x, gathering = _gather(x, tp)
            gathering.wait()
        return F.linear(x, weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        grad, gathering, reducing = grad.contiguous(), None, None
        rows = grad.view(-1, grad.size(-1))
        to_x = to_weight = None
        if x is not None and ctx.sequence_parallel:
            x, gathering = _gather(x, ctx.tp)
        if ctx.needs_input_grad[0]:
            to_x = whole = grad @ weight
            if ctx.sequence_parallel:
                to_x = whole.new_empty(len(whole) // ctx.tp.size(), *whole.shape[1:])
                reducing = dist.reduce_scatter_tensor(to_x, whole, group=ctx.tp, async_op=True)
            elif ctx.allreduce:
                reducing = dist.all_reduce(to_x, group=ctx.tp, async_op=True)
        if gathering:
            gathering.wait()
        if x is not None:
            x = x.reshape(-1, x.size(-1))
            if (main_grad := main_grad_of(weight)) is None:
                to_weight = rows.T @ x
            else:
                add_product(main_grad, rows.T, x)
                to_weight = already_added(weight)
        to_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        if reducing:
            reducing.wait()
        return to_x, to_weight, to_bias, None, None, None


def _gather(part: Tensor, tp: dist.ProcessGroup) -> tuple[Tensor, Any]:
    whole = part.new_empty(len(part) * tp.size(), *part.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, part.contiguous(), group=tp, async_op=True)


class Embedding(VocabParallelEmbedding):
    """An embedding whose backward pass touches only the rows of the micro-batch's tokens."""

    def forward(self, tokens: Tensor) -> Any:
        if self.tp_group.size() == 1:
            return _Lookup.apply(tokens, self.weight)
        local = tokens - self.vocab_start_index
        held = local.clamp(0, len(self.weight) - 1)
        rows = _Lookup.apply(held, self.weight).masked_fill((held != local).unsqueeze(-1), 0)
        return reduce_from_tensor_model_parallel_region(rows, group=self.tp_group)


class _Lookup(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor) -> Tensor:
        ctx.save_for_backward(tokens, weight)
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor]:
        tokens, weight = ctx.saved_tensors
        if add_exactly := exact_adder_of(weight):
            # Apart from a tied output layer's gradient, as it would be on another pipeline stage.
            add_exactly(_at_first_uses(tokens.flatten(), grad.flatten(0, -2), len(weight)), tokens.flatten())
            return None, already_added(weight)
        if (main_grad := main_grad_of(weight)) is None:
            return None, torch.ops.aten.embedding_dense_backward(grad, tokens, len(weight), -1, False)
        main_grad.index_add_(0, tokens.flatten(), grad.flatten(0, -2).to(main_grad.dtype))
        return None, already_added(weight)


def _at_first_uses(tokens: Tensor, grad: Tensor, vocabulary: int) -> Tensor:
    """Adds up each token's rows of `grad` in the first of them, and leaves zeros in the others."""
    places = torch.arange(len(tokens), device=tokens.device)
    first = places.new_full((vocabulary,), len(tokens)).scatter_reduce_(0, tokens, places, "amin")
    return torch.zeros_like(grad, dtype=torch.float32).index_add_(0, first[tokens], grad.float())
