"""Which kernels a model runs on."""

import functools
from dataclasses import dataclass
from typing import Any

import torch
from megatron.core.extensions import transformer_engine as te
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear
from megatron.core.transformer.mlp import MLPSubmodules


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
        return f"{layers}; {'varlen flash' if varlen_attention(device, dtype, head_size) else 'fused'} attention"


@functools.cache
def varlen_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> Any:
    """torch's flash kernel for a whole packed row, if it runs here and gives the plain kernel's result."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    try:
        from torch.nn.attention.varlen import varlen_attn

        causal = functools.partial(varlen_attn, window_size=(-1, 0))
        row = torch.arange(8 * head_size, device=device).sin().view(8, 1, head_size).to(dtype)
        bounds = torch.tensor([0, 4, 8], dtype=torch.int32, device=device)
        batch = row.view(2, 1, 4, head_size)
        expected = torch.nn.functional.scaled_dot_product_attention(batch, batch, batch, is_causal=True)
        found: Any = causal(row, row, row, bounds, bounds, 4, 4)
        return causal if torch.allclose(found, expected.reshape_as(row), atol=2e-2) else None
    except (ImportError, RuntimeError, TypeError):  # Its arguments change between versions, and old GPUs lack it.
        return None
