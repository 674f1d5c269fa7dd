"""Which kernels a model runs on."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.extensions import transformer_engine as te
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLPSubmodules
from torch import Tensor

_PROBE_LENGTH = 256
"""Long enough for torch to pick the kernel that real samples get."""


@dataclass(frozen=True)
class Kernels:
    transformer_engine: bool = False
    """For the linear layers of a dense language model. They name their parameters as megatron-core's own do."""
    compile: bool = False
    """Whether torch.compile fuses the language model's norms and activations."""

    @staticmethod
    def has_transformer_engine(device: torch.device) -> bool:
        return device.type == "cuda" and bool(te.HAVE_TE)

    @property
    def linears(self) -> MLPSubmodules:
        """The column-parallel layer as `linear_fc1`, and the row-parallel one as `linear_fc2`."""
        if self.transformer_engine:
            return MLPSubmodules(linear_fc1=te.TEColumnParallelLinear, linear_fc2=te.TERowParallelLinear)
        return MLPSubmodules(linear_fc1=ColumnParallelLinear, linear_fc2=RowParallelLinear)

    def describe(self, device: torch.device, dtype: torch.dtype, head_size: int) -> str:
        layers = f"{'Transformer Engine' if self.transformer_engine else 'torch'} layers{', compiled' * self.compile}"
        return f"{layers}; {'varlen' if varlen_attention(device, dtype, head_size) else 'fused'} attention"


@functools.cache
def varlen_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> Any:
    """torch's kernel for a whole packed row, if it runs here and gives the plain kernel's result."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    try:
        from torch.nn.attention.varlen import varlen_attn

        causal: Any = functools.partial(varlen_attn, window_size=(-1, 0))
        size = _PROBE_LENGTH
        row = torch.arange(2 * size * head_size, device=device).sin().view(2 * size, 1, head_size).to(dtype)
        bounds = torch.tensor([0, size, 2 * size], dtype=torch.int32, device=device)

        def plain(row: Tensor) -> Tensor:
            batch = row.view(2, 1, size, head_size)
            return torch.nn.functional.scaled_dot_product_attention(batch, batch, batch, is_causal=True).reshape_as(row)

        found = _output_and_gradient(lambda row: causal(row, row, row, bounds, bounds, size, size), row)
        return causal if torch.allclose(found, _output_and_gradient(plain, row), rtol=5e-2, atol=0.1) else None
    except (ImportError, RuntimeError, TypeError):  # Its arguments change between versions, and old GPUs lack it.
        return None


@torch.enable_grad()
def _output_and_gradient(attend: Callable[[Tensor], Tensor], row: Tensor) -> Tensor:
    leaf = row.clone().requires_grad_()
    output = attend(leaf)
    return torch.stack([output.detach(), *torch.autograd.grad(output, leaf, row)])
