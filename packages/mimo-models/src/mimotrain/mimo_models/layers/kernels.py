"""Which kernels a model runs on."""

import contextlib
import functools
import inspect
import os
import shutil
import sysconfig
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from megatron.core.extensions import transformer_engine as te
from megatron.core.transformer.mlp import MLPSubmodules
from torch import Tensor

from .linear import ColumnLinear, RowLinear

_PROBE_LENGTH = 256
"""Long enough for torch to pick the kernel that real samples get."""


@dataclass(frozen=True)
class Kernels:
    """The choice of kernels for a model's layers."""

    transformer_engine: bool = False
    """Whether a dense language model takes Transformer Engine's linear layers."""
    compile: bool = False
    """Whether torch.compile fuses the elementwise work of every module, and of the loss."""

    @staticmethod
    def has_transformer_engine(device: torch.device) -> bool:
        return device.type == "cuda" and bool(te.HAVE_TE)

    @staticmethod
    def compiles_by_default(device: torch.device) -> bool:
        """Tells whether this is a GPU that Triton supports, with the C compiler and headers that it needs."""
        from torch.utils._triton import has_triton

        compiler = os.environ.get("CC") or shutil.which("gcc") or shutil.which("clang")
        headers = Path(sysconfig.get_path("include"), "Python.h").exists()
        return device.type == "cuda" and bool(compiler) and headers and has_triton()

    @property
    def linears(self) -> MLPSubmodules:
        """The column-parallel layer as `linear_fc1`, and the row-parallel one as `linear_fc2`."""
        if self.transformer_engine:
            return MLPSubmodules(linear_fc1=te.TEColumnParallelLinear, linear_fc2=te.TERowParallelLinear)
        return MLPSubmodules(linear_fc1=ColumnLinear, linear_fc2=RowLinear)

    def describe(self, device: torch.device, dtype: torch.dtype, head_size: int) -> str:
        layers = f"{'Transformer Engine' if self.transformer_engine else 'torch'} layers{', compiled' * self.compile}"
        return f"{layers}; {'varlen' if varlen_attention(device, dtype, head_size) else 'fused'} attention"


@contextlib.contextmanager
def without_cudnn() -> Iterator[None]:
    """Keeps attention off cuDNN, which builds a graph, for tens of milliseconds, for every shape that it meets."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


@functools.cache
def varlen_attention(device: torch.device, dtype: torch.dtype, head_size: int) -> Any:
    """Returns torch's flash attention for a whole packed row, if it runs here and gives the plain kernel's result."""
    return probed_varlen(device, dtype, head_size) if device.type == "cuda" and dtype == torch.bfloat16 else None


@without_cudnn()
def probed_varlen(device: torch.device, dtype: torch.dtype, head_size: int) -> Any:
    from torch.nn.attention import varlen

    # Older versions take grouped queries without being told.
    grouped = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}
    causal: Any = functools.partial(varlen.varlen_attn, window_size=(-1, 0), **grouped)  # type: ignore[arg-type]
    size, heads = _PROBE_LENGTH, [4, 2, 2]
    # Drawn on the host from a generator of its own, so that dropout does not notice.
    row = torch.randn(2 * size, sum(heads), head_size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    bounds = torch.tensor([0, size, 2 * size], dtype=torch.int32, device=device)

    def packed(query: Tensor, key: Tensor, value: Tensor) -> Any:
        return causal(query, key, value, bounds, bounds, size, size)

    def plain(*parts: Tensor) -> Tensor:
        query, key, value = (x.unflatten(0, (2, size)).transpose(1, 2) for x in parts)
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=True)
        return output.transpose(1, 2).flatten(0, 1)

    try:
        found, expected = (_output_and_gradients(attend, row.split(heads, dim=1)) for attend in (packed, plain))
    except RuntimeError:  # Old GPUs lack it, as do some head sizes.
        return None
    return causal if (found - expected).norm() < 0.02 * expected.norm() else None


@torch.enable_grad()
def _output_and_gradients(attend: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Tensor:
    leaves = [x.contiguous().requires_grad_() for x in inputs]
    output = attend(*leaves)
    return torch.cat([output.detach(), *torch.autograd.grad(output, leaves, leaves[0].detach())], dim=1).float()
