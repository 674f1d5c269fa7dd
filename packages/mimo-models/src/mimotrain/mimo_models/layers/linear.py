"""megatron-core's tensor-parallel layers, with their products and weight gradients left to the numerics."""

from typing import TYPE_CHECKING, Any, NamedTuple

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear, VocabParallelEmbedding
from torch import Tensor

from .main_grad import WeightGradients, add_product, already_added
from .norms import mark_sequence_parallel
from .tiling.tiles import Tiled, Tiles, each

if TYPE_CHECKING:
    from .numerics import LayerConfig


class Exchange(NamedTuple):
    """What crosses between the tensor-parallel ranks within a product."""

    tp: dist.ProcessGroup
    allreduce: bool
    """The input is the same on all ranks, so its gradient is summed over them."""
    sequence_parallel: bool
    """Each rank has some of the input's tokens, and gets the summed gradient of those."""


class _Linear:
    config: "LayerConfig"

    def _forward_impl(
        self,
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        allreduce_dgrad: bool,
        sequence_parallel: bool,
        tp_group: dist.ProcessGroup,
        **unused: object,
    ) -> Tensor:
        return self.config.numerics.linear(input, weight, bias, Exchange(tp_group, allreduce_dgrad, sequence_parallel))


class ColumnLinear(_Linear, ColumnParallelLinear):
    """A linear layer whose outputs are split over the tensor-parallel ranks."""

    def forward(
        self, x: Tiled, weight: Tensor | None = None, runtime_gather_output: bool | None = None
    ) -> tuple[Tiled, object]:
        """Returns the product, and under `skip_bias_add` any bias, as an argument for `each`."""
        if not isinstance(x, Tiles):
            return super().forward(x, weight, runtime_gather_output)
        output: Any = x.tiling.linear(x, self.weight if weight is None else weight)
        bias = None if self.bias is None else x.tiling.sliced(self.bias)
        if bias and not self.skip_bias_add:
            output, bias = each(torch.add, output, bias), None
        return x.tiling.side_by_side(output) if self.gather_output or runtime_gather_output else output, bias


class RowLinear(_Linear, RowParallelLinear):
    """A linear layer whose inputs are split over the tensor-parallel ranks."""

    def forward(self, x: Tiled) -> tuple[Tiled, Tensor | None]:
        if not isinstance(x, Tiles):
            return super().forward(x)
        output = x.tiling.linear(x, self.weight)
        if self.bias is None or self.skip_bias_add:
            return output, self.bias
        return each(torch.add, output, self.bias), None


class WholeLinear(torch.nn.Module):
    """A linear layer that is too narrow to split. Each tensor-parallel rank applies it to the tokens that it has."""

    def __init__(self, inputs: int, outputs: int, config: "LayerConfig", tp: dist.ProcessGroup) -> None:
        super().__init__()
        self._numerics, self._exchange = config.numerics, Exchange(tp, allreduce=False, sequence_parallel=False)
        self.weight = torch.nn.Parameter(torch.empty(outputs, inputs, dtype=config.params_dtype))
        mark_sequence_parallel(self.weight, config.sequence_parallel)

    def forward(self, x: Tiled) -> tuple[Tiled, None]:
        if isinstance(x, Tiles):
            return each(F.linear, x, self.weight), None
        return self._numerics.linear(x, self.weight, None, self._exchange), None


class LinearProduct(torch.autograd.Function):
    """In the backward pass, each tensor-parallel exchange runs beside a product that does not need it."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, exchange: Exchange, sums: WeightGradients
    ) -> Tensor:
        (ctx.tp, ctx.allreduce, ctx.sequence_parallel), ctx.sums = exchange, sums
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        if exchange.sequence_parallel:
            x, _ = _gather(x, exchange.tp, wait=True)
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
            if (buffer := ctx.sums.buffer_of(weight)) is None:
                to_weight = rows.T @ x
            else:
                add_product(buffer, rows.T, x)
                to_weight = already_added(weight)
        to_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        if reducing:
            reducing.wait()
        return to_x, to_weight, to_bias, None, None


def _gather(part: Tensor, tp: dist.ProcessGroup, wait: bool = False) -> tuple[Tensor, dist.Work | None]:
    whole = part.new_empty(len(part) * tp.size(), *part.shape[1:])
    return whole, dist.all_gather_into_tensor(whole, part.contiguous(), group=tp, async_op=not wait)


class Embedding(VocabParallelEmbedding):
    """An embedding whose backward pass touches only the rows of the micro-batch's tokens."""

    config: "LayerConfig"

    def forward(self, tokens: Tensor) -> Tensor:
        sums = self.config.numerics.weight_gradients
        if self.tp_group.size() == 1:
            return Lookup.apply(tokens, self.weight, sums)
        local = tokens - self.vocab_start_index
        held = local.clamp(0, len(self.weight) - 1)
        rows = Lookup.apply(held, self.weight, sums).masked_fill((held != local).unsqueeze(-1), 0)
        return self.config.tiling.merged(rows, self.tp_group)


class Lookup(torch.autograd.Function):
    """Takes rows of a weight, and hands their gradients to the step's sums."""

    @staticmethod
    def forward(ctx: Any, tokens: Tensor, weight: Tensor, sums: WeightGradients) -> Tensor:
        ctx.sums = sums
        ctx.save_for_backward(tokens, weight)
        return F.embedding(tokens, weight)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[None, Tensor, None]:
        tokens, weight = ctx.saved_tensors
        if ctx.sums.add_rows(weight, tokens.flatten(), grad.flatten(0, -2)):
            return None, already_added(weight), None
        return None, torch.ops.aten.embedding_dense_backward(grad, tokens, len(weight), -1, False), None
