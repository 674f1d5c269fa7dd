"""The MLPs of a block, with fewer passes over memory than megatron-core's."""

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core.transformer.mlp import MLP
from torch import Tensor

from .fusion import Fusion


class GatedMLP(MLP):
    """The language model's MLP."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.swiglu = SwiGLU()

    def forward(self, hidden_states: Tensor, **unused: Any) -> Any:
        return self.linear_fc2(self.swiglu(self.linear_fc1(hidden_states)[0]))


class BiasedMLP(MLP):
    """An encoder's MLP."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.bias_activation = BiasActivation()

    def forward(self, hidden_states: Tensor, **unused: Any) -> Any:
        inner, bias = self.linear_fc1(hidden_states)
        return self.linear_fc2(self.bias_activation(inner, bias, self.activation_func))


class BiasActivation(Fusion):
    @staticmethod
    def formula(x: Tensor, bias: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        return activation(x + bias)

    def eager(self, x: Tensor, bias: Tensor, activation: Callable[[Tensor], Tensor]) -> Tensor:
        return activation(x + bias if torch.is_grad_enabled() and x.requires_grad else x.add_(bias))


class SwiGLU(Fusion):
    """Takes the gate and the up projection side by side, and for experts each row's routing weight."""

    @staticmethod
    def formula(both: Tensor, weights: Tensor | None = None) -> Tensor:
        gate, up = both.chunk(2, dim=-1)
        rows = F.silu(gate) * up
        return rows if weights is None else (rows * weights).to(rows.dtype)

    def eager(self, both: Tensor, weights: Tensor | None = None) -> Tensor:
        return _SwiGLU.apply(both, weights)


class _SwiGLU(torch.autograd.Function):
    """Keeps only its inputs, and writes both halves of the gradient straight into one tensor."""

    @staticmethod
    def forward(ctx: Any, both: Tensor, weights: Tensor | None) -> Tensor:
        ctx.save_for_backward(both, weights)
        gate, up = both.chunk(2, dim=-1)
        rows = F.silu(gate).mul_(up)
        return rows if weights is None else rows.mul_(weights)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, Tensor | None]:
        both, weights = ctx.saved_tensors
        gate, up = both.chunk(2, dim=-1)
        result, to_weights = torch.empty_like(both), None
        to_gate, to_up = result.chunk(2, dim=-1)
        torch.ops.aten.silu_backward.grad_input(torch.mul(grad, up, out=to_gate), gate, grad_input=to_gate)
        torch.ops.aten.silu.out(gate, out=to_up).mul_(grad)
        if weights is not None:
            to_weights = (to_up * up).sum(-1, keepdim=True, dtype=weights.dtype)
            result.mul_(weights)
        return result, to_weights
