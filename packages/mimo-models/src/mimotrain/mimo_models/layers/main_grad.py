"""Adds weight gradients straight into `main_grad`, the fp32 buffer of megatron-core's data-parallel wrapper.

Autograd would make a gradient of the weight's size for every micro-batch, which the wrapper then reads and adds.
megatron-core's own way round that needs Apex or Transformer Engine.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def main_grad_of(weight: Any) -> Tensor | None:
    """Returns the buffer that `weight`'s gradient may be added to now. The FSDPs and unwrapped models have none."""
    wrapped = hasattr(weight, "grad_added_to_main_grad") and not hasattr(weight, "__fsdp_param__")
    return weight.main_grad if wrapped and not hasattr(weight, "add_exactly") and _accumulates() else None


def exact_adder_of(weight: Any) -> Callable[[Tensor, Tensor], None] | None:
    """Under a wrapper that rounds each gradient before adding it, returns its function for (gradient, its rows)."""
    return getattr(weight, "add_exactly", None) if _accumulates() else None


def _accumulates() -> bool:
    """False within `torch.autograd.grad`, whose caller wants gradients returned."""
    return torch.autograd._is_checkpoint_valid()


def add_product(total: Tensor, left: Tensor, right: Tensor) -> None:
    """Adds `left @ right` to the fp32 `total`."""
    if left.dtype == total.dtype:
        total.addmm_(left, right)
    elif total.is_cuda:
        torch.addmm(total, left, right, out_dtype=total.dtype, out=total)
    else:  # torch has no CPU kernel for bf16 factors and an fp32 sum.
        total.add_(left @ right)


def already_added(weight: Any) -> Tensor:
    """Returns what a backward pass gives for a weight whose gradient it has added: zeros that take no memory.

    Autograd still calls the wrapper's hook for them, which is how an overlapped reduction learns that it may start.
    """
    if not hasattr(weight, "skips_added_gradients"):
        weight.skips_added_gradients = weight.register_post_accumulate_grad_hook(_skip_if_zero)
    return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)


def _skip_if_zero(weight: Any) -> None:
    """Tells the wrapper to leave the zeros, but to add what another use of the weight gave, such as a penalty."""
    weight.grad_added_to_main_grad = weight.grad is None or weight.grad._is_zerotensor()
    weight.zero_out_wgrad = False
