"""Makes fp32 mean fp32 on a GPU."""

import os

import torch


def disable_tf32() -> None:
    """Stops this process from rounding the inputs of fp32 products and convolutions to TF32's 10-bit mantissa."""
    torch.backends.cudnn.allow_tf32 = False
    torch.backends.cuda.matmul.allow_tf32 = False
    # Transformer Engine ignores torch's flags, and asks cuBLAS for TF32 in every fp32 product. cuBLAS obeys this first.
    os.environ["NVIDIA_TF32_OVERRIDE"] = "0"
