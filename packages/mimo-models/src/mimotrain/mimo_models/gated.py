"""The gated MLP's activation, with fewer passes over memory than megatron-core's plain or compiled forms."""

from typing import Any

import torch
from megatron.core.transformer.mlp import MLP
from torch import Tensor


class GatedMLP(MLP):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.gate = Gate()

    def forward(self, hidden_states: Tensor, **unused: Any) -> Any:
        return self.linear_fc2(self.gate(self.linear_fc1(hidden_states)[0]))


class Gate(torch.nn.Module):
    def forward(self, both: Tensor) -> Any:
        if torch.compiler.is_compiling():
            gate, up = both.chunk(2, dim=-1)
            return torch.nn.functional.silu(gate) * up
        return _SwiGLU.apply(both)


class _SwiGLU(torch.autograd.Function):
    """Keeps only its input, and writes both halves of the gradient straight into one tensor."""

    @staticmethod
    def forward(ctx: Any, both: Tensor) -> Tensor:
        ctx.save_for_backward(both)
        gate, up = both.chunk(2, dim=-1)
        return torch.nn.functional.silu(gate).mul_(up)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        (both,) = ctx.saved_tensors
        gate, up = both.chunk(2, dim=-1)
        result = torch.empty_like(both)
        to_gate, to_up = result.chunk(2, dim=-1)
        torch.ops.aten.silu_backward.grad_input(torch.mul(grad, up, out=to_gate), gate, grad_input=to_gate)
        torch.ops.aten.silu.out(gate, out=to_up).mul_(grad)
        return result
