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

from ..settings import LanguageSettings
from ..sublayers.base import Kernel
from .linear import ColumnLinear, RowLinear

type Varlen = Callable[..., Tensor]

_PROBE_LENGTH = 256
"""Long enough for torch to pick the kernel that real samples get."""
_PROBE_WINDOW = 4
"""Narrow enough for one token more or less to show."""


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

    def describe(
        self, device: torch.device, dtype: torch.dtype, head_size: int, language: LanguageSettings | None = None
    ) -> str:
        layers = "Transformer Engine layers" if self.transformer_engine else "torch layers"
        attention = "varlen attention" if varlen_attention(device, dtype, head_size, True) else "fused attention"
        chosen = [kernel.name for kernel in _chosen_kernels(device, dtype, language)] if language else []
        return "; ".join([f"{layers}, compiled" if self.compile else layers, attention, *chosen])

    def warnings(self, device: torch.device, dtype: torch.dtype, language: LanguageSettings) -> list[str]:
        """Returns a line for each slow kernel that the user could do something about."""
        return [kernel.warning for kernel in _chosen_kernels(device, dtype, language) if kernel.warning]


def _chosen_kernels(device: torch.device, dtype: torch.dtype, language: LanguageSettings) -> list[Kernel]:
    kernels = (sublayer.kernel(device, dtype) for sublayer in language.family.sublayers)
    return list(dict.fromkeys(kernel for kernel in kernels if kernel))


@contextlib.contextmanager
def cudnn_attention(allowed: bool) -> Iterator[None]:
    """Lets attention take cuDNN or not. It builds a graph, for tens of milliseconds, for every shape that it meets."""
    enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(allowed)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(enabled)


@functools.cache
def varlen_attention(
    device: torch.device, dtype: torch.dtype, head_size: int, causal: bool, window: int | None = None
) -> Varlen | None:
    """Returns torch's flash attention for a whole packed row, if it runs here and gives the plain kernel's result."""
    if device.type != "cuda" or dtype != torch.bfloat16:
        return None
    return probed_varlen(device, dtype, head_size, causal, window)


def probed_varlen(
    device: torch.device, dtype: torch.dtype, head_size: int, causal: bool = True, window: int | None = None
) -> Varlen | None:
    from torch.nn.attention import varlen

    # Older versions take grouped queries without being told.
    grouped = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen.varlen_attn).parameters else {}

    def kernel(tokens: int | None) -> Varlen:
        sides = (tokens - 1 if tokens else -1, 0 if causal else -1)
        return functools.partial(varlen.varlen_attn, window_size=sides, **grouped)  # type: ignore[arg-type, return-value]

    narrow = window and _PROBE_WINDOW
    size, heads = _PROBE_LENGTH, [4, 2, 2]
    # Drawn on the host from a generator of its own, so that dropout does not notice.
    row = torch.randn(2 * size, sum(heads), head_size, generator=torch.Generator().manual_seed(0)).to(device, dtype)
    bounds = torch.tensor([0, size, 2 * size], dtype=torch.int32, device=device)

    def packed(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        return kernel(narrow)(query, key, value, bounds, bounds, size, size)

    def plain(*parts: Tensor) -> Tensor:
        query, key, value = (x.unflatten(0, (2, size)).transpose(1, 2) for x in parts)
        mask: dict[str, Any] = {"is_causal": causal}
        if narrow:
            mask = {"attn_mask": torch.ones(size, size, dtype=torch.bool, device=device).tril().triu(1 - narrow)}
        output = torch.nn.functional.scaled_dot_product_attention(query, key, value, enable_gqa=True, **mask)
        return output.transpose(1, 2).flatten(0, 1)

    try:
        found, expected = (_output_and_gradients(attend, row.split(heads, dim=1)) for attend in (packed, plain))
    except RuntimeError:  # Old GPUs lack it, as do some head sizes.
        return None
    return kernel(window) if (found - expected).norm() < 0.02 * expected.norm() else None


@torch.enable_grad()
def _output_and_gradients(attend: Callable[..., Tensor], inputs: tuple[Tensor, ...]) -> Tensor:
    leaves = [x.contiguous().requires_grad_() for x in inputs]
    # The first call may come from a block under torch's `checkpoint`, which must not take these tensors for its own.
    with torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved):
        output = attend(*leaves)
    return torch.cat([output.detach(), *torch.autograd.grad(output, leaves, leaves[0].detach())], dim=1).float()
